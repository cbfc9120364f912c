"""The loss, its gradient and its curvature, as a trust region asks for them, from the solver of a plan."""

import functools
import math
from collections.abc import Callable

import numpy as np
import torch
from linear_operator.settings import cholesky_max_tries
from linear_operator.utils.errors import NanError, NotPSDError
from torch import Tensor

from safefit._gp.exact.loss import forward_loss, prior_for
from safefit._gp.exact.objective import SolvedObjective
from safefit._gp.optimizers.large.information import Information
from safefit._gp.optimizers.large.replica import Replica
from safefit._gp.optimizers.newton.priors import Priors
from safefit._gp.optimizers.newton.space import BENDING, Space
from safefit._gp.optimizers.newton.trust_region import Array, Surface

# So many products for the curvature cost as much as the rest of an evaluation. One that takes more is made anew that
# much less often, or after a long way, and is updated by BFGS in between.
_PRODUCTS_PER_STEP, _LONG_WAY = 4, 1.0
# GPyTorch's own number. Importing BoTorch raises it, until the jitter is a thousand times the least noise.
_FLOAT32_JITTER_TRIES = 3


class LossChanged(Exception):
    """The loss has become an estimate, after running out of memory, and cannot be compared with earlier ones."""


class SolverSurface(Surface):
    """The loss of `objective`, whose model `space` moves. A factorisation does not outlive its evaluation.

    Args:
        replica: Of the same model and rows.

    Attributes:
        rows: What the MLL divides by.
        curvature: The last that was computed. One that is set beforehand stands in where there is no room for any.
    """

    def __init__(self, objective: SolvedObjective, space: Space, replica: Replica) -> None:
        self.objective, self.space, self.priors = objective, space, Priors(objective.mll.model, space)
        solver, targets = objective.solver, objective.mll.model.train_targets
        self.rows = targets.shape[-solver.model.event_dimensions :].numel()
        self.information = objective.with_backoff(lambda: Information(replica, objective.solver))
        self.products = sum(each.needs_product for each in self.information.directions)
        self.curvature: Array | None = None
        self.is_estimate, self._curved_at = objective.is_estimate, np.full_like(space.start, np.inf)
        self._credit = 0
        self._ahead: tuple[Array, float] | None = None

    def loss(self, point: Array) -> float:
        objective, information = self.objective, self.information
        if self._ahead is not None:
            (evaluated, loss), self._ahead = self._ahead, None
            if np.array_equal(evaluated, point):
                return loss
        self._credit += _PRODUCTS_PER_STEP
        is_due = self._credit >= self.products or math.dist(point, self._curved_at) > _LONG_WAY

        def work() -> Tensor:
            solver = objective.solver
            information.begin(point, is_due and information.has_room(solver, objective.budget))
            factorize = functools.partial(information.factorize, solver, objective.run)
            try:
                return objective.averaged(objective.backward(1.0, {}, factorize).sum())
            except BaseException:
                information.forget()  # A leaner solver has no room for them.
                raise

        self._point = point
        return self._evaluate(point, work)

    def better_of(self, given: Array, likely: Array) -> Array:
        """Choose a start. The `likely` one is evaluated once for this and for the descent, and the other in part."""
        objective = self.objective

        @torch.no_grad()
        def work() -> Tensor:
            with objective.solving() as solver:
                prior = prior_for(objective.mll.model, solver, objective.ranks)
                return objective.averaged(forward_loss(objective.mll, prior, solver, objective.run).sum())

        to_beat = self._evaluate(given, work)
        self._ahead = likely, (loss := self.loss(likely))
        return given if to_beat < loss or not math.isfinite(loss) else likely

    def derivatives(self) -> tuple[Array, Array | None]:
        # Ranks that each repeat the work may round differently, and must take the same step.
        gradient, matrix = self.objective.ranks.broadcast((self.space.gradient(self._point), self.information.matrix))
        is_first = not np.isfinite(self._curved_at).all()
        if matrix is not None:
            of_priors, diagonal = self.priors.derivatives(self._point)
            # The information is also blind to a parameter that the replica reads from the model, through a closure.
            bends = self.space.is_log | (matrix.diagonal() == 0)
            diagonal = diagonal + BENDING * np.abs(gradient * self.rows - of_priors) * bends
            self.curvature = (matrix + np.diag(diagonal)) / self.rows
        elif not is_first:
            return gradient, None
        self._curved_at, self._credit = self._point, 0
        return gradient, self.curvature

    def _evaluate(self, point: Array, work: Callable[[], Tensor]) -> float:
        def with_little_jitter() -> Tensor:
            tries = cholesky_max_tries.value()
            with cholesky_max_tries(min(tries, _FLOAT32_JITTER_TRIES) if self.objective.view.can_upcast else tries):
                return work()

        self.space.write(point)
        try:
            loss = float(self.objective.with_backoff(with_little_jitter))
        except (NanError, NotPSDError):
            loss = math.inf
        if self.is_estimate != self.objective.is_estimate:
            self.is_estimate = self.objective.is_estimate
            raise LossChanged
        return loss
