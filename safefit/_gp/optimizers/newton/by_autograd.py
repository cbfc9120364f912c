"""The default fit of any other small exact GP: its own modules compute the matrix, and autograd the gradient."""

import math

import numpy as np
import torch
from gpytorch import Module as GPyTorchModule
from gpytorch import settings
from gpytorch.mlls import ExactMarginalLogLikelihood
from linear_operator.utils.errors import NanError, NotPSDError
from torch import Tensor

from safefit._gp.exact.objective import ExactObjective
from safefit._gp.optimizers.base import GiveWay, Problem
from safefit._gp.optimizers.newton.arrays.kernels import class_of
from safefit._gp.optimizers.newton.check import ROUNDINGS, Check
from safefit._gp.optimizers.newton.priors import Priors
from safefit._gp.optimizers.newton.search import is_left_to_safefit
from safefit._gp.optimizers.newton.small import Batch, MemberSurface, SmallNewton
from safefit._gp.optimizers.newton.space import Space, as_array
from safefit._gp.optimizers.newton.starts import Clues
from safefit._gp.optimizers.newton.trust_region import Array, Breakdown
from safefit._gp.solvers.dense import Dense
from safefit._gp.upstream.caches import cast, cpu_copy
from safefit._gp.upstream.models import likelihood_arguments
from safefit._gp.upstream.private import is_interleaved
from safefit._gp.upstream.threads import evaluation_lock

# Each costs a forward pass whenever the curvature is made.
_MOST_COORDINATES = 64
# It is made as seldom as holds it to so many passes a step, and after a long way.
_PASSES_A_STEP, _LONG_WAY = 1, 6.0
_DIFFERENCE = 1e-6
# Of the matrix, for a model that is on an accelerator or has another solver. Beyond it, those are the faster.
_LARGEST_TO_MAKE_DENSE = 300
# Its peak, in those of a plain evaluation.
_EVALUATIONS = 2
_SPARE_STEPS = 25


class AutogradNewton(SmallNewton):
    loss = "dense Cholesky with autograd"

    def applies(self, problem: Problem) -> bool:
        if not (is_left_to_safefit(problem) and isinstance(objective := problem.objective, ExactObjective)):
            return False
        solver, model = objective.solver, objective.solver.model
        is_dense = isinstance(solver, Dense) and model.on_host
        is_small = is_dense or model.size <= _LARGEST_TO_MAKE_DENSE
        is_plain = class_of(problem.view.mll) == "gpytorch.ExactMarginalLogLikelihood"
        return is_small and is_plain and model.matrices == model.outputs == 1 and not model.chose_iterative

    def batch_of(self, problem: Problem, space: Space) -> Batch:
        assert isinstance(problem.objective, ExactObjective)
        view, model = problem.view, problem.objective.solver.model
        # For a network's weights and for inducing points the curvature says little, and L-BFGS-B is the faster.
        has_free_form = any(
            block.name == "inducing_points" or not isinstance(block.module, GPyTorchModule)
            for block in space.blocks.values()
        )
        if has_free_form or not 0 < len(space.start) <= _MOST_COORDINATES:
            raise GiveWay
        mll, own = view.mll, space
        if not model.on_host or any(block.parameter.dtype != torch.float64 for block in space.blocks.values()):
            cast(mll := cpu_copy(view.mll), torch.float32, torch.float64)
            twins = dict(zip(map(id, view.mll.parameters()), mll.parameters(), strict=True))
            parameters = {name: twins[id(parameter)] for name, parameter in problem.parameters.items()}
            own = Space(mll, parameters, problem.settings.get("bounds"))
        surface, needed = DenseSurface(mll, own), _EVALUATIONS * Dense(model).bytes * 8 / model.itemsize
        check = Check(problem, model.size**2, needed / (8 * model.size**2))
        return Batch(1, lambda _: surface, needed, _SPARE_STEPS, True, check)


