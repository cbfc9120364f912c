"""GPyTorch's own Cholesky factorisation of the whole matrix, for small models and those that cannot be tiled."""

import contextlib
from collections.abc import Iterator
from contextlib import AbstractContextManager

from safefit._core.memory.host import HOST_MARGIN, POOLED_BELOW
from safefit._gp.kernels.prior import Route
from safefit._gp.kernels.sizing import HOST_TILE_SLACK, Structure, Survey, grid_bytes, with_holes
from safefit._gp.solvers.base import Solver
from safefit._torch.peaks import CeilingReached, Tracker

# The order of matrix from which the lean Cholesky is the faster. The one for accelerators is a guess.
LEAN_FROM = {Route.STATIONARY: 450, Route.KERNEL: 1200, Route.FORWARD: 2000}
_LEAN_FROM_ON_ACCELERATOR = 2500
# Counts of live arrays of the matrix's size, and of the inputs' size, measured.
_SOLVER_COPIES, _TYPICAL_KERNEL_COPIES, _FEATURE_COPIES = 5, 4, 10
_WATCHED_SLACK = (
    1.8  # Resident bytes for each of a tensor's, where many sizes come and go and sparse products hide some.
)


class UpstreamAlgebra(Solver):
    """A solver that leaves the algebra to GPyTorch, so that its `bytes` are a rough estimate.

    Attributes:
        limit: If set, the next evaluation is stopped before it takes more, as if memory had run out.
        was_stopped: Whether that has happened.
    """

    limit: int | None = None
    was_stopped = False

    def settings(self) -> AbstractContextManager[object]:
        """Return GPyTorch's settings for it."""
        return contextlib.nullcontext()

    def tracker(self, limit: int) -> Tracker:
        """Make what stops an evaluation before it takes more than `limit`."""
        return Tracker(limit - HOST_MARGIN, _WATCHED_SLACK) if self.model.on_host else Tracker(limit)

    def context(self) -> AbstractContextManager[object]:
        return self.settings() if self.limit is None else self._watched(self.limit)

    @contextlib.contextmanager
    def _watched(self, limit: int) -> Iterator[None]:
        try:
            with self.settings(), self.tracker(limit):
                yield
        except CeilingReached:
            self.was_stopped = True
            raise MemoryError(f"{self.name} would pass the limit") from None
        self.limit = None


class Dense(UpstreamAlgebra):
    """It does not trim the host's memory between evaluations, as a small fit would notice the time."""

    name = "upstream's closure"

    def __init__(self, model: Survey) -> None:
        matrix = model.matrices * model.size**2 * model.itemsize
        features = model.matrices * model.points * model.features * model.itemsize
        kernel, linear = _TYPICAL_KERNEL_COPIES * matrix, _FEATURE_COPIES * features
        if model.covariance is not None and model.route is not Route.STATIONARY:
            kernel, linear = max(kernel, int(model.covariance.at(model.points))), 0
        linear += int(2 * model.bytes_per_point * model.points) + grid_bytes(model, model.size)
        slack = HOST_TILE_SLACK if model.on_host and matrix < POOLED_BELOW else 1
        self.model = model
        self.bytes = (kernel + _SOLVER_COPIES * matrix) * slack + with_holes(model, linear, features)
        self.transient_bytes = self.bytes * model.predicting  # A prediction measures GPyTorch's caches itself.

    @classmethod
    def candidates(cls, model: Survey, budget: int) -> Iterator[Solver]:
        if model.has_own_solver:
            return
        if model.route is None:
            is_best = not model.is_structured or model.structure is Structure.INTERPOLATED
        else:
            lean_from = LEAN_FROM[model.route] if model.on_host else _LEAN_FROM_ON_ACCELERATOR
            is_best = model.size < lean_from and not (model.predicting or model.chose_iterative)
        if is_best and not model.upstream_iterates:
            yield cls(model)
