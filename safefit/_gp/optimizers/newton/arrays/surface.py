"""The loss of one model of a batch, its gradient and its average-information matrix, from LAPACK."""

import math

import numpy as np
from scipy.linalg import blas, lapack

from safefit._gp.optimizers.newton.arrays.base import Derivatives, Inputs, Layout
from safefit._gp.optimizers.newton.arrays.kernels import kronecker_of, term_of
from safefit._gp.optimizers.newton.arrays.reading import Reading
from safefit._gp.optimizers.newton.arrays.warp import Warp
from safefit._gp.optimizers.newton.check import ROUNDINGS
from safefit._gp.optimizers.newton.priors import Priors
from safefit._gp.optimizers.newton.small import MemberSurface
from safefit._gp.optimizers.newton.space import Space
from safefit._gp.optimizers.newton.starts import Clues
from safefit._gp.optimizers.newton.trust_region import Array

# Matrices that a term may make for a moment, and arrays of the size of the features and of the images.
_PASSING_MATRICES, _PASSING_ROWS = 2, 12
_SMALLEST_HALVED = 56


class ArraySurface(MemberSurface):
    """The loss in the MLL's unit, nats a row, over this model's `coordinates` of the space.

    Making it touches no large array.

    Args:
        member: Its index in the flattened batch.

    Attributes:
        chart: The part of the space that is this model's.
        bytes: The peak of an evaluation.

    Raises:
        NotImplementedError: If a part of the model has no closed form.
    """

    def __init__(self, reading: Reading, space: Space, priors: Priors, member: int = 0) -> None:
        layout, warping = Layout(space, reading.batch, member), reading.warping
        own = layout.own
        self.coordinates, self.chart = layout.coordinates, space.part(layout.coordinates)
        self.inputs = inputs = Inputs(layout, own(reading.x, 2).copy(), warping.features if warping else [])
        self._warp = None if warping is None else Warp(warping.module, inputs, own(warping.x, 2))
        self._kernel = (kronecker_of if reading.tasks else term_of)(reading.kernel, inputs, np.arange(len(inputs.x)))
        self._factor, self._scratch = inputs.matrix(), (inputs.matrix(), inputs.matrix())
        noises = [(layout.slot(module, name, 1), own(masks, 2)) for module, name, masks in reading.noises]
        means = [(layout.slot_of(key), own(design, 2)) for key, design in reading.design.items()]
        self._frozen, count = np.array(layout.frozen), len(self.coordinates) + len(layout.frozen)
        self._masks, self._design = np.zeros((2, count, inputs.rows))
        for matrix, parts in ((self._masks, noises), (self._design, means)):
            for slot, part in parts:
                if len(part) != slot.stop - slot.start:
                    raise NotImplementedError("the noise or the mean has another shape than expected")
                matrix[slot] += part
        self._fixed_noise, self._residual = own(reading.fixed_noise, 1), own(reading.residual, 1)
        self._found = np.concatenate([space.found[self.coordinates], self._frozen])
        self.priors = priors.of_member(self.coordinates, reading.batch, member)
        self.clues, self._sensitivity = Clues(self._residual, inputs.lengthscales, inputs.periods), math.inf
        vectors = _PASSING_ROWS * (count + len(inputs.x))
        self.bytes = int(8 * inputs.rows * ((inputs.matrices + _PASSING_MATRICES) * inputs.rows + vectors))

    def loss(self, point: Array) -> float:
        own = self.chart.values_at(point)
        self._point, self._values = point, own
        values, matrix = np.concatenate([own, self._frozen]) if len(self._frozen) else own, self._factor
        if self._warp is not None:
            self._warp.apply(values)
        matrix[...] = self._kernel.value(values)
        diagonal = matrix.ravel()[:: len(matrix) + 1]
        diagonal += values @ self._masks + self._fixed_noise
        self._variances = diagonal.copy()
        # LAPACK reads the transpose, which is the same matrix, in place.
        if lapack.dpotrf(matrix.T, lower=1, clean=1, overwrite_a=1)[1]:
            return math.inf
        residual = self._residual - (values - self._found) @ self._design
        self._alpha = lapack.dpotrs(matrix.T, residual, lower=1)[0]
        nats = residual @ self._alpha / 2 + np.log(diagonal).sum() + self.priors.loss(point, own)
        return float(nats / len(matrix) + math.log(2 * math.pi) / 2)

    def derivatives(self) -> tuple[Array, Array]:
        triangle, alpha, count, rows = self._factor, self._alpha, len(self._point), len(self._alpha)
        _invert_lower(triangle.T)
        lapack.dlauum(triangle.T, lower=1, overwrite_c=1)
        diagonal = triangle.ravel()[:: rows + 1]
        self._sensitivity = float(self._variances @ (diagonal + alpha * alpha)) / rows
        diagonal *= 0.5
        out = Derivatives(len(self._masks), triangle, alpha, self._scratch)
        self._kernel.derive(1.0, out)
        slopes, masks, design = self.chart.slopes(self._values), self._masks[:count], self._design[:count]
        images = out.images[:count] + masks * alpha
        gradient = (out.traces[:count] + masks @ diagonal - (0.5 * images + design) @ alpha) * slopes
        images += math.sqrt(2) * design
        images *= slopes[:, None]
        half = images @ triangle @ images.T
        curvature = (half + half.T) / 2
        self.priors.add_derivatives(self._point, self._values, slopes, gradient, curvature)
        return gradient / rows, curvature / rows

    def rounding(self, epsilon: float) -> float:
        # GPyTorch takes squared distances from squared norms. Near zero, a kernel with a cusp passes on their root.
        error = epsilon * (ROUNDINGS + self.inputs.largest_norm)
        return self._sensitivity * (math.sqrt(error) if self.inputs.has_cusp else error)


def _invert_lower(matrix: Array) -> Array:
    """Invert a lower triangle in place, by halves. OpenBLAS's own routine is slow on all but the smallest."""
    if len(matrix) <= _SMALLEST_HALVED:
        matrix[...] = lapack.dtrtri(matrix, lower=1, overwrite_c=1)[0]
    else:
        half = len(matrix) // 2
        corner = blas.dtrmm(-1.0, _invert_lower(matrix[:half, :half]), matrix[half:, :half], side=1, lower=1)
        matrix[half:, :half] = blas.dtrmm(1.0, _invert_lower(matrix[half:, half:]), corner, lower=1, overwrite_b=1)
    return matrix
