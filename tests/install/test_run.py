"""`safefit run` beside plain Python."""

import os
import subprocess
import sys

import pytest

from tests.support.tools import ROOT

PROGRAM = """
import atexit, os, pickle, sys

class Mine: ...

print(__name__, sys.argv, sys.path[0], __file__, __package__, __spec__ and __spec__.name)
atexit.register(lambda: print(type(pickle.loads(pickle.dumps(Mine()))) is Mine))

def end(how):
    if how == "raise":
        raise KeyError("mine")
    if how == "interrupt":
        raise KeyboardInterrupt
    sys.exit({"three": 3, "text": "why"}.get(how))

end(sys.argv[1])
"""
NONE_CAME = "safefit: no call came through a name that it serves.\n"


def outcome(folder, *arguments):
    environment = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
    done = subprocess.run([sys.executable, *arguments], cwd=folder, env=environment, capture_output=True, text=True)
    return done.returncode, done.stdout, done.stderr


@pytest.mark.parametrize(
    "command",
    [
        ["package/__main__.py", "return", "--memory-limit", "-m", "--", "-h"],
        ["package/__main__.py", "raise"],
        ["package/__main__.py", "interrupt"],
        ["-m", "package", "three", "--help"],
        ["package", "text"],
    ],
)
def test_a_program_sees_and_shows_what_it_does_under_python(command, tmp_path):
    (tmp_path / "package").mkdir()
    (tmp_path / "package/__main__.py").write_text(PROGRAM)
    status, printed, errors = outcome(tmp_path, *command)
    assert printed.endswith("True\n")
    assert outcome(tmp_path, "-m", "safefit", "run", *command) == (status, printed, errors + NONE_CAME)


@pytest.mark.parametrize(
    ("command", "status", "message"),
    [
        (["missing.py"], 2, "can't open file"),
        (["-m", "missing.inner"], 1, "No module named missing.inner"),
        (["--memory-limit", "lots", "broken.py"], 2, "not an amount of memory"),
        ([], 2, "name a script"),
        (["broken.py"], 1, "SyntaxError"),
    ],
)
def test_what_cannot_be_run_is_named(command, status, message, tmp_path):
    (tmp_path / "broken.py").write_text("def")
    found, _, errors = outcome(tmp_path, "-m", "safefit", "run", *command)
    assert (found, message in errors, "Traceback" in errors) == (status, True, False)


def test_the_summary_counts_the_calls_and_says_why_one_was_not_served(tmp_path):
    (tmp_path / "trees.py").write_text(
        "import numpy as np, xgboost\n"
        "xgboost.XGBRegressor(n_estimators=2).fit(np.eye(4), np.arange(4))\n"
        "xgboost.XGBRegressor(n_estimators=1).fit(np.zeros((4 * 10**6, 1), 'f4'), np.zeros(4 * 10**6, 'f4'))\n"
    )
    status, printed, errors = outcome(tmp_path, "-m", "safefit", "run", "--memory-limit", "32M", "trees.py")
    heading, tally, reason = errors.splitlines()[-3:]
    assert (status, printed) == (1, "")
    assert heading.startswith("safefit served 1 of 2 calls")
    assert tally.startswith("  XGBModel.fit: 1 served, 1 raised")
    assert "peak" in tally
    assert reason.startswith("    1 raised MemoryBudgetError")
