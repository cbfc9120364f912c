"""An exact GP's posterior, from the same solvers that fit it."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.models import ExactGP
from linear_operator.operators import BlockInterleavedLinearOperator, DenseLinearOperator, DiagLinearOperator
from torch import Tensor

from safefit._core.backoff import with_backoff
from safefit._core.run import Run
from safefit._gp.exact.loss import noise_and_residual, systems_of
from safefit._gp.exact.planner import Planner
from safefit._gp.kernels import sizing
from safefit._gp.kernels.cross import Extender
from safefit._gp.kernels.prior import Prior, Route
from safefit._gp.posterior.conditioning import Conditioner, conditioner_of
from safefit._gp.posterior.factors import Factors, Moments
from safefit._gp.solvers.base import Factorization, Solver
from safefit._gp.solvers.kronecker import Kronecker
from safefit._gp.upstream.models import mll_for
from safefit._gp.upstream.strategy import predicting_by
from safefit._torch.precision import full_precision

_SOLVE_COPIES = 3


class TiledFactors(Factors):
    """Conditions on the training data through the `Factorization` of any solver that has tiles.

    Attributes:
        groups: For each group of the flattened batch: its factorisation, and its conditioner's weights.
    """

    def __init__(self, model: ExactGP, planner: Planner) -> None:
        super().__init__(model, planner)
        self.groups: list[tuple[slice, Factorization, Tensor]] = []
        self._conditioners: list[Conditioner] = []
        whole = planner.solver.model
        if whole.route in (Route.KRONECKER, Route.LOW_RANK):  # A test point has one row, of the root or for each point.
            data = whole.data or whole
            row = data.root_columns * 8 or data.points * data.itemsize
            self.row_bytes = _SOLVE_COPIES * whole.matrices * (row + whole.outputs * whole.itemsize)

    @classmethod
    def serves(cls, model: ExactGP, solver: Solver) -> bool:
        return solver.tiling is not None

    @property
    def held_bytes(self) -> int:
        whole, factors = self.planner.solver.model, super().held_bytes
        return factors and factors + sizing.kept_feature_bytes(whole.data or whole)

    @property
    def repeated_bytes(self) -> int:
        solver = self.planner.solver
        is_remade = isinstance(solver, Kronecker) and not solver.keeps
        return solver.bytes - solver.transient_bytes if is_remade else super().repeated_bytes

    @full_precision()
    def prepare(self, run: Run) -> None:
        with self.planner.solver.context():
            with_backoff(lambda: self._factorize(run), lambda: self._back_off(run), run.pool)
        self.is_ready = True

    @contextlib.contextmanager
    def lent_to(self, model: ExactGP, run: Run) -> Iterator[None]:
        with super().lent_to(model, run), predicting_by(model, _Lender(self, run)):
            yield

    @full_precision()
    def posterior(
        self, model: ExactGP, inputs: Sequence[Tensor], kwargs: Mapping[str, object], run: Run
    ) -> MultivariateNormal:
        """Turn the prior at some test points into the posterior."""
        prior, is_joint = self._extender.at(model, inputs, kwargs), self.moments is Moments.JOINT
        layout = _Layout(prior.cross.shape[:-2], self.batch_shape, prior.cross.device)
        cross = layout.by_matrix(prior.cross, 2).to(self._dtype)
        pairs = [(group, each) for (group, *_), each in zip(self.groups, self._conditioners, strict=True)]

        def flat(parts: list[Tensor]) -> Tensor:
            values = layout.in_test_order(torch.cat(parts))
            return values.mT.flatten(-2) if self._tasks_apart else values

        added = flat([each.mean(cross[group]) for group, each in pairs])
        mean = prior.mean + (added.unflatten(-1, prior.mean.shape[-2:]) if self._is_multitask else added)
        if self.moments is Moments.MEAN:
            return prior.kind(mean, DiagLinearOperator(torch.ones_like(added)))
        own = layout.by_matrix(prior.own(is_joint), 1 + is_joint).to(self._dtype)
        parts = [each.covariance(cross[group], own[group], run) for group, each in pairs]
        if not is_joint:
            return prior.kind(mean, DiagLinearOperator(flat(parts)))
        covariance = DenseLinearOperator(layout.in_test_order(torch.cat(parts)))
        if self._tasks_apart:
            covariance = DenseLinearOperator(BlockInterleavedLinearOperator(covariance).to_dense())
        return prior.kind(mean, covariance)

    def _factorize(self, run: Run) -> None:
        model, solver = self.model, self.planner.solver
        if solver.model.route is None or solver.tiling is None:
            raise run.ran_out("Free some memory.")
        prior = Prior(model, model.train_inputs, solver.model.route, solver.tiling)
        noise, residual = noise_and_residual(mll_for(model), prior, (list(model.train_inputs),), {})
        groups, conditioners = [], []
        for group, system in systems_of(prior, noise, residual):
            conditioners.append(conditioner_of(factor := solver.factorize(system), system.residual, run))
            groups.append((group, factor, conditioners[-1].weights))
        self._extender, self.groups, self._conditioners = Extender(model, prior), groups, conditioners
        self.batch_shape, self._dtype = noise.shape[:-1], noise.dtype
        self._tasks_apart, self._is_multitask = prior.tasks_apart, len(prior.event_shape) == 2

    def _back_off(self, run: Run) -> None:
        self.planner.back_off(run)
        self.warn(run)


class _Lender(NamedTuple):
    factors: TiledFactors
    run: Run

    def posterior(self, model: ExactGP, inputs: Sequence[Tensor], kwargs: Mapping[str, object]) -> MultivariateNormal:
        return self.factors.posterior(model, inputs, kwargs, self.run)

    def needs_only_marginals(self) -> bool:
        return self.factors.moments is not Moments.JOINT


class _Layout:
    """Sorts a batch of test points by the training matrix that each is solved with, and back."""

    def __init__(self, test_shape: torch.Size, train_shape: torch.Size, device: torch.device) -> None:
        self._shape, self._matrices = torch.broadcast_shapes(test_shape, train_shape), train_shape.numel()
        self._order = None
        if 1 < self._matrices < self._shape.numel():
            members = torch.arange(self._matrices, device="cpu").view(train_shape).expand(self._shape)
            self._order = members.flatten().argsort(stable=True).to(device)

    def by_matrix(self, values: Tensor, axes: int) -> Tensor:
        """Put two axes before its last `axes`: the training matrix, and the test batch."""
        last = values.shape[-axes:]
        values = values.expand(*self._shape, *last).reshape(self._shape.numel(), *last)
        return (values if self._order is None else values[self._order]).unflatten(0, (self._matrices, -1))

    def in_test_order(self, values: Tensor) -> Tensor:
        values = values.flatten(0, 1)
        return (values if self._order is None else values[self._order.argsort()]).view(*self._shape, *values.shape[1:])
