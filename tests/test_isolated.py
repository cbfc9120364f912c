"""The functions here are local, so they travel by value and the child imports only what they use."""

import os
import signal
import subprocess
import sys
import threading
import time
import traceback
import warnings

import numpy as np
import psutil
import pytest

import safefit
from tests.support.tools import ROOT, python
from tests.support.versions import needs


def has_ended(pid):
    for _ in range(100):
        try:
            if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                return True
        except psutil.NoSuchProcess:
            return True
        time.sleep(0.1)
    return False


@pytest.fixture(autouse=True)
def _no_process_is_left():
    before = set(psutil.Process().children(recursive=True))
    yield
    assert set(psutil.Process().children(recursive=True)) <= before


def test_results_output_and_warnings_come_back(capsys):
    class Box:
        def open(self):
            return 1

    def work(box, number):
        print("größer")
        warnings.warn("less exact", safefit.FallbackWarning, stacklevel=1)
        threading.Thread(target=time.sleep, args=(99,)).start()
        return box, number + 1, os.getpid()

    method = Box.open
    with pytest.warns(safefit.FallbackWarning, match="less exact"):
        box, number, pid = safefit.isolated(work, Box(), 2)
    assert (type(box), Box.open, number, capsys.readouterr().out) == (Box, method, 3, "größer\n")
    assert pid != os.getpid()


def test_an_exception_comes_back_with_its_traceback():
    class Awkward(KeyError):
        def __init__(self, a, b):
            super().__init__(a + b)

    def deep_inside(error):
        raise error()

    with pytest.raises(safefit.MemoryBudgetError) as caught:
        safefit.isolated(deep_inside, lambda: safefit.MemoryBudgetError(2, 1, "Less."))
    assert caught.value.needed == 2
    assert "in deep_inside" in "".join(traceback.format_exception(caught.value))
    for kind, error in [(Awkward, lambda: Awkward(1, 2)), (KeyError, lambda: KeyError(threading.Lock()))]:
        with pytest.raises(kind, match=r"^3$|lock object"):
            safefit.isolated(deep_inside, error)


def test_a_memmap_is_not_copied(tmp_path):
    np.save(tmp_path / "X.npy", np.arange(600.0).reshape(100, 6))
    view = np.load(tmp_path / "X.npy", "r")[90:10:-3, 1::2]
    values, filename = safefit.isolated(lambda X: (X.tolist(), X.base.filename), view)
    assert (values, str(filename)) == (view.tolist(), str(tmp_path / "X.npy"))


@pytest.mark.parametrize(
    ("end", "message"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "SIGKILL.*out of memory"),
        (lambda: os.abort(), r"SIGABRT[\s\S]*in <lambda>"),
        (lambda: sys.exit(0), "exited with code 0"),
    ],
)
def test_a_death_is_an_exception_after_the_warnings(end, message):
    with pytest.warns(UserWarning, match="before"), pytest.raises(ChildProcessError, match=message):
        safefit.isolated(lambda: (warnings.warn("before", stacklevel=1), end()))


def test_a_timeout_ends_the_grandchildren_too(tmp_path):
    def work():
        (tmp_path / "pid").write_text(str(subprocess.Popen(["sleep", "99"], start_new_session=True).pid))
        time.sleep(99)

    with pytest.raises(TimeoutError, match="timeout of 5 seconds"):
        safefit.isolated(work, timeout=5)
    assert has_ended(int((tmp_path / "pid").read_text()))


def test_a_limit_stops_the_child_and_is_known_to_fits_inside():
    code = """
        import time, numpy as np, safefit

        def hold(size):
            held = np.ones(size, np.uint8)
            time.sleep(0.3)
            return len(held)

        try:
            safefit.isolated(hold, 2**28, memory_limit="64MiB")
        except safefit.MemoryBudgetError as error:
            print(error.allowed, safefit.isolated(hold, 2**24, memory_limit="64MiB"))
        model = safefit.isolated(safefit.XGBRegressor().fit, [[0], [1]], [0, 1], memory_limit="64MiB")
        print(safefit.report(model).limit_bytes < 2**26, model.predict([[1]]).round())
    """
    assert python(code).splitlines() == [f"{2**26} {2**24}", "True [1.]"]


@needs(torch="2.10")  # For the simulated device.
def test_a_model_comes_back_on_the_cpu():
    code = """
        import safefit

        def fit():
            from tests.support import simulated_device, zoo
            model, mll = zoo.build("multi-task", simulated_device.DEVICE)
            safefit.fit_gpytorch_mll(mll, to_cpu=False, optimizer_kwargs={"options": {"maxiter": 1}})
            return {"model": model, "expected": zoo.predict(model, simulated_device.DEVICE)}

        result = safefit.isolated(fit)
        from tests.support import zoo
        print(zoo.predict(result["model"]).allclose(result["expected"]))
    """
    assert python(code, CUDA_VISIBLE_DEVICES="") == "True"


def test_no_orphan_outlives_a_killed_parent(tmp_path):
    code = "import os, safefit; safefit.isolated(lambda: (print(os.getpid()), 10**10**9))"  # It holds the GIL.
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen([sys.executable, "-c", code], cwd=ROOT, stdout=subprocess.PIPE, env=environment) as parent:
        assert parent.stdout.readline()
        family = psutil.Process(parent.pid).children()
        parent.kill()
    assert [has_ended(member.pid) for member in family] == [True, True]
    assert list(tmp_path.iterdir()) == []


def test_what_cannot_travel_is_named():
    with pytest.raises(TypeError, match="cannot be sent"):
        safefit.isolated(print, threading.Lock())
    with pytest.raises(TypeError, match="could not be sent back"):
        safefit.isolated(lambda: threading.Lock())
    with pytest.raises(ValueError, match="positive number of seconds"):
        safefit.isolated(print, timeout=0)
