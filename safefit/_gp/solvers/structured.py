"""GPyTorch's own algebra for low-rank, Kronecker and interpolated covariances, which BoTorch would make dense."""

import contextlib
from collections.abc import Iterator

from gpytorch.settings import fast_pred_var

from safefit._gp.kernels.sizing import Structure, Survey
from safefit._gp.solvers.base import Solver
from safefit._gp.solvers.dense import Dense
from safefit._gp.upstream.settings import structure_kept
from safefit._torch.accelerator import preserved_random_state

_CG_COPIES = 15  # Of the right-hand sides, measured.


class Structured(Solver):
    name = "the model's own structure"

    def __init__(self, model: Survey) -> None:
        self.model, self.bytes = model, Dense(model).bytes
        self.is_exact = model.structure in (Structure.LOW_RANK, Structure.KRONECKER)
        if model.is_structured and model.covariance is not None:
            vectors = model.matrices * model.size * model.itemsize * model.vectors * _CG_COPIES
            passes = {Structure.KRONECKER: 1, Structure.LOW_RANK: 3, Structure.INTERPOLATED: 2}[model.structure]
            # GPyTorch solves a Kronecker factor's eigenproblem in float64.
            eigenproblem = 8 * model.matrices * model.points**2 * 8 * (model.structure is Structure.KRONECKER)
            self.bytes = int(passes * model.covariance.at(model.points) + eigenproblem + vectors)

    @classmethod
    def candidates(cls, model: Survey, budget: int) -> Iterator[Solver]:
        has_tiles = model.route is not None
        if (model.is_structured and not (has_tiles and model.predicting)) or (
            model.upstream_iterates and not has_tiles
        ):
            yield cls(model)

    @contextlib.contextmanager
    def context(self) -> Iterator[None]:
        # BoTorch would switch on a low-rank estimate of the variance. In a fit, GPyTorch draws its probe vectors from
        # the global generator, and fixing them makes the loss a function.
        own = fast_pred_var(False) if self.model.predicting else preserved_random_state(self.model.device, seed=0)
        with super().context(), structure_kept(interpolated=self.model.structure is Structure.INTERPOLATED), own:
            yield
