"""Triangular solves with more right-hand sides than cuBLAS takes.

`trsmBatched` refuses more than 524,280, and torch's own workaround has been reported to be silently wrong for
batches (pytorch#79191, pytorch#187717). So solves are split by shape, without waiting for an error. Only a dispatch
mode sees the solves inside torch's built-in backward functions, and it follows autograd onto its device threads.
"""

import contextlib
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from safefit._torch.dispatch import Interceptor

MAX_RIGHT_HAND_SIDES = 524_280

_aten = torch.ops.aten
# For each solve, the position of the right-hand side among its arguments.
_SOLVES: dict[Any, int] = {
    _aten.linalg_solve_triangular: 1,
    _aten.triangular_solve: 0,
    _aten.cholesky_solve: 0,
    _aten.linalg_lu_solve: 2,
}
# Work that is called the same may still vary, as the last chunk of a pass does from the others.
_MARGIN = 4


def chunked_solves(needed: bool) -> AbstractContextManager[object]:
    """Split wide solves on accelerators, in code that cannot be seen into. It slows every operation."""
    return _ChunkedSolves() if needed else contextlib.nullcontext()


class SolveGuard:
    """Splits wide solves in work that repeats, and stays out of the way once it has seen that there are none.

    Attributes:
        widest: The most right-hand sides that it has seen in one solve.
    """

    def __init__(self, device: torch.device) -> None:
        self.widest, self._is_needed = 0, device.type != "cpu"
        self._safe_sizes: dict[Hashable, int] = {}

    @contextlib.contextmanager
    def covering(self, work: Hashable = None, size: int = 1) -> Iterator[None]:
        """Guard one run of some `work`, unless one of at least that `size` has ended far from the limit."""
        if not self._is_needed or size <= self._safe_sizes.get(work, -1):
            yield
            return
        with _ChunkedSolves() as mode:
            yield
        self.widest = max(self.widest, mode.widest)
        if is_far_from_the_limit(mode.widest):
            self._safe_sizes[work] = size


def is_far_from_the_limit(right_hand_sides: int) -> bool:
    return _MARGIN * right_hand_sides <= MAX_RIGHT_HAND_SIDES


class _ChunkedSolves(Interceptor):
    widest = 0

    def intercept(self, func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
        position = _SOLVES.get(getattr(func, "overloadpacket", None))
        if position is None:
            return func(*args, **kwargs)
        rhs = args[position]
        dim = -1 if kwargs.get("left", True) else -2
        width = 0 if rhs.device.type == "cpu" or rhs.dim() < 2 else rhs.size(dim)
        self.widest = max(self.widest, width)
        if width <= MAX_RIGHT_HAND_SIDES:
            return func(*args, **kwargs)

        outputs = [argument.name for argument in func._schema.arguments if argument.is_out]
        options = {name: value for name, value in kwargs.items() if name not in outputs}

        def solve(chunk: Tensor) -> Any:
            return func.overloadpacket.default(*args[:position], chunk, *args[position + 1 :], **options)

        results = _solve_in_chunks(solve, rhs, dim)
        if outputs:
            results = [_write(kwargs[name], result) for name, result in zip(outputs, results, strict=True)]
        return results[0] if len(results) == 1 else tuple(results)


def _solve_in_chunks(solve: Callable[[Tensor], Any], rhs: Tensor, dim: int) -> list[Tensor]:
    """Return the solution, followed by the copy of the matrix that `triangular_solve` also returns."""
    solution: Any = None
    for start in range(0, rhs.size(dim), MAX_RIGHT_HAND_SIDES):
        width = min(MAX_RIGHT_HAND_SIDES, rhs.size(dim) - start)
        result = solve(rhs.narrow(dim, start, width))
        part, *extras = result if isinstance(result, tuple) else (result,)
        if solution is None:
            solution = part.new_empty((*part.shape[:-2], *rhs.shape[-2:]))
        solution.narrow(dim, start, width).copy_(part)
    return [solution, *extras]


def _write(out: Tensor, result: Tensor) -> Tensor:
    return (out if out.shape == result.shape else out.resize_(result.shape)).copy_(result)
