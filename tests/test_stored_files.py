"""What any release stored must open in every later one."""

import json
import pathlib
import pickle
import shutil

import pytest

import safefit
from tests.fixtures import jobs
from tests.support.versions import needs

FIXTURES = pathlib.Path(jobs.__file__).parent
pytestmark = needs(xgboost="3.2", gpytorch="1.15.2")  # They were written with these, which older ones cannot read.


def stored(suffix):
    return pytest.mark.parametrize(
        "path", sorted(FIXTURES.glob(f"*/*{suffix}")), ids=lambda path: f"{path.parent.name}-{path.stem}"
    )


def expected(path):
    return pytest.approx(json.loads(path.with_name("expected.json").read_text())[path.stem], rel=1e-6)


@stored(".ckpt")
def test_a_checkpoint_resumes_to_the_unbroken_result(path, tmp_path):
    model = jobs.JOBS[path.stem](7, shutil.copy(path, tmp_path))
    assert safefit.report(model).resumed_at == 4
    assert jobs.predictions(model) == expected(path)


@stored(".pickle")
def test_a_pickle_opens_with_its_report(path):
    model = pickle.loads(path.read_bytes())
    assert jobs.predictions(model) == expected(path)
    assert safefit.report(model).to_dict()["steps"] == 7