class DenseSurface(MemberSurface):
    """The loss of an MLL with no batch, on the host in float64. It moves the model, which is in training mode."""

    def __init__(self, mll: ExactMarginalLogLikelihood, space: Space) -> None:
        self._mll, self._space, self.chart, self.coordinates = mll, space, space, np.arange(len(space.start))
        self._parameters = [block.parameter for block in space.blocks.values()]
        self.priors = Priors(mll.model, space).of_member(self.coordinates, (), 0)
        self.clues = Clues(as_array(mll.model.train_targets).ravel(), [], [])
        self._sensitivity, self._point = math.inf, space.start
        self._curved_at: Array | None = None
        self._steps_since_curved = 0

    def loss(self, point: Array) -> float:
        self._space.write(point)
        self._point, self._outputs = point, []
        # First, as some priors write the parameters again, which would spoil the graph.
        of_priors = self.priors.loss(point, self._space.values_at(point))
        try:
            with torch.enable_grad():
                matrix, residual, added = self._outputs = self._marginal()
        except (NanError, NotPSDError):
            return math.inf
        except Exception as error:  # Such as a copy that cannot run, in a model that names its device or dtype.
            raise Breakdown(str(error)) from error
        self._factor, failed = torch.linalg.cholesky_ex(matrix.detach())
        if failed:
            return math.inf
        self._alpha = torch.cholesky_solve(residual.detach()[:, None], self._factor)[:, 0]
        nats = residual.detach() @ self._alpha / 2 + self._factor.diagonal().log().sum() - added.detach()
        return (float(nats) + float(of_priors)) / len(matrix) + math.log(2 * math.pi) / 2

    def derivatives(self) -> tuple[Array, Array | None]:
        (matrix, residual, added), alpha, point, space = self._outputs, self._alpha, self._point, self._space
        inverse, values = torch.cholesky_inverse(self._factor), space.values_at(point)
        self._sensitivity = float(matrix.detach().diagonal() @ (inverse.diagonal() + alpha.square())) / len(alpha)
        with torch.enable_grad():
            linear = (matrix * inverse.addr(alpha, alpha, alpha=-1)).sum() / 2 + residual @ alpha - added
        raw = torch.autograd.grad(linear, self._parameters, materialize_grads=True)
        gradient = np.concatenate([as_array(part).ravel() for part in raw]) * space.raw_slopes(point)
        curvature, self._outputs = np.zeros((len(point), len(point))), []
        self.priors.add_derivatives(point, values, space.slopes(values), gradient, curvature)
        if not self._is_due():
            return gradient / len(alpha), None
        images = self._images(matrix, residual)
        return gradient / len(alpha), (curvature + as_array(images @ inverse @ images.T) / 2) / len(alpha)

    def rounding(self, epsilon: float) -> float:
        return ROUNDINGS * self._sensitivity * epsilon

    @evaluation_lock()
    def _marginal(self) -> list[Tensor]:
        """Compute the covariance of the targets, the targets minus their mean, and the added terms."""
        model = self._mll.model
        with settings.lazily_evaluate_kernels(False), settings.fast_computations(*[False] * 3):
            arguments = likelihood_arguments(model)
            marginal = self._mll.likelihood(model(*model.train_inputs), *arguments)
            residual, matrix = model.train_targets - marginal.mean, marginal.lazy_covariance_matrix.to_dense()
            added = sum((term.loss(*arguments).sum() for term in model.added_loss_terms()), matrix.new_zeros(()))
            if matrix.shape != (residual.numel(),) * 2:
                raise NotImplementedError("the model has a batch")
            return [matrix, (residual if is_interleaved(marginal) else residual.mT).reshape(-1), added]

    def _is_due(self) -> bool:
        """Tell whether to make the curvature anew. In between, BFGS updates it."""
        self._steps_since_curved += 1
        is_near = self._curved_at is not None and math.dist(self._point, self._curved_at) < _LONG_WAY
        if is_near and self._steps_since_curved * _PASSES_A_STEP < len(self._point):
            return False
        self._curved_at, self._steps_since_curved = self._point, 0
        return True

    @torch.no_grad()
    def _images(self, matrix: Tensor, residual: Tensor) -> Tensor:
        """Compute ∂K α + √2 ∂m by differences. Second derivatives silently skip some of GPyTorch's operators."""
        here, images = matrix @ self._alpha - math.sqrt(2) * residual, []
        for step in np.diag(np.where(self._point + _DIFFERENCE < self._space.upper, _DIFFERENCE, -_DIFFERENCE)):
            self._space.write(self._point + step)
            matrix, residual, _ = self._marginal()
            images.append((matrix @ self._alpha - math.sqrt(2) * residual - here) / step.sum())
        return torch.stack(images)
