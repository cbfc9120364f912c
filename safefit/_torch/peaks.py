"""The most tensor memory that a piece of work holds at once, backward pass included, on any device."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from safefit._torch.dispatch import Interceptor

# These copy their matrix once for each member of the batch that it is broadcast over.
_COPYING = ("linalg_solve_triangular", "cholesky_solve", "triangular_solve", "bmm", "baddbmm", "linalg_cholesky_ex")


def peak_of(work: Callable[[], object]) -> int:
    """Run `work`, and return the most bytes of tensors that it held at once."""
    with _Tracker() as tracker:
        work()
    tracker.forget()
    return tracker.peak


class _Token:
    pass


class _Tracker(Interceptor):
    def __init__(self) -> None:
        super().__init__()
        self.live = self.peak = 0
        self._tokens: weakref.WeakKeyDictionary[Any, _Token] = weakref.WeakKeyDictionary()

    def intercept(self, func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
        result = func(*args, **kwargs)
        if not isinstance(func, OpOverload):  # An operator that takes functions has no schema.
            return result
        returns = zip(result if isinstance(result, tuple) else (result,), func._schema.returns, strict=False)
        for made, declared in returns:
            if isinstance(made, Tensor) and made.layout == torch.strided:
                is_view = declared.alias_info is not None or func.overloadpacket.__name__ == "_unsafe_view"
                self._note(made, args[0] if is_view else None)
        self.peak = max(self.peak, self.live + _hidden_copies(func, args))
        return result

    def forget(self) -> None:
        self._tokens.clear()

    def _note(self, made: Tensor, viewed: object) -> None:
        """Count a new tensor. A view of a subclass may have a storage of its own, so storages share a token."""
        if viewed is None:
            self._tokens[made.untyped_storage()] = token = _Token()
            self.live += (size := made.numel() * made.element_size())
            weakref.finalize(token, self._free, size)
        elif isinstance(viewed, Tensor) and viewed.layout == torch.strided and viewed.untyped_storage() in self._tokens:
            self._tokens.setdefault(made.untyped_storage(), self._tokens[viewed.untyped_storage()])

    def _free(self, size: int) -> None:
        self.live -= size


def _hidden_copies(func: OpOverload, args: tuple[object, ...]) -> int:
    if func.overloadpacket.__name__ not in _COPYING:
        return 0
    matrices = [argument for argument in args if isinstance(argument, Tensor) and argument.dim() > 1]
    batch = max(matrix.shape[:-2].numel() for matrix in matrices)
    if "bmm" in func.overloadpacket.__name__:
        matrices = [matrix for matrix in matrices if not (matrix.is_contiguous() or matrix.mT.is_contiguous())]
    return sum(batch * matrix.shape[-2:].numel() * matrix.element_size() for matrix in matrices)
