"""Kernels that are a function of the squared distance s between scaled features z: RBF, Matérn, RQ and periodic.

With S = −∂k/∂s, moving a feature by t changes the entry for rows a and b by −2 S (zₐ − z_b)(tₐ − t_b). Multiplied out,
the sums over all pairs are matrix products, so no derivative is ever formed.
"""

import math

import numpy as np
from gpytorch.kernels import Kernel
from scipy.spatial.distance import cdist

from safefit._gp.optimizers.newton.arrays.base import LOWEST_EXPONENT, Derivatives, Index, Inputs, Term, Weight
from safefit._gp.optimizers.newton.trust_region import Array

# Beyond this squared norm, |a|² + |b|² − 2ab loses too many digits.
_CANCELS_FROM = 1e5


class _Pairs:
    """The sums over pairs of rows, for one weighted slope."""

    def __init__(self, z: Array, slope: Array, weight: Weight, out: Derivatives) -> None:
        self._z, self._alpha = z, out.alpha
        self._slope, self._factor = out.weighted(weight, slope)
        self._both = both = out.against_inverse(self._slope)
        ones = np.ones(z.shape[1])
        self._sums, self._both_z = both @ ones + ones @ both, z @ both
        self._slope_alpha, self._slope_z = self._slope @ out.alpha, (z * out.alpha) @ self._slope

    def stretched(self, rates: Array) -> tuple[Array, Array]:
        """Compute the traces and images for t = −`rates` z, one for each feature."""
        z, squares, rates = self._z, self._z * self._z, 2 * self._factor * rates
        traces = squares @ self._sums - 2 * (self._both_z * z).sum(1)
        images = squares * self._slope_alpha - 2 * z * self._slope_z + (squares * self._alpha) @ self._slope
        return traces * rates, images * rates[:, None]

    def moved(self, features: Index | slice, t: Array) -> tuple[Array, Array]:
        """Compute the traces and images for any motion of some features."""
        z = self._z[features]
        product = z * t
        traces = product @ self._sums - (self._both_z[features] * t + (t @ self._both) * z).sum(1)
        images = product * self._slope_alpha - t * self._slope_z[features]
        images += (product * self._alpha) @ self._slope - z * ((t * self._alpha) @ self._slope)
        return -2 * self._factor * traces, -2 * self._factor * images


class RBF(Term):
    """exp(−s), and the base of the others."""

    _unit, _is_cusped = math.sqrt(0.5), False

    def __init__(self, kernel: Kernel, inputs: Inputs, columns: Index) -> None:
        self._inputs, self._columns = inputs, columns
        self._lengthscale = inputs.layout.slot(kernel, "raw_lengthscale", 2)
        if self._lengthscale.stop - self._lengthscale.start not in (1, len(columns)):
            raise NotImplementedError("the lengthscales do not match the columns")
        self._k = self._slope = inputs.matrix()
        place = {column: index for index, column in enumerate(inputs.warped)}
        warped = [(feature, place[column]) for feature, column in enumerate(columns.tolist()) if column in place]
        self._warped = np.array(warped).T if warped else None
        self._x = self._centred()
        self._padded = np.ones((2, len(self._x) + 2, inputs.rows))
        inputs.lengthscales.append((self._lengthscale, self._x))

    def value(self, values: Array) -> Array:
        self._values, self._z = values, self._features(values)
        self._profile(self._negated_squares(self._z))
        return self._k

    def derive(self, weight: Weight, out: Derivatives) -> None:
        pairs, inverse = _Pairs(self._z, self._slope, weight, out), 1 / self._values[self._lengthscale]
        out.add(self._lengthscale, *pairs.stretched(inverse))
        if self._warped is not None:
            features, places = self._warped
            rates = self._unit * (inverse if len(inverse) == 1 else inverse[features])[:, None]
            for slot, motion in self._inputs.motions:
                out.add(slot.start + places, *pairs.moved(features, motion[places] * rates))

    def _centred(self) -> Array:
        x = self._inputs.x[self._columns]
        return x - x.sum(1, keepdims=True) / x.shape[1]

    def _features(self, values: Array) -> Array:
        x = self._x if self._warped is None else self._centred()
        return x * (self._unit / values[self._lengthscale])[:, None]

    def _negated_squares(self, z: Array) -> Array:
        norms, out = (z * z).sum(0), self._k
        self._inputs.largest_norm = max(self._inputs.largest_norm, largest := float(norms.max()))
        if self._is_cusped or largest > _CANCELS_FROM:
            return np.negative(cdist(z.T, z.T, "sqeuclidean", out=out), out=out)
        left, right = self._padded
        left[:-2], right[:-2] = z, z + z
        left[-2] = right[-1] = -norms
        np.matmul(left.T, right, out=out).ravel()[:: len(out) + 1] = 0
        return out

    def _profile(self, negated: Array) -> None:
        """Turn −s, in the place of `_k`, into `_k` and `_slope`."""
        np.exp(np.maximum(negated, LOWEST_EXPONENT, out=negated), out=negated)


