"""A slice of benchmarks/faults.py."""

import json

from benchmarks.faults import inject_faults
from tests.support.tools import python


def test_killed_fits_resume():
    count = json.loads(python("import json, benchmarks.faults as f; print(json.dumps(f.kill_and_resume(6, 1)))"))
    assert count["kills"] == count["resumed"] == 6
    assert count["right"] == count["fits"] >= 3


def test_running_out_of_memory_anywhere_is_survived_or_explained(simulated):
    count = inject_faults(10, 1)
    assert count["right"] + count["refused"] == 10
    assert count["right"] > 3
    assert not count["leaked"]
