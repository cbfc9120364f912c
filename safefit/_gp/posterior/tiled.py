"""An exact GP's posterior, from the same tiled solvers that fit it."""

import contextlib
import functools
from collections.abc import Iterator

import torch
from gpytorch.models import ExactGP
from linear_operator import LinearOperator, to_dense
from linear_operator.operators import BlockInterleavedLinearOperator, DenseLinearOperator, DiagLinearOperator
from torch import Tensor

from safefit._core.backoff import with_backoff
from safefit._core.run import Run
from safefit._gp.exact.loss import noise_and_residual, systems_of
from safefit._gp.exact.planner import Planner
from safefit._gp.kernels.prior import Prior
from safefit._gp.posterior.factors import Factors, Moments
from safefit._gp.solvers.base import Factorization, Solver
from safefit._gp.upstream.models import mll_for
from safefit._gp.upstream.strategy import predicting_by
from safefit._torch.precision import full_precision


class TiledFactors(Factors):
    """Conditions on the training data through the `Factorization` of any solver that has tiles."""

    def __init__(self, model: ExactGP, planner: Planner) -> None:
        super().__init__(model, planner)
        self._train_shape = model.train_targets.shape[-planner.solver.model.event_dimensions :]
        # For each group of the flattened batch: its factorisation, and A⁻¹ times its residuals.
        self.groups: list[tuple[slice, Factorization, Tensor]] = []

    @classmethod
    def serves(cls, model: ExactGP, solver: Solver) -> bool:
        return solver.tiling is not None

    @full_precision()
    def prepare(self, run: Run) -> None:
        with self.planner.solver.context():
            self.groups = with_backoff(lambda: self._factorize(run), lambda: self._back_off(run), run.pool)
        self.is_ready = True

    @contextlib.contextmanager
    def lent_to(self, model: ExactGP, run: Run) -> Iterator[None]:
        with super().lent_to(model, run), predicting_by(model, self._train_shape, functools.partial(self.given, run)):
            yield

    @full_precision()
    def given(
        self, run: Run, test_mean: Tensor, test_test: LinearOperator, test_train: LinearOperator
    ) -> tuple[Tensor, LinearOperator]:
        """Turn the prior at some test points into the posterior."""
        cross, tasks = to_dense(test_train), self._tasks_apart
        if tasks:  # Each task's rows and columns are interleaved with the others', which it does not depend on.
            cross = torch.stack([cross[..., task::tasks, task::tasks] for task in range(tasks)], -3)
        layout = _Layout(cross.shape[:-2], self.batch_shape, cross.device)
        rows = layout.by_matrix(cross).to(self.groups[0][2].dtype)

        def flat(parts: list[Tensor]) -> Tensor:
            values = layout.in_test_order(torch.cat(parts))
            return values.mT.flatten(-2) if tasks else values

        mean = test_mean + flat([(rows[group].flatten(1, 2) @ alpha) for group, _, alpha in self.groups])
        if self.moments is Moments.MEAN:
            return mean, DiagLinearOperator(torch.ones_like(mean))
        if self.moments is Moments.MARGINAL:
            parts = [factor.inv_quad(rows[group].flatten(1, 2).mT, run) for group, factor, _ in self.groups]
            return mean, DiagLinearOperator(test_test.diagonal(dim1=-1, dim2=-2) - flat(parts))
        explained = torch.cat([_explained(factor, rows[group], run) for group, factor, _ in self.groups])
        explained = layout.in_test_order(explained).unflatten(-1, explained.shape[-2:])
        if tasks:
            explained = BlockInterleavedLinearOperator(DenseLinearOperator(explained)).to_dense()
        return mean, DenseLinearOperator(to_dense(test_test) - explained)

    def _factorize(self, run: Run) -> list[tuple[slice, Factorization, Tensor]]:
        model, solver = self.model, self.planner.solver
        if solver.model.route is None or solver.tiling is None:
            raise run.ran_out("Free some memory.")
        prior = Prior(model, model.train_inputs, solver.model.route, solver.tiling)
        noise, residual = noise_and_residual(mll_for(model), prior, (list(model.train_inputs),), {})
        self.batch_shape, self._tasks_apart = noise.shape[:-1], prior.tasks_apart and self._train_shape[-1]
        return [
            (group, factor := solver.factorize(system), factor.solve(system.residual.unsqueeze(-1), run))
            for group, system in systems_of(prior, noise, residual)
        ]

    def _back_off(self, run: Run) -> None:
        self.planner.back_off(run)
        self.warn(run)


class _Layout:
    """Sorts a batch of test points by the training matrix that each is solved with, and back."""

    def __init__(self, test_shape: torch.Size, train_shape: torch.Size, device: torch.device) -> None:
        self._shape, self._matrices = torch.broadcast_shapes(test_shape, train_shape), train_shape.numel()
        self._order = None
        if 1 < self._matrices < self._shape.numel():
            members = torch.arange(self._matrices, device="cpu").view(train_shape).expand(self._shape)
            self._order = members.flatten().argsort(stable=True).to(device)

    def by_matrix(self, cross: Tensor) -> Tensor:
        """Give it the axes: training matrix, test batch, test row, training row."""
        cross = cross.expand(*self._shape, -1, -1).reshape(-1, *cross.shape[-2:])
        return (cross if self._order is None else cross[self._order]).unflatten(0, (self._matrices, -1))

    def in_test_order(self, values: Tensor) -> Tensor:
        values = values.reshape(self._shape.numel(), -1)
        return (values if self._order is None else values[self._order.argsort()]).view(*self._shape, -1)


def _explained(factor: Factorization, rows: Tensor, run: Run) -> Tensor:
    """Compute K A⁻¹ Kᵀ for each test batch K of `rows`.

    With S = A⁻¹Kᵀ held fixed, K S + (K S)ᵀ has the same derivative, so the backward pass needs no solve.
    """
    solved = factor.solve(rows.detach().flatten(1, 2).mT, run).mT.unflatten(1, rows.shape[1:3])
    product = rows @ solved.mT
    twice = product + product.mT
    return twice - twice.detach() / 2
