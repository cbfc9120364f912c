"""What a prediction asks of one exact GP's factors."""

import contextlib
import enum
from collections.abc import Iterator

from gpytorch.models import ExactGP

from safefit._core.memory.host import HOST_MARGIN
from safefit._core.run import Run
from safefit._gp.exact.planner import Planner
from safefit._gp.kernels.sizing import prior_bytes
from safefit._gp.posterior.refactoring import Refactoring
from safefit._gp.solvers.base import Solver

_SOLVE_COPIES = 3


class Moments(enum.Enum):
    """How much of the posterior is computed."""

    MEAN = enum.auto()  # The covariance is the identity, which costs nothing. Sampling reads a scale off it.
    MARGINAL = enum.auto()  # The covariance has the right diagonal.
    JOINT = enum.auto()  # All of it, with first derivatives with respect to the test points.


class Factors:
    """The factorised training covariance of one exact GP, kept from call to call.

    This class leaves the algebra to GPyTorch, under the solver's settings. A subclass overrides `serves`, `prepare`
    and `lent_to`, and stands in the table of `select.py`.

    Attributes:
        moments: What the model's calls are to compute. It may change between any two of them.
        row_bytes: What the solves take for each test point, beyond what `Moments.MEAN` takes.
        is_ready: Whether `prepare` has made factors.
    """

    def __init__(self, model: ExactGP, planner: Planner) -> None:
        self.model, self.planner = model, planner
        survey = planner.solver.model
        self.row_bytes = _SOLVE_COPIES * survey.group * survey.size * survey.outputs * survey.itemsize
        self.row_bytes *= planner.solver.tiling is not None
        self.moments, self.is_ready = Moments.JOINT, False

    @classmethod
    def serves(cls, model: ExactGP, solver: Solver) -> bool:
        """Tell whether it is right for the solver that the plan chose."""
        return True

    @property
    def is_final(self) -> bool:
        """Whether they are made, and no other budget could lead to better ones. They then cost a call nothing."""
        return self.is_ready and self.planner.solver.is_exact and not self.repeated_bytes

    @property
    def held_bytes(self) -> int:
        """What this call cannot use for test points, read before `prepare`. GPyTorch's own caches are measured."""
        solver = self.planner.solver
        if self.is_final or self.repeated_bytes or solver.tiling is None:
            return 0
        return solver.bytes - solver.transient_bytes - (0 if solver.is_exact else self._half_of_prior())

    @property
    def repeated_bytes(self) -> int:
        """What is made again for each chunk of variances, and freed before the next GP's turn."""
        solver = self.planner.solver
        spare = self._half_of_prior() + HOST_MARGIN // 2 * solver.model.on_host
        return solver.bytes - spare if isinstance(solver, Refactoring) else 0

    def _half_of_prior(self) -> int:
        """The probe of the chunks counts the margin, a tile and the features too. A plan has about half to spare."""
        solver = self.planner.solver
        return 0 if solver.tiling is None else prior_bytes(solver.model, solver.tiling) // 2

    def prepare(self, run: Run) -> None:
        """Make the factors and set `is_ready`. The model is in evaluation mode, and gradients are off."""

    @contextlib.contextmanager
    def lent_to(self, model: ExactGP, run: Run) -> Iterator[None]:
        """Make the calls of `model`, which is this GP or a scratch copy of it, go through the factors."""
        with self.planner.solver.context():
            yield

    def warn(self, run: Run) -> None:
        for fallback in self.planner.fallbacks():
            run.fall_back(fallback)
