"""Minus the log priors in the coordinates of the search: the usual ones in closed form, and the rest by autograd."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from gpytorch import priors
from gpytorch.models import ExactGP
from scipy.special import gammaln
from torch import Tensor
from torch.nn import Module

from safefit._gp.optimizers.newton.space import Block, Space, as_array
from safefit._gp.optimizers.newton.trust_region import Array
from safefit._gp.upstream.parameters import prior_transform

_LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)
Coefficients = tuple[Array | float, ...]


class Registered(NamedTuple):
    """A prior, and how to get what it is placed on."""

    module: Module
    prior: priors.Prior
    closure: Callable[[Module], Tensor]


class Priors:
    """The priors of a model, in nats and not divided by its rows.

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

    def curvature(self, point: Array) -> Array:
        """Compute the second derivative of the priors in the `table` by each coordinate."""
        space, values = self._space, self._space.values_at(point)
        return tabulated(self.table, point, values, np.where(space.is_log, values, space.scale), space.is_log)[1]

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
        if type(prior) is not priors.NormalPrior and not self._space.is_log[block.span].all():
            return False
        for row, coefficient in zip(self.table, coefficients, strict=True):
            row[block.span].reshape(shape)[...] += coefficient
        return True

    @torch.enable_grad()
    def _block_behind(self, closure: Callable[[Module], Tensor], module: Module) -> Block | None:
        """Find the parameter whose value a closure returns: it must come from the same operations, and be equal."""
        given = closure(module)
        for block in self._space.blocks.values():
            if block.parameter.shape == given.shape and block.module is module:
                value = block.value()
                if given is value or (_same_graph(given.grad_fn, value.grad_fn) and torch.equal(given, value)):
                    return block
        return None


def tabulated_loss(table: Array, point: Array, values: Array) -> float:
    constant, of_log, of_log_squared, of_value, of_square = table
    return float(constant.sum() + (of_log + of_log_squared * point) @ point + (of_value + of_square * values) @ values)


def tabulated(table: Array, point: Array, values: Array, slopes: Array, is_log: np.ndarray) -> tuple[Array, Array]:
    """Compute the gradient and the diagonal curvature. `slopes` are the derivatives of the values by the point."""
    _, of_log, of_log_squared, of_value, of_square = table
    through_value = (of_value + 2 * of_square * values) * slopes
    curvature = 2 * (of_log_squared + of_square * slopes * slopes) + np.maximum(through_value, 0) * is_log
    return of_log + 2 * of_log_squared * point + through_value, curvature


def _same_graph(first: torch.autograd.graph.Node | None, second: torch.autograd.graph.Node | None) -> bool:
    if first is None or second is None or type(first) is not type(second):
        return False
    if not first.next_functions:
        return first is second
    pairs = zip(first.next_functions, second.next_functions, strict=False)
    return all((a is None and b is None) or _same_graph(a, b) for (a, _), (b, _) in pairs)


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


_FAMILIES: dict[type, Callable[[priors.Prior], Coefficients]] = {
    priors.NormalPrior: _normal,
    priors.HalfNormalPrior: _half_normal,
    priors.LogNormalPrior: _log_normal,
    priors.GammaPrior: _gamma,
}
