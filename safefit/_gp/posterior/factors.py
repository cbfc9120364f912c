"""An exact GP's marginal posterior, from the same solvers that fit it."""

import contextlib
import functools
from collections.abc import Iterator

import torch
from gpytorch.models import ExactGP
from linear_operator import LinearOperator, to_dense
from linear_operator.operators import DiagLinearOperator
from torch import Tensor

from safefit._core.backoff import with_backoff
from safefit._core.run import Run
from safefit._gp.exact.loss import noise_and_residual, systems_of
from safefit._gp.exact.planner import Planner
from safefit._gp.kernels.prior import Prior
from safefit._gp.solvers.base import Factorization
from safefit._gp.upstream.models import mll_for
from safefit._gp.upstream.strategy import predicting_by
from safefit._gp.upstream.view import ModelView
from safefit._torch.precision import full_precision

_SOLVE_COPIES = 3


class Factors:
    """The factorised training covariance of one exact GP. It is made on first use, and kept from call to call.

    Attributes:
        row_bytes: What the solves take for each test point.
        with_variance: While it is False, the variances have the right shape only, and cost nothing.
    """

    def __init__(self, model: ExactGP, budget: int) -> None:
        self._model, self._planner = model, Planner(ModelView(mll_for(model)), budget, predicting=True)
        survey = self._planner.solver.model
        self._train_shape = model.train_targets.shape[-survey.event_dimensions :]
        self.row_bytes = _SOLVE_COPIES * survey.matrices * survey.size * survey.outputs * survey.itemsize
        self.with_variance = True
        # For each group of the flattened batch: its factorisation, and A⁻¹ times its residuals.
        self._groups: list[tuple[slice, Factorization, Tensor]] = []

    @property
    def held_bytes(self) -> int:
        """What is not free for chunks of test points."""
        return self._planner.solver.bytes - self._planner.solver.transient_bytes

    @contextlib.contextmanager
    def in_use(self, run: Run) -> Iterator[None]:
        """Make the model predict through these factors."""
        self._warn(run)
        own = predicting_by(self._model, self._train_shape, functools.partial(self._marginals, run))
        with self._planner.solver.context(), contextlib.nullcontext() if self._planner.solver.tiling is None else own:
            yield

    @full_precision()
    def _marginals(
        self, run: Run, test_mean: Tensor, test_test: LinearOperator, test_train: LinearOperator
    ) -> tuple[Tensor, LinearOperator]:
        if not self._groups:
            self._groups = with_backoff(lambda: self._factorize(run), lambda: self._back_off(run), run.pool)
        cross, tasks = to_dense(test_train), self._tasks_apart
        if tasks:  # Each task's rows and columns are interleaved with the others', which it does not depend on.
            cross = torch.stack([cross[..., task::tasks, task::tasks] for task in range(tasks)], -3)
        shape = torch.broadcast_shapes(cross.shape[:-2], self._batch_shape)
        members = torch.arange(self._batch_shape.numel(), device="cpu").view(self._batch_shape).expand(shape).flatten()
        cross = cross.expand(*shape, -1, -1).reshape(-1, *cross.shape[-2:])
        # Test batches that share a training matrix become further columns of one solve.
        order = None if len(members) == self._batch_shape.numel() else members.argsort(stable=True).to(cross.device)
        columns = (cross if order is None else cross[order]).reshape(self._batch_shape.numel(), -1, cross.size(-1)).mT

        def in_test_order(parts: list[Tensor]) -> Tensor:
            values = torch.cat(parts).view(len(members), -1)
            values = (values if order is None else values[order.argsort()]).view(*shape, -1)
            return values.mT.flatten(-2) if tasks else values

        columns = columns.to(self._groups[0][2].dtype)
        mean = test_mean + in_test_order([alpha.mT @ columns[group] for group, _, alpha in self._groups])
        if not self.with_variance:
            return mean, DiagLinearOperator(torch.ones_like(mean))
        explained = in_test_order([factor.inv_quad(columns[group], run) for group, factor, _ in self._groups])
        return mean, DiagLinearOperator(test_test.diagonal(dim1=-1, dim2=-2) - explained)

    def _factorize(self, run: Run) -> list[tuple[slice, Factorization, Tensor]]:
        model, solver = self._model, self._planner.solver
        if solver.model.route is None or solver.tiling is None:
            raise run.ran_out("Free some memory.")
        prior = Prior(model, model.train_inputs, solver.model.route, solver.tiling)
        noise, residual = noise_and_residual(mll_for(model), prior, (list(model.train_inputs),), {})
        self._batch_shape, self._tasks_apart = noise.shape[:-1], prior.tasks_apart and self._train_shape[-1]
        return [
            (group, factor := solver.factorize(system), factor.solve(system.residual.unsqueeze(-1), run))
            for group, system in systems_of(prior, noise, residual)
        ]

    def _back_off(self, run: Run) -> None:
        self._planner.back_off(run)
        self._warn(run)

    def _warn(self, run: Run) -> None:
        for fallback in self._planner.fallbacks():
            run.fall_back(fallback)
