"""Minus the log priors in the coordinates of the search: the usual ones in closed form, and the rest by autograd."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from gpytorch import priors
from gpytorch.models import ExactGP
from scipy.special import gammaln
from torch import Tensor
from torch.nn import Module

from safefit._gp.optimizers.newton.graphs import is_same
from safefit._gp.optimizers.newton.space import BENDING, Block, Chart, Space, as_array
from safefit._gp.optimizers.newton.trust_region import Array
from safefit._gp.upstream.parameters import prior_transform
from safefit._gp.upstream.threads import evaluation_lock

_LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)
Coefficients = tuple[Array | float, ...]


class Registered(NamedTuple):
    """A prior, and how to get what it is placed on."""

    module: Module
    prior: priors.Prior
    closure: Callable[[Module], Tensor]


class _Table:
    """Minus the log density c + a log v + b log² v + p v + q v², for each coordinate with the value v."""

    def __init__(self, coefficients: Array, is_log: np.ndarray) -> None:
        constants, self._a, self._b, self._p, self._q = coefficients
        self._constant, self._is_log, self._twice_b = float(constants.sum()), is_log, 2 * self._b
        self._has_p, self._has_q = bool(coefficients[3:].any()), bool(self._q.any())

    def loss(self, point: Array, values: Array) -> float:
        loss = self._constant + (self._a + self._b * point) @ point
        return loss + (self._p + self._q * values) @ values if self._has_p else loss

    def derivatives(self, point: Array, values: Array, slopes: Array) -> tuple[Array, Array]:
        """Compute the gradient and the diagonal curvature. `slopes` are those of the values by their coordinates."""
        first, second = self._a + self._twice_b * point, self._twice_b
        if self._has_p:
            through_value = (self._p + 2 * self._q * values if self._has_q else self._p) * slopes
            first, second = first + through_value, second + np.maximum(through_value, 0) * self._is_log
        return first, second + 2 * self._q * slopes * slopes if self._has_q else second


class Priors:
    """The priors of a model, in nats and not divided by its rows. Uniform ones narrow the space to their support.

    Attributes:
        table: For each coordinate, with value v, the coefficients of 1, log v, log² v, v and v².
        others: The priors that are not of that form, or not placed on the plain value of one parameter of the space.
    """

    def __init__(self, model: ExactGP, space: Space) -> None:
        self._space, self.table = space, np.zeros((5, len(space.start)))
        self.others: list[Registered] = []
        for _, module, prior, closure, _ in model.named_priors():
            if not self._tabulate(registered := Registered(module, prior, closure)):
                self.others.append(registered)

    def derivatives(self, point: Array) -> tuple[Array, Array]:
        """Compute the first and second derivatives of the priors in the `table` by each coordinate."""
        values = self._space.values_at(point)
        return _Table(self.table, self._space.is_log).derivatives(point, values, self._space.slopes(values))

    def curvature(self, point: Array) -> Array:
        return self.derivatives(point)[1]

    def of_member(self, coordinates: np.ndarray, batch: tuple[int, ...], member: int) -> "MemberPriors":
        return MemberPriors(self._space, self.table, self.others, coordinates, batch, member)

    def _tabulate(self, registered: Registered) -> bool:
        module, prior, closure = registered
        family = _FAMILIES.get(type(prior))
        if family is None or prior_transform(prior) is not None or "log_prob" in vars(prior):
            return False
        if (block := self._block_behind(closure, module)) is None:
            return False
        shape, coefficients = block.parameter.shape, family(prior)
        if prior.batch_shape and np.broadcast_shapes(prior.batch_shape, shape) != shape:
            return False
        if type(prior) is priors.UniformPrior:
            self._space.narrow(block, as_array(prior.low), as_array(prior.high))
        elif type(prior) is not priors.NormalPrior and not self._space.is_log[block.span].all():
            return False
        for row, coefficient in zip(self.table, coefficients, strict=True):
            row[block.span].reshape(shape)[...] += coefficient
        return True

    @torch.enable_grad()
    def _block_behind(self, closure: Callable[[Module], Tensor], module: Module) -> Block | None:
        """Find the parameter whose value a closure returns: it must come from the same operations, and be equal."""
        given = closure(module)
        for block in self._space.blocks.values():
            if block.module is module and block.parameter.shape == given.shape and is_same(given, block.value()):
                return block
        return None


class MemberPriors:
    """The priors of one model of a batch, over its own coordinates. Those outside the table move the model."""

    def __init__(
        self,
        space: Space,
        table: Array,
        others: list[Registered],
        coordinates: np.ndarray,
        batch: tuple[int, ...],
        member: int,
    ) -> None:
        self._space, self._coordinates, self._batch, self._member = space, coordinates, batch, member
        self._table, self._others = _Table(table[:, coordinates], space.is_log[coordinates]), others
        self._bending = BENDING * space.is_log[coordinates]
        self._whole = space.start.copy()
        self._pending: list[tuple[Tensor, ...]] = []

    def loss(self, point: Array, values: Array) -> float:
        loss = self._table.loss(point, values)
        if not self._others:
            return loss
        self._whole[self._coordinates] = point
        self._space.write(self._whole)
        try:
            with evaluation_lock(), torch.enable_grad():
                self._pending = [self._term(*each) for each in self._others]
        except (ValueError, torch.linalg.LinAlgError):  # Outside a prior's support.
            return math.inf
        return loss + sum(float(term.detach()) for _, _, term in self._pending)

    def curvature(self, point: Array, chart: Chart) -> Array:
        """Compute the second derivative of the priors in the table by each coordinate."""
        values = chart.values_at(point)
        return self._table.derivatives(point, values, chart.slopes(values))[1]

    def add_derivatives(self, point: Array, values: Array, slopes: Array, gradient: Array, curvature: Array) -> None:
        """Add those at the point of the last `loss` to the likelihood's, and the BENDING of all but the table."""
        if moving := [each for each in self._pending if each[0].requires_grad and each[2].requires_grad]:
            first, second = self._gauss_newton(*zip(*moving, strict=True))
            gradient += first
            curvature += second
        first, second = self._table.derivatives(point, values, slopes)
        curvature.ravel()[:: len(point) + 1] += second + self._bending * np.abs(gradient)
        gradient += first

    def _term(self, module: Module, prior: priors.Prior, closure: Callable[[Module], Tensor]) -> tuple[Tensor, ...]:
        """Compute what a prior is placed on, a copy of that with no graph, and this model's loss from the copy."""
        copy = (subject := closure(module)).detach().requires_grad_()
        term = prior.log_prob(copy)
        # As the MLL does, this takes the first dimensions of the term for those of the batch.
        by_model = term.reshape(*term.shape[: len(self._batch)], -1).sum(-1).expand(self._batch)
        return subject, copy, -by_model.reshape(-1)[self._member]

    @torch.enable_grad()
    def _gauss_newton(
        self, subjects: Sequence[Tensor], copies: Sequence[Tensor], terms: Sequence[Tensor]
    ) -> tuple[Array, Array]:
        """Compute the priors' gradient, and their curvature as if their subjects were linear in the coordinates."""
        pull = _joined(torch.autograd.grad(terms, copies, create_graph=True, materialize_grads=True))
        used, parameters = as_array(pull).nonzero()[0], [block.parameter for block in self._space.blocks.values()]
        jacobian = _jacobian(_joined(subjects), used, parameters) * self._space.raw_slopes(self._whole)
        jacobian = jacobian[:, self._coordinates]
        values, vectors = np.linalg.eigh(np.nan_to_num(_jacobian(pull, used, copies)[:, used]))
        root = (vectors * np.sqrt(np.abs(values))).T @ jacobian
        return as_array(pull)[used] @ jacobian, root.T @ root


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.reshape(-1) for tensor in tensors])


