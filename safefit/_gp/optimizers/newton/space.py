"""The coordinates of the search: the logarithm of each positive value, and any other in units of its own scale.

They stand for the values after their constraints' transforms, so every constraint is a box, and a bound that is active
is reached in one step.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from gpytorch.constraints import Interval
from gpytorch.means import Mean
from gpytorch.mlls import MarginalLogLikelihood
from torch import Tensor
from torch.nn import Module

from safefit._gp.optimizers.newton.trust_region import Array
from safefit._gp.upstream.parameters import own_constraint, own_parameters
from safefit._torch.minimize import Bounds

# Of a logarithm. The square of such a value is still finite in float32.
_FURTHEST = 40.0
# A transform reaches its bound only at infinity, so the search stops short of it by this share.
_MARGIN = {torch.float64: 1e-6, torch.float32: 1e-4}
# As a value goes to zero or to infinity, the likelihood levels off as an exponential of its logarithm. The information
# vanishes there, and the second derivative is about as large as the first. This share of that is added to it.
BENDING = 0.7


def as_array(tensor: Tensor) -> Array:
    """Read a tensor on the host, in float64. The result may share its memory."""
    return tensor.detach().cpu().numpy().astype(np.float64, copy=False)


class Block(NamedTuple):
    """One parameter, and its place among the coordinates."""

    parameter: Tensor
    module: Module
    name: str
    constraint: Interval | None
    span: slice

    @property
    def is_transformed(self) -> bool:
        return self.constraint is not None and self.constraint.enforced

    def value(self) -> Tensor:
        return self.parameter if self.constraint is None else self.constraint.transform(self.parameter)


class Chart:
    """Coordinates for values between `least` and `most`: logarithms where `is_log`, and else multiples of `scale`.

    Attributes:
        lower, upper: The bounds on the coordinates.
    """

    def __init__(self, is_log: np.ndarray, scale: Array, least: Array, most: Array) -> None:
        self.is_log, self.scale, self.least, self.most = is_log, scale, least, most
        self.lower, self.upper = self.point_at(least), self.point_at(most)

    def part(self, coordinates: np.ndarray) -> "Chart":
        if len(coordinates) == len(self.scale):
            return self
        return Chart(*(each[coordinates] for each in (self.is_log, self.scale, self.least, self.most)))

    def point_at(self, values: Array) -> Array:
        """Find the nearest point inside the bounds."""
        values = np.minimum(np.maximum(values, self.least), self.most)
        logarithms = np.log(np.minimum(np.maximum(values, math.exp(-_FURTHEST)), math.exp(_FURTHEST)))
        return np.where(self.is_log, logarithms, values / self.scale)

    def values_at(self, point: Array) -> Array:
        values = np.exp(point, out=point * self.scale, where=self.is_log)
        return np.minimum(np.maximum(values, self.least), self.most)  # exp(log(bound)) may be just outside it.

    def slopes(self, values: Array) -> Array:
        """Differentiate the values by their coordinates."""
        return np.where(self.is_log, values, self.scale)


class Space(Chart):
    """The flattened coordinates of some of an MLL's parameters.

    Args:
        bounds: The user's, on the raw parameters. As in BoTorch, they replace those of a constraint with no transform.

    Attributes:
        blocks: By the id of the parameter.
        found: The values that the model had when this was made.
        start: The nearest point to those.

    Raises:
        NotImplementedError: If a parameter is not the MLL's, or is under two constraints.
    """

    @torch.no_grad()
    def __init__(
        self, mll: MarginalLogLikelihood, parameters: Mapping[str, Tensor], bounds: Bounds | None = None
    ) -> None:
        self.blocks = _blocks_of(mll, parameters)
        self._before = [block.parameter.clone() for block in self.blocks.values()]
        values, least, most, scale = np.ones((4, sum(block.parameter.numel() for block in self.blocks.values())))
        self._given = given = {
            id(parameters[name]): pair for name, pair in (bounds or {}).items() if name in parameters
        }
        for key, block in self.blocks.items():
            span, shape = block.span, block.parameter.shape
            values[span] = as_array(block.value()).ravel()
            least[span].reshape(shape)[...], most[span].reshape(shape)[...] = _limits_of(block, given.get(key))
            if isinstance(block.module, Mean):
                scale[span] = _scale_of_mean(mll, block, values[span])
        super().__init__((least >= 0) & (values > 0) | (least > 0), scale, least, most)
        self.found, self.start = values, self.point_at(values)

    @torch.no_grad()
    def write(self, point: Array) -> None:
        """Put the model at a point."""
        values = torch.from_numpy(self.values_at(point))
        for key, block in self.blocks.items():
            raw = block.parameter
            value = values[block.span].view(raw.shape).to(raw.dtype).to(raw.device)
            raw.copy_(value if block.constraint is None else block.constraint.inverse_transform(value))
            # The way there and back through a transform may end a rounding error to either side of the user's bound.
            for bound in (each for each in self._given.get(key, ()) if each is not None):
                at_bound, error = (
                    torch.as_tensor(bound, dtype=raw.dtype).to(raw.device),
                    50 * torch.finfo(raw.dtype).eps,
                )
                raw.copy_(torch.where(torch.isclose(raw, at_bound, error, error), at_bound, raw))

    def narrow(self, block: Block, least: Array, most: Array) -> None:
        """Keep a parameter's values strictly between these as well."""
        shape, margin = block.parameter.shape, _MARGIN.get(block.parameter.dtype, 1e-2) * (most - least)
        low, high = self.least[block.span].reshape(shape), self.most[block.span].reshape(shape)
        low[...], high[...] = np.maximum(low, least + margin), np.minimum(high, most - margin)
        self.lower, self.upper, self.start = map(self.point_at, (self.least, self.most, self.found))

    @torch.no_grad()
    def restore(self) -> None:
        """Put the model back exactly as it was found."""
        for block, before in zip(self.blocks.values(), self._before, strict=True):
            block.parameter.copy_(before)

    @torch.enable_grad()
    def raw_slopes(self, point: Array) -> Array:
        """Differentiate each raw parameter by its coordinate. The model must be at `point`."""
        slopes = self.slopes(self.values_at(point))
        if blocks := [block for block in self.blocks.values() if block.is_transformed]:
            found = torch.autograd.grad([b.value().sum() for b in blocks], [b.parameter for b in blocks])
            for block, slope in zip(blocks, found, strict=True):
                slopes[block.span] /= np.maximum(as_array(slope).ravel(), 1e-300)
        return slopes

    def gradient(self, point: Array) -> Array:
        """Carry the parameters' `.grad` over to the coordinates. The model must be at `point`."""
        raw = np.zeros(len(point))
        for block in self.blocks.values():
            if block.parameter.grad is not None:
                raw[block.span] = as_array(block.parameter.grad).ravel()
        return raw * self.raw_slopes(point)


