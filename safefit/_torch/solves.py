"""Triangular solves with more right-hand sides than cuBLAS takes.

`trsmBatched` refuses more than 524,280, and torch's own workaround has been reported to be silently wrong for
batches (pytorch#79191, pytorch#187717). So solves are split by shape, without waiting for an error. Only a dispatch
mode sees the solves inside torch's built-in backward functions, and it follows autograd onto its device threads.
"""

import contextlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

MAX_RIGHT_HAND_SIDES = 524_280

_aten = torch.ops.aten
# For each solve, the position of the right-hand side among its arguments.
_SOLVES: dict[Any, int] = {
    _aten.linalg_solve_triangular: 1,
    _aten.triangular_solve: 0,
    _aten.cholesky_solve: 0,
    _aten.linalg_lu_solve: 2,
}


def chunked_solves(needed: bool) -> AbstractContextManager[Any]:
    """A context in which wide solves on accelerators are split. It slows every operation, so ask only if `needed`."""
    return _ChunkedSolves() if needed else contextlib.nullcontext()


class _ChunkedSolves(TorchDispatchMode):
    supports_higher_order_operators = True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        position = _SOLVES.get(getattr(func, "overloadpacket", None))
        if position is None:
            return func(*args, **kwargs)
        rhs = args[position]
        dim = -1 if kwargs.get("left", True) else -2
        if rhs.device.type == "cpu" or rhs.dim() < 2 or rhs.size(dim) <= MAX_RIGHT_HAND_SIDES:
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
    """The solution, followed by the copy of the matrix that `triangular_solve` also returns."""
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