class Matern(RBF):
    """exp(−r) times a polynomial of r = √s."""

    def __init__(self, kernel: Kernel, inputs: Inputs, columns: Index) -> None:
        super().__init__(kernel, inputs, columns)
        self._nu, self._unit, self._is_cusped = kernel.nu, math.sqrt(2 * kernel.nu), kernel.nu == 0.5
        inputs.has_cusp |= self._is_cusped
        self._slope, self._decay = inputs.matrix(), inputs.matrix()

    def derive(self, weight: Weight, out: Derivatives) -> None:
        super().derive(weight * (1 / 6 if self._nu == 2.5 else 1 / 2), out)

    def _profile(self, negated: Array) -> None:
        """`derive` supplies the slope's constant factor."""
        r = np.sqrt(np.abs(negated, out=negated), out=negated)
        np.minimum(r, -LOWEST_EXPONENT, out=r)
        decay = self._slope if self._nu == 1.5 else self._decay
        np.exp(np.negative(r, out=decay), out=decay)
        if self._nu == 2.5:
            np.multiply(r, decay, out=self._slope)
            r *= self._slope
            r *= 1 / 3
            self._slope += decay
            r += self._slope
        elif self._nu == 1.5:
            r += 1
            r *= decay
        else:  # Like GPyTorch, this gives coincident points no gradient.
            self._slope.fill(0)
            np.divide(decay, r, out=self._slope, where=r > 1e-10)
            r[...] = decay


class RationalQuadratic(RBF):
    """(1 + s/α)^−α."""

    def __init__(self, kernel: Kernel, inputs: Inputs, columns: Index) -> None:
        super().__init__(kernel, inputs, columns)
        self._alpha = inputs.layout.slot(kernel, "raw_alpha", 1)
        self._slope, self._logarithm = inputs.matrix(), inputs.matrix()

    def derive(self, weight: Weight, out: Derivatives) -> None:
        super().derive(weight, out)
        out.add_matrix(self._alpha, weight, self._k - self._slope - self._k * self._logarithm)

    def _profile(self, negated: Array) -> None:
        alpha = self._values[self._alpha.start]
        ratio = np.multiply(np.abs(negated, out=negated), 1 / alpha, out=self._slope)
        np.log1p(ratio, out=self._logarithm)
        super()._profile(np.multiply(self._logarithm, -alpha, out=self._k))
        ratio += 1
        np.divide(self._k, ratio, out=self._slope)


class Periodic(RBF):
    """An RBF kernel on each column's place on a circle."""

    def __init__(self, kernel: Kernel, inputs: Inputs, columns: Index) -> None:
        super().__init__(kernel, inputs, columns)
        inputs.fixed(columns)
        self._period = inputs.layout.slot(kernel, "raw_period_length", 2)
        self._padded = np.ones((2, 2 * len(columns) + 2, inputs.rows))
        inputs.lengthscales.pop()  # Its own is measured on the circle.
        inputs.periods.append((self._period, self._x))

    def derive(self, weight: Weight, out: Derivatives) -> None:
        pairs, count = _Pairs(self._z, self._slope, weight, out), len(self._x)
        inverse = (0.5 / self._values[self._lengthscale] * np.ones((2, count))).ravel()
        rate = self._angles / self._values[self._period][:, None]
        turning = np.concatenate([self._z[count:] * rate, -self._z[:count] * rate])
        found = pairs.stretched(inverse), pairs.moved(slice(None), turning)
        for slot, (traces, images) in zip((self._lengthscale, self._period), found, strict=True):
            out.add(slot, traces[:count] + traces[count:], images[:count] + images[count:])

    def _features(self, values: Array) -> Array:
        self._angles = self._x * (2 * math.pi / values[self._period])[:, None]
        radius = np.sqrt(0.5 / values[self._lengthscale])[:, None]
        return np.concatenate([np.cos(self._angles) * radius, np.sin(self._angles) * radius])
