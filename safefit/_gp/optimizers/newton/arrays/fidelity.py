"""BoTorch's kernels on fidelities."""

import itertools

import numpy as np
from gpytorch.kernels import Kernel

from safefit._gp.optimizers.newton.arrays.base import Derivatives, Index, Inputs, Term, Weight
from safefit._gp.optimizers.newton.trust_region import Array


class Bias(Term):
    """The factor of the biased part of a `LinearTruncatedFidelityKernel`.

    For each set of its fidelities f, it has a term Π (1 − fₐ)(1 − f_b) · (1 + Σ fₐ f_b)^power.
    """

    def __init__(self, kernel: Kernel, inputs: Inputs, columns: Index) -> None:
        self._slot, fidelities = inputs.layout.slot(kernel, "raw_power", 1), inputs.fixed(columns).clip(0, 1)
        sets = (each for size in (1, 2) for each in itertools.combinations(fidelities, size))
        self._sets, self._k, self._slope = [np.array(each) for each in sets], inputs.matrix(), inputs.matrix()
        self._logarithms: list[Array] = []
        inputs.matrices += len(self._sets)

    def value(self, values: Array) -> Array:
        self._logarithms = self._logarithms or [np.log1p(f.T @ f) for f in self._sets]
        self._k[...] = self._slope[...] = 0
        for fidelities, logarithm in zip(self._sets, self._logarithms, strict=True):
            shortfall, term = (1 - fidelities).prod(0), values[self._slot.start] * logarithm
            np.exp(term, out=term)
            term *= shortfall
            term *= shortfall[:, None]
            self._k += term
            term *= logarithm
            self._slope += term
        return self._k

    def derive(self, weight: Weight, out: Derivatives) -> None:
        out.add_matrix(self._slot, weight, self._slope)


class _Offset(Term):
    """An offset plus something to a power."""

    def __init__(self, kernel: Kernel, inputs: Inputs, columns: Index) -> None:
        self._offset, self._power = (inputs.layout.slot(kernel, name, 1) for name in ("raw_offset", "raw_power"))
        self._x, self._k = inputs.fixed(columns), inputs.matrix()

    def derive(self, weight: Weight, out: Derivatives) -> None:
        out.add_matrix(self._offset, weight, np.ones_like(self._k))


class Downsampling(_Offset):
    """offset + Σ ((1 − xₐ)(1 − x_b))^(1 + power)."""

    def value(self, values: Array) -> Array:
        self._raised = (1 - self._x) ** (1 + values[self._power.start])
        np.matmul(self._raised.T, self._raised, out=self._k)
        self._k += values[self._offset.start]
        return self._k

    def derive(self, weight: Weight, out: Derivatives) -> None:
        super().derive(weight, out)
        half = (self._raised * np.log(np.where(self._x < 1, 1 - self._x, 1.0))).T @ self._raised
        out.add_matrix(self._power, weight, half + half.T)


class ExponentialDecay(_Offset):
    """offset + (1 + |xₐ + x_b| / lengthscale)^−power, on one column."""

    def __init__(self, kernel: Kernel, inputs: Inputs, columns: Index) -> None:
        super().__init__(kernel, inputs, columns)
        if len(columns) != 1:
            raise NotImplementedError("the decay is over several columns")
        self._lengthscale = inputs.layout.slot(kernel, "raw_lengthscale", 2)
        self._base, self._decay = inputs.matrix(), inputs.matrix()

    def value(self, values: Array) -> Array:
        self._length, self._exponent = values[self._lengthscale.start], values[self._power.start]
        scaled = self._x / self._length
        np.abs(np.add(scaled, scaled.T, out=self._base), out=self._base)
        self._base += 1
        np.power(self._base, -self._exponent, out=self._decay)
        return np.add(self._decay, values[self._offset.start], out=self._k)

    def derive(self, weight: Weight, out: Derivatives) -> None:
        super().derive(weight, out)
        out.add_matrix(self._power, weight, -np.log(self._base) * self._decay)
        out.add_matrix(self._lengthscale, weight, (1 - 1 / self._base) * self._decay * (self._exponent / self._length))
