"""Mending what GPyTorch leaves broken when an evaluation is stopped half-way."""

import contextlib
from collections.abc import Iterator

from gpytorch.kernels import Kernel
from torch.nn import Module


@contextlib.contextmanager
def active_dims_kept(model: Module) -> Iterator[None]:
    """GPyTorch unsets `active_dims` while it evaluates a kernel, and does not put it back after an error."""
    saved = [(kernel, kernel.active_dims) for kernel in model.modules() if isinstance(kernel, Kernel)]
    try:
        yield
    except BaseException:
        for kernel, dims in saved:
            kernel.active_dims = dims
        raise