def _jacobian(output: Tensor, entries: np.ndarray, inputs: Sequence[Tensor]) -> Array:
    """Differentiate some entries of a vector by the flattened inputs."""
    found: Sequence[Tensor | None] = [None] * len(inputs)
    if output.requires_grad and len(entries):
        picks = np.zeros((len(entries), output.numel()))
        picks[np.arange(len(entries)), entries] = 1
        weights = torch.from_numpy(picks).to(output.dtype).to(output.device)
        found = torch.autograd.grad(output, inputs, weights, True, allow_unused=True, is_grads_batched=True)
    shapes = [(len(entries), each.numel()) for each in inputs]
    return np.hstack([np.zeros(s) if f is None else as_array(f).reshape(s) for f, s in zip(found, shapes, strict=True)])


def _gaussian(location: Array | float, scale: Array) -> Coefficients:
    precision = scale**-2.0
    return np.log(scale) + _LOG_ROOT_TWO_PI + precision * location**2 / 2, -precision * location, precision / 2


def _normal(prior: priors.NormalPrior) -> Coefficients:
    constant, linear, square = _gaussian(as_array(prior.loc), as_array(prior.scale))
    return constant, 0.0, 0.0, linear, square


def _half_normal(prior: priors.HalfNormalPrior) -> Coefficients:
    constant, _, square = _gaussian(0.0, as_array(prior.base_dist.scale))
    return constant - math.log(2), 0.0, 0.0, 0.0, square


def _log_normal(prior: priors.LogNormalPrior) -> Coefficients:
    constant, linear, square = _gaussian(as_array(prior.base_dist.loc), as_array(prior.base_dist.scale))
    return constant, linear + 1, square, 0.0, 0.0


def _gamma(prior: priors.GammaPrior) -> Coefficients:
    concentration, rate = as_array(prior.concentration), as_array(prior.rate)
    return gammaln(concentration) - concentration * np.log(rate), 1 - concentration, 0.0, rate, 0.0


def _uniform(prior: priors.UniformPrior) -> Coefficients:
    return np.log(as_array(prior.high) - as_array(prior.low)), 0.0, 0.0, 0.0, 0.0


_FAMILIES: dict[type, Callable[[priors.Prior], Coefficients]] = {
    priors.NormalPrior: _normal,
    priors.HalfNormalPrior: _half_normal,
    priors.LogNormalPrior: _log_normal,
    priors.GammaPrior: _gamma,
    priors.UniformPrior: _uniform,
}
