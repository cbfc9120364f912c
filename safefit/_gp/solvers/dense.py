"""GPyTorch's own Cholesky factorisation of the whole matrix, for small models and those that cannot be tiled."""

import contextlib
from collections.abc import Iterator
from contextlib import AbstractContextManager

from safefit._core.memory.host import POOLED_BELOW
from safefit._gp.kernels.prior import Route
from safefit._gp.kernels.sizing import HOST_TILE_SLACK, Structure, Survey
from safefit._gp.solvers.base import Solver

# The order of matrix from which the lean Cholesky is the faster. The one for accelerators is a guess.
LEAN_FROM = {Route.STATIONARY: 450, Route.KERNEL: 1200, Route.FORWARD: 2000}
_LEAN_FROM_ON_ACCELERATOR = 2500
# Counts of live arrays of the matrix's size, measured.
_SOLVER_COPIES, _TYPICAL_KERNEL_COPIES = 5, 4


class Dense(Solver):
    name = "upstream's closure"

    def __init__(self, model: Survey) -> None:
        matrix = model.matrices * model.size**2 * model.itemsize
        kernel = _TYPICAL_KERNEL_COPIES * matrix
        if model.covariance is not None and model.route is not Route.STATIONARY:
            kernel = max(kernel, int(model.covariance.at(model.points)))
        slack = HOST_TILE_SLACK if model.on_host and matrix < POOLED_BELOW else 1
        self.model, self.bytes = model, (kernel + _SOLVER_COPIES * matrix) * slack

    @classmethod
    def candidates(cls, model: Survey, budget: int) -> Iterator[Solver]:
        if model.route is None:
            is_best = not model.is_structured or model.structure is Structure.INTERPOLATED
        else:
            lean_from = LEAN_FROM[model.route] if model.on_host else _LEAN_FROM_ON_ACCELERATOR
            is_best = model.size < lean_from and not (model.predicting or model.chose_iterative)
        if is_best and not model.upstream_iterates:
            yield cls(model)

    def context(self) -> AbstractContextManager[object]:
        return contextlib.nullcontext()  # A small fit would notice the time of a trim.
