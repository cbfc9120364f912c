"""GPyTorch's own algebra for the structures that no other solver knows, and that BoTorch would make dense."""

import contextlib
from collections.abc import Iterator

from gpytorch.settings import eval_cg_tolerance, fast_pred_var

from safefit._core.memory.host import HOST, HOST_MARGIN
from safefit._gp.kernels.sizing import Structure, Survey, grid_bytes, with_holes
from safefit._gp.solvers.base import Solver
from safefit._gp.solvers.dense import Dense, UpstreamAlgebra
from safefit._gp.upstream.settings import prediction_tolerance, structure_kept
from safefit._torch.accelerator import preserved_random_state

_CG_COPIES = 15  # Of the right-hand sides, measured.
_EIGENPROBLEM_COPIES = 8  # In float64, whatever the model's type.
_EXACT = (Structure.LOW_RANK, Structure.KRONECKER, Structure.GRID)
_TOLERANCE = 1e-4  # For predictions, where GPyTorch was not set to iterate and its own 0.01 was not chosen.
_PASSES = {Structure.KRONECKER: 1, Structure.GRID: 1, Structure.LOW_RANK: 3, Structure.INTERPOLATED: 2}


class Structured(UpstreamAlgebra):
    name = "the model's own structure"

    def __init__(self, model: Survey) -> None:
        self.model, self.bytes = model, Dense(model).bytes
        self.is_exact = model.structure in _EXACT
        if model.is_structured and model.covariance is not None:
            vectors = model.matrices * model.size * model.itemsize * model.vectors * _CG_COPIES
            # On a few rows a grid kernel is its dense base kernel, so only the linear part tells of its structure.
            growth = (
                model.covariance if model.structure is Structure.KRONECKER else model.covariance._replace(quadratic=0)
            )
            kernel = growth.at(model.points)
            eigenproblems = _EIGENPROBLEM_COPIES * model.matrices * sum(order**2 for order in model.factors) * 8
            arrays = _PASSES[model.structure] * kernel + 2 * model.bytes_per_point * model.points
            arrays += grid_bytes(model, model.vectors)
            self.bytes = with_holes(model, int(arrays + eigenproblems + vectors)) + HOST_MARGIN * model.on_host
        self.transient_bytes = self.bytes * model.predicting  # A prediction measures GPyTorch's caches itself.

    @classmethod
    def candidates(cls, model: Survey, budget: int) -> Iterator[Solver]:
        has_tiles = model.route is not None
        # GPyTorch's predictions make a structure dense, or stop their solves early.
        is_kept = model.is_structured and not (has_tiles and model.predicting and model.structure in _EXACT)
        if not model.has_own_solver and (is_kept or (model.upstream_iterates and not has_tiles)):
            yield cls(model)

    @contextlib.contextmanager
    def settings(self) -> Iterator[None]:
        if self.model.on_host:
            HOST.trim()
        # BoTorch would switch on a low-rank estimate of the variance. In a fit, GPyTorch draws its probe vectors from
        # the global generator, and fixing them makes the loss a function.
        own = fast_pred_var(False) if self.model.predicting else preserved_random_state(self.model.device, seed=0)
        usual = eval_cg_tolerance.value()
        tolerance = eval_cg_tolerance(usual if self.model.upstream_iterates else prediction_tolerance(_TOLERANCE))
        with structure_kept(interpolated=self.model.structure is Structure.INTERPOLATED), own, tolerance:
            yield