def _blocks_of(mll: MarginalLogLikelihood, parameters: Mapping[str, Tensor]) -> dict[int, Block]:
    wanted, size = {id(parameter) for parameter in parameters.values()}, 0
    blocks: dict[int, Block] = {}
    for module in mll.modules():
        for name, parameter in own_parameters(module).items():
            if id(parameter) not in wanted:
                continue
            constraint = own_constraint(module, name)
            if id(parameter) not in blocks:
                span = slice(size, size := size + parameter.numel())
                blocks[id(parameter)] = Block(parameter, module, name, constraint, span)
            elif blocks[id(parameter)].constraint is not constraint:
                raise NotImplementedError("a parameter is under two constraints")
    if len(blocks) < len(wanted) or not all(block.parameter.requires_grad for block in blocks.values()):
        raise NotImplementedError("a parameter is frozen, or is not the model's")
    return blocks


def _limits_of(block: Block, given: tuple[Tensor | float | None, Tensor | float | None] | None) -> list[Array | float]:
    """Find the least and the greatest value of a parameter."""
    constraint, raw = block.constraint, block.parameter
    limits: list[Array | float] = [-math.inf, math.inf]
    if constraint is not None and (constraint.enforced or given is None):
        limits = [as_array(bound) if bound.dim() else bound.item() for bound in constraint]
    if block.is_transformed:
        (low, high), margin = limits, _MARGIN.get(raw.dtype, 1e-2)
        # Rounding is in proportion to the bound, and toward the top of an interval to its width as well.
        width = _finite_size(high - low)
        limits = [low + margin * _finite_size(low) + 1e-30, high - margin * (_finite_size(high) + width) - 1e-30]
    for side, (bound, tighter) in enumerate(zip(given or (), (np.maximum, np.minimum), strict=False)):
        if bound is not None:
            at_bound = torch.as_tensor(bound, dtype=raw.dtype, device=raw.device)
            value = as_array(at_bound if constraint is None else constraint.transform(at_bound))
            limits[side] = tighter(limits[side], value)
    return limits


def _finite_size(bound: Array | float) -> Array | float:
    if isinstance(bound, float):
        return abs(bound) if math.isfinite(bound) else 0.0
    return np.where(np.isfinite(bound), np.abs(bound), 0.0)


def _scale_of_mean(mll: MarginalLogLikelihood, block: Block, values: Array) -> Array | float:
    """Choose a unit for a mean's parameter: the spread of the targets, or the way to them if that is further."""
    targets = as_array(mll.model.train_targets)
    if block.name == "raw_constant" and values.size > 1 and block.parameter.shape == targets.shape[:-1]:
        targets, values = targets.reshape(values.size, -1), values[:, None]
    else:
        targets, values = targets.reshape(1, -1), values[:, None] if values.size == 1 else np.zeros((1, 1))
    size = np.sqrt(np.square(targets - values).mean(-1))
    return np.where(size > 0, size, 1.0)
