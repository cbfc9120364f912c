"""SciPy's BLAS has a thread pool apart from torch's, and the idle threads of either spin and starve the other."""

import functools
from contextlib import AbstractContextManager
from typing import Any

import scipy.linalg  # noqa: F401  # Loads the library that is to be found.
from threadpoolctl import ThreadpoolController


def scipy_threads(count: int | None) -> AbstractContextManager[Any]:
    """With None, it changes nothing, and puts back on exit the counts that it found."""
    return _libraries().limit(limits=count, user_api="blas")


@functools.cache
def _libraries() -> ThreadpoolController:
    return ThreadpoolController()  # Finding them takes milliseconds.
