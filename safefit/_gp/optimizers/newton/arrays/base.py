"""What a term of the covariance is given, and what it computes. Inputs have their rows as the last axis."""

import math
from typing import Protocol

import numpy as np
from torch.nn import Module

from safefit._gp.optimizers.newton.space import Space, as_array
from safefit._gp.optimizers.newton.trust_region import Array
from safefit._gp.upstream.parameters import own_constraint, own_parameters

Index = np.ndarray
Weight = Array | float
# Smaller correlations change no sum, and would become denormal numbers, which some processors are very slow at.
LOWEST_EXPONENT = -100.0


class Layout:
    """Where one model of a batch finds its values: first its own coordinates of the space, then the frozen ones.

    Attributes:
        coordinates: Its places in the space.

    Raises:
        NotImplementedError: If the models of the batch share a parameter that is fitted.
    """

    def __init__(self, space: Space, batch: tuple[int, ...], member: int) -> None:
        self._batch, self._member, self._count = batch, member, math.prod(batch)
        self._slots: dict[int, slice] = {}
        self.frozen: list[float] = []
        coordinates: list[int] = []
        for key, block in space.blocks.items():
            if self._count > 1 and block.parameter.shape[: len(batch)] != batch:
                raise NotImplementedError("the models of the batch share a parameter")
            size = block.parameter.numel() // self._count
            self._slots[key] = slice(len(coordinates), len(coordinates) + size)
            coordinates += range(block.span.start + member * size, block.span.start + (member + 1) * size)
        self.coordinates = np.array(coordinates)

    def slot(self, module: Module, name: str, event_dimensions: int) -> slice:
        """Find the values of a module's parameter, whose last `event_dimensions` are not those of a batch."""
        if (parameter := own_parameters(module).get(name)) is None:
            raise NotImplementedError(f"{name} is not a parameter")
        if id(parameter) in self._slots:
            if self._count > 1 and parameter.dim() != len(self._batch) + event_dimensions:
                raise NotImplementedError("the models of the batch share a parameter")
            return self._slots[id(parameter)]
        constraint, start = own_constraint(module, name), len(self.coordinates) + len(self.frozen)
        value = as_array(parameter if constraint is None else constraint.transform(parameter))
        self.frozen += self.own(value, event_dimensions).ravel().tolist()
        return slice(start, len(self.coordinates) + len(self.frozen))

    def slot_of(self, key: int) -> slice:
        """Find the values of a parameter of the space, by its id."""
        return self._slots[key]

    def own(self, array: Array, event_dimensions: int) -> Array:
        """Take this model's part of an array that broadcasts over the batch."""
        event = array.shape[max(0, array.ndim - event_dimensions) :]
        if array.size == math.prod(event):
            return array.reshape(event)
        return np.broadcast_to(array, self._batch + event)[np.unravel_index(self._member, self._batch)]


class Inputs:
    """The features of one model, and the count of the matrices that its terms keep.

    Attributes:
        x: A warp changes its `warped` features in place.
        motions: For each parameter of a warp, its slot and the derivatives of those features.
        lengthscales, periods: The slot of each such parameter, and the features that it applies to.
        largest_norm: The greatest squared norm that scaled features have had.
    """

    def __init__(self, layout: Layout, x: Array, warped: list[int]) -> None:
        self.layout, self.x, self.warped, self.rows = layout, x, warped, x.shape[1]
        self.motions: list[tuple[slice, Array]] = []
        self.lengthscales: list[tuple[slice, Array]] = []
        self.periods: list[tuple[slice, Array]] = []
        self.matrices, self.has_cusp, self.largest_norm = 0.0, False, 0.0

    def matrix(self) -> Array:
        """Reserve a matrix. It takes no memory until it is written."""
        self.matrices += 1
        return np.empty((self.rows, self.rows))

    def fixed(self, columns: Index) -> Array:
        """Read features for a term that cannot follow a warp."""
        if not set(self.warped).isdisjoint(columns.tolist()):
            raise NotImplementedError("this kernel has no closed form on warped inputs")
        return self.x[columns]


class Derivatives:
    """Collects, for each value θ, the two things that the gradient and the curvature need of ∂K/∂θ.

    Attributes:
        triangle: One triangle of K⁻¹, with half of its diagonal.
        traces: ½ tr(K⁻¹ ∂K).
        images: ∂K α.
    """

    def __init__(self, count: int, triangle: Array, alpha: Array, scratch: tuple[Array, Array]) -> None:
        self.triangle, self.alpha, self._scratch = triangle, alpha, scratch
        self.traces, self.images = np.zeros(count), np.zeros((count, len(alpha)))

    def add(self, slot: slice | Index, traces: Array, images: Array) -> None:
        """Add one row for each value. A single value that stands for several rows gets their sum."""
        if isinstance(slot, slice) and slot.stop - slot.start < len(traces):
            traces, images = traces.sum(keepdims=True), images.sum(0)
        self.traces[slot] += traces
        self.images[slot] += images

    def add_matrix(self, slot: slice, weight: Weight, derivative: Array) -> None:
        """Add `weight` times a derivative that is given in full."""
        matrix, factor = self.weighted(weight, derivative)
        self.traces[slot.start] += factor * np.vdot(self.triangle, matrix)
        self.images[slot.start] += matrix @ self.alpha * factor

    def weighted(self, weight: Weight, matrix: Array) -> tuple[Array, float]:
        """Multiply, leaving a plain number aside. The product lasts until the next call."""
        if isinstance(weight, np.ndarray):
            return np.multiply(weight, matrix, out=self._scratch[0]), 1.0
        return matrix, weight

    def against_inverse(self, matrix: Weight) -> Array:
        """Multiply by the `triangle`, entry by entry. The product lasts until the next call."""
        return np.multiply(self.triangle, matrix, out=self._scratch[1])


class Term(Protocol):
    """A kernel on the rows of one model."""

    def value(self, values: Array) -> Array:
        """Compute its matrix, which it keeps and the caller must not change."""

    def derive(self, weight: Weight, out: Derivatives) -> None:
        """Add the derivatives of `weight` times its last `value`, taking the weight as constant."""
