"""Limiting the threads of SciPy's BLAS. Its pool is apart from torch's, and idle threads of one starve the other."""

import functools
from contextlib import AbstractContextManager

import scipy.linalg  # noqa: F401  # Loads the library that is to be found.
from threadpoolctl import ThreadpoolController


def scipy_threads(count: int | None) -> AbstractContextManager[object]:
    """Limit the BLAS threads inside a context. None changes nothing, and on exit puts back the counts it found."""
    return _libraries().limit(limits=count, user_api="blas")


@functools.cache
def _libraries() -> ThreadpoolController:
    return ThreadpoolController()  # Finding them takes milliseconds.
