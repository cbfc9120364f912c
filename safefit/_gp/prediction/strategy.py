"""A stand-in for GPyTorch's prediction strategy that gives marginal variances only, from safefit's engines.

It is lent to the model for the length of a call, so that `posterior` still applies the transforms and the noise.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from gpytorch import settings
from linear_operator import to_dense
from linear_operator.operators import DiagLinearOperator
from torch import Tensor

from safefit._gp.exact.choice import Choice
from safefit._gp.exact.loss import noise_and_residual
from safefit._gp.exact.planning import Method
from safefit._gp.exact.priors import Prior
from safefit._gp.exact.system import System
from safefit._gp.models import mll_for
from safefit._gp.prediction.solvers import Factorised, Iterated
from safefit._memory.backoff import with_backoff
from safefit._memory.run import Run

_SOLVE_COPIES = 3


class MarginalStrategy:
    """`train_shape`, `num_train` and `exact_prediction` are what `ExactGP.__call__` asks of a strategy."""

    def __init__(self, model: Any, budget: int) -> None:
        self._choice = Choice(mll_for(model), budget, predicting=True)
        survey = self._choice.model
        self.train_shape = model.train_targets.shape[-survey.event_dimensions :]
        self.num_train = self.train_shape.numel()
        self.with_variance = True
        self.row_bytes = _SOLVE_COPIES * survey.matrices * survey.size * survey.outputs * survey.itemsize
        self._solvers: list[tuple[slice, Factorised | Iterated]] = []

    @property
    def held_bytes(self) -> int:
        """What is not free for chunks."""
        return self._choice.engine.bytes - self._choice.engine.transient_bytes

    @contextlib.contextmanager
    def lent_to(self, model: Any, run: Run) -> Iterator[None]:
        if (fallback := self._choice.fallback) is not None:
            run.fall_back(fallback)
        if self._choice.engine.method is Method.STRUCTURE:
            # BoTorch would switch on a low-rank estimate of the variance.
            with self._choice.structure_kept(), settings.fast_pred_var(False):
                yield
        elif self._choice.engine.method is Method.UPSTREAM:
            yield
        else:
            own, model.prediction_strategy, self._model, self._run = model.prediction_strategy, self, model, run
            try:
                yield
            finally:
                model.prediction_strategy = own
                del self._model, self._run

    def exact_prediction(
        self, test_mean: Tensor, test_test_covar: Any, test_train_covar: Any = None
    ) -> tuple[Tensor, Any]:
        if test_train_covar is None:  # Older releases of GPyTorch pass the joint prior of training and test points.
            joint, start = test_test_covar, self.num_train
            test_mean, test_test_covar = test_mean[..., start:], joint[..., start:, start:]
            test_train_covar = joint[..., start:, :start]
        if not self._solvers:
            self._solvers = with_backoff(self._prepare, self._step_down, self._run.pool)
        cross, tasks = to_dense(test_train_covar), self._tasks_apart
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

        columns = columns.to(self._solvers[0][1].weights.dtype)
        mean = test_mean + in_test_order([solver.weights.mT @ columns[group] for group, solver in self._solvers])
        if not self.with_variance:
            return mean, DiagLinearOperator(torch.ones_like(mean))
        explained = in_test_order([solver.explained(columns[group], self._run) for group, solver in self._solvers])
        return mean, DiagLinearOperator(test_test_covar.diagonal(dim1=-1, dim2=-2) - explained)

    def _prepare(self) -> list[tuple[slice, Factorised | Iterated]]:
        model, engine, survey = self._model, self._choice.engine, self._choice.model
        assert survey.route is not None
        prior = Prior(model, model.train_inputs, survey.route, engine.tiling)
        noise, residual = noise_and_residual(mll_for(model), prior, (list(model.train_inputs),), {})
        self._batch_shape, self._tasks_apart = noise.shape[:-1], prior.tasks_apart and self.train_shape[-1]
        noise, residual = noise.reshape(-1, noise.size(-1)), residual.reshape(-1, noise.size(-1))
        solvers: list[tuple[slice, Factorised | Iterated]] = []
        for group, tiles in prior.groups(self._batch_shape, noise.dtype, self._choice.product()):
            system = System(tiles, noise[group], residual[group])
            iterates = engine.method is Method.ITERATIVE
            solver = Iterated(system, engine.rank, survey.vectors, self._run) if iterates else Factorised(system)
            solvers.append((group, solver))
        return solvers

    def _step_down(self) -> None:
        self._choice.step_down(self._run)
        if (fallback := self._choice.fallback) is not None:
            self._run.fall_back(fallback)
