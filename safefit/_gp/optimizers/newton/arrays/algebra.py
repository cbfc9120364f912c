"""Scaled kernels, sums and products, and the kernels that are polynomials of the inputs."""

import functools
import operator

import numpy as np
from gpytorch.kernels import Kernel

from safefit._gp.optimizers.newton.arrays.base import Derivatives, Index, Inputs, Term, Weight
from safefit._gp.optimizers.newton.trust_region import Array


class Scaled(Term):
    def __init__(self, kernel: Kernel, inputs: Inputs, base: Term) -> None:
        self._slot, self._base, self._k = inputs.layout.slot(kernel, "raw_outputscale", 0), base, inputs.matrix()

    def value(self, values: Array) -> Array:
        self._scale, self._unscaled = float(values[self._slot.start]), self._base.value(values)
        return np.multiply(self._unscaled, self._scale, out=self._k)

    def derive(self, weight: Weight, out: Derivatives) -> None:
        out.add_matrix(self._slot, weight, self._unscaled)
        self._base.derive(weight * self._scale, out)


class Sum(Term):
    _combine: np.ufunc = np.add

    def __init__(self, inputs: Inputs, terms: list[Term]) -> None:
        self._terms, self._k = terms, inputs.matrix()

    def value(self, values: Array) -> Array:
        self._parts = [term.value(values) for term in self._terms]
        return functools.reduce(functools.partial(self._combine, out=self._k), self._parts)

    def derive(self, weight: Weight, out: Derivatives) -> None:
        for term in self._terms:
            term.derive(weight, out)


class Product(Sum):
    _combine = np.multiply

    def __init__(self, inputs: Inputs, terms: list[Term]) -> None:
        super().__init__(inputs, terms)
        inputs.matrices += 2  # The weight of a factor, and that times a scale.

    def derive(self, weight: Weight, out: Derivatives) -> None:
        for index, term in enumerate(self._terms):
            others = self._parts[:index] + self._parts[index + 1 :]
            term.derive(functools.reduce(operator.mul, others, weight), out)


class Constant(Term):
    def __init__(self, kernel: Kernel, inputs: Inputs, columns: Index) -> None:
        self._slot, self._k = inputs.layout.slot(kernel, "raw_constant", 1), inputs.matrix()

    def value(self, values: Array) -> Array:
        self._k.fill(values[self._slot.start])
        return self._k

    def derive(self, weight: Weight, out: Derivatives) -> None:
        out.add_matrix(self._slot, weight, np.ones_like(self._k))


class Linear(Term):
    def __init__(self, kernel: Kernel, inputs: Inputs, columns: Index) -> None:
        self._slot, self._x = inputs.layout.slot(kernel, "raw_variance", 2), inputs.fixed(columns)
        self._k = inputs.matrix()

    def value(self, values: Array) -> Array:
        return np.matmul(self._x.T * values[self._slot], self._x, out=self._k)

    def derive(self, weight: Weight, out: Derivatives) -> None:
        x = self._x
        traces = ((x @ out.against_inverse(weight)) * x).sum(1)
        out.add(self._slot, traces, x * weighted_sums(x * out.alpha, weight))


class Polynomial(Term):
    def __init__(self, kernel: Kernel, inputs: Inputs, columns: Index) -> None:
        self._slot, self._x = inputs.layout.slot(kernel, "raw_offset", 1), inputs.fixed(columns)
        self._power, self._base, self._k = kernel.power, inputs.matrix(), inputs.matrix()

    def value(self, values: Array) -> Array:
        np.matmul(self._x.T, self._x, out=self._base)
        self._base += values[self._slot.start]
        return np.power(self._base, self._power, out=self._k)

    def derive(self, weight: Weight, out: Derivatives) -> None:
        out.add_matrix(self._slot, weight, self._power * self._base ** (self._power - 1))


def weighted_sums(rows: Array, weight: Weight) -> Array:
    """Multiply by a weight matrix. A number stands for a matrix that is full of it."""
    if isinstance(weight, np.ndarray):
        return rows @ weight
    return np.broadcast_to(weight * rows.sum(1, keepdims=True), rows.shape)
