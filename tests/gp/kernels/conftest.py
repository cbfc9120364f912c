import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import pytest

from safefit._gp.kernels.products import check


@pytest.fixture(scope="package")
def interpreted():
    """Calls a function in a process where Triton's kernels run in NumPy. That is settled when Triton is imported."""
    pytest.importorskip("triton")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(_interpret).result()
        yield lambda function, *args: pool.submit(function, *args).result()


def _interpret():
    os.environ["TRITON_INTERPRET"] = "1"
    import tests.conftest  # noqa: F401


@pytest.fixture(autouse=True)
def _untried(monkeypatch):
    monkeypatch.setattr(check, "_verdicts", {})
