"""The default fit of any other small exact GP: its own modules compute the matrix, and autograd the derivatives."""

import math

import numpy as np
import torch
from gpytorch import Module as GPyTorchModule
from gpytorch import settings
from gpytorch.mlls import ExactMarginalLogLikelihood
from linear_operator.utils.errors import NanError, NotPSDError
from torch import Tensor

from safefit._core.backoff import is_out_of_memory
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

# Each costs a pass through the graph whenever the curvature is made.
_MOST_COORDINATES = 64
# It is made at every step for up to this many, and as much less often as there are more.
_PASSES_A_STEP = 12
# Of the matrix, for a model with a structure of its own or on an accelerator. Beyond it, that is the faster way.
_LARGEST_TO_MAKE_DENSE = 300
# The graph of the gradient, and the passes through it, beside the memory of a plain evaluation.
_GRAPHS = 3
# A step costs more than one of L-BFGS-B, so further starts are for the problems that took more than a few.
_EASY_STEPS, _SPARE_STEPS = 12, 3


class AutogradNewton(SmallNewton):
    loss = "dense Cholesky with autograd"

    def applies(self, problem: Problem) -> bool:
        if not (is_left_to_safefit(problem) and isinstance(objective := problem.objective, ExactObjective)):
            return False
        solver, model = objective.solver, objective.solver.model
        is_dense = isinstance(solver, Dense) and model.on_host
        is_small = solver.tiling is None and (is_dense or model.size <= _LARGEST_TO_MAKE_DENSE)
        is_plain = class_of(problem.view.mll) == "gpytorch.ExactMarginalLogLikelihood"
        return is_small and is_plain and model.matrices == 1 and not model.chose_iterative

    def batch_of(self, problem: Problem, space: Space) -> Batch:
        assert isinstance(problem.objective, ExactObjective)
        view, model = problem.view, problem.objective.solver.model
        has_network = not all(isinstance(block.module, GPyTorchModule) for block in space.blocks.values())
        if has_network or not 0 < len(space.start) <= _MOST_COORDINATES:
            raise GiveWay
        mll, own = view.mll, space
        if not model.on_host or any(block.parameter.dtype != torch.float64 for block in space.blocks.values()):
            cast(mll := cpu_copy(view.mll), torch.float32, torch.float64)
            twins = dict(zip(map(id, view.mll.parameters()), mll.parameters(), strict=True))
            parameters = {name: twins[id(parameter)] for name, parameter in problem.parameters.items()}
            own = Space(mll, parameters, problem.settings.get("bounds"))
        surface, needed = DenseSurface(mll, own), _GRAPHS * Dense(model).bytes * 8 / model.itemsize
        surface.chart = space
        check = Check(problem, model.size**2, needed / (8 * model.size**2))
        return Batch(1, lambda _: surface, needed, lambda taken: _SPARE_STEPS * (taken - _EASY_STEPS), check)


class DenseSurface(MemberSurface):
    """The loss of an MLL with no batch, on the host in float64. It moves the model, which is in training mode."""

    def __init__(self, mll: ExactMarginalLogLikelihood, space: Space) -> None:
        self._mll, self._space, self.chart, self.coordinates = mll, space, space, np.arange(len(space.start))
        self._parameters = [block.parameter for block in space.blocks.values()]
        self.priors = Priors(mll.model, space).of_member(self.coordinates, (), 0)
        self.clues = Clues(as_array(mll.model.train_targets).ravel(), [], [])
        self._sensitivity, self._point = math.inf, space.start
        self._curved_at: Array | None = None
        self._steps_since_curved, self._differentiates_twice = 0, True

    def loss(self, point: Array) -> float:
        self._space.write(point)
        self._point, self._outputs = point, []
        try:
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
        nats = float(nats) + self.priors.loss(point, self._space.values_at(point))
        return nats / len(matrix) + math.log(2 * math.pi) / 2

    @torch.enable_grad()
    def derivatives(self) -> tuple[Array, Array | None]:
        (matrix, residual, added), alpha, point, space = self._outputs, self._alpha, self._point, self._space
        inverse, raw_slopes = torch.cholesky_inverse(self._factor), space.raw_slopes(point)
        self._sensitivity = float(matrix.detach().diagonal() @ (inverse.diagonal() + alpha.square())) / len(alpha)
        linear = (matrix * inverse.addr(alpha, alpha, alpha=-1)).sum() / 2 + residual @ alpha - added
        gradient = as_array(self._gradient_of(linear)) * raw_slopes
        images = self._images(matrix @ alpha - math.sqrt(2) * residual) if self._is_due() else None
        curvature = np.zeros((len(point), len(point)))
        if images is not None:
            curvature = as_array(images @ inverse @ images.T) * np.outer(raw_slopes, raw_slopes / 2)
        values, self._outputs = space.values_at(point), []
        self.priors.add_derivatives(point, values, space.slopes(values), gradient, curvature)
        return gradient / len(alpha), None if images is None else curvature / len(alpha)

    def rounding(self, epsilon: float) -> float:
        return ROUNDINGS * self._sensitivity * epsilon

    @evaluation_lock()
    def _marginal(self) -> list[Tensor]:
        """Compute the covariance of the targets, the targets minus their mean, and the added terms."""
        model = self._mll.model
        with torch.enable_grad(), settings.lazily_evaluate_kernels(False), settings.fast_computations(*[False] * 3):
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
        is_near = self._curved_at is not None and math.dist(self._point, self._curved_at) < 1
        if is_near and self._steps_since_curved * _PASSES_A_STEP < len(self._point):
            return False
        self._curved_at, self._steps_since_curved = self._point, 0
        return self._differentiates_twice

    def _images(self, vector: Tensor) -> Tensor | None:
        """Differentiate a vector by each raw value. The gradient of weights · vector is linear in the weights."""
        weights = torch.zeros_like(vector, requires_grad=True)
        try:
            gradient = self._gradient_of(vector @ weights, create_graph=True)
            return torch.stack([torch.autograd.grad(each, weights, retain_graph=True)[0] for each in gradient])
        except RuntimeError as error:  # Some operations, such as cdist, have no second derivative.
            if is_out_of_memory(error):
                raise
            self._differentiates_twice = False
            return None

    def _gradient_of(self, value: Tensor, create_graph: bool = False) -> Tensor:
        parts = torch.autograd.grad(value, self._parameters, None, True, create_graph, materialize_grads=True)
        return torch.cat([part.reshape(-1) for part in parts])
