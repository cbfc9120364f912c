"""Kernels on columns of labels: BoTorch's categorical kernel, and the index kernels of multi-task models."""

import numpy as np
from gpytorch.kernels import Kernel

from safefit._gp.optimizers.newton.arrays.algebra import weighted_sums
from safefit._gp.optimizers.newton.arrays.base import LOWEST_EXPONENT, Derivatives, Index, Inputs, Term, Weight
from safefit._gp.optimizers.newton.trust_region import Array


class Categorical(Term):
    """exp(−mean of δ / lengthscale), where δ is 1 for a column in which two rows differ."""

    def __init__(self, kernel: Kernel, inputs: Inputs, columns: Index) -> None:
        self._slot, self._k = inputs.layout.slot(kernel, "raw_lengthscale", 2), inputs.matrix()
        self._x = inputs.fixed(columns)
        self._levels = [np.unique(column) for column in self._x]
        self._counts = np.array([len(levels) for levels in self._levels])
        inputs.matrices += 5 * self._counts.sum() / inputs.rows
        self._one_hot: Array = np.empty(0)

    def value(self, values: Array) -> Array:
        if not self._one_hot.size:  # Not before the plan has found room for it.
            pairs = zip(self._levels, self._x, strict=True)
            self._one_hot = np.concatenate([levels[:, None] == column for levels, column in pairs]).astype(float)
            self._others = 1 - self._one_hot
        self._lengthscales = values[self._slot] * np.ones(len(self._x))
        rates = np.repeat(-1 / (len(self._x) * self._lengthscales), self._counts)
        exponent = np.matmul(self._one_hot.T * rates, self._others, out=self._k)
        return np.exp(np.maximum(exponent, LOWEST_EXPONENT, out=exponent), out=exponent)

    def derive(self, weight: Weight, out: Derivatives) -> None:
        matrix, factor = out.weighted(weight, self._k)
        traces = ((self._others @ out.against_inverse(matrix)) * self._one_hot).sum(1)
        images = ((self._others * out.alpha) @ matrix) * self._one_hot
        firsts, rates = self._counts.cumsum() - self._counts, factor / (len(self._x) * self._lengthscales**2)
        out.add(self._slot, np.add.reduceat(traces, firsts) * rates, np.add.reduceat(images, firsts) * rates[:, None])


class Tasks(Term):
    """The entry of B = F Fᵀ + diag(v) for the tasks of two rows. BoTorch's may divide B by that of a target task."""

    def __init__(self, kernel: Kernel, inputs: Inputs, columns: Index) -> None:
        factor = "raw_covar_factor" if hasattr(kernel, "raw_covar_factor") else "covar_factor"
        self._factor, self._variance = inputs.layout.slot(kernel, factor, 2), inputs.layout.slot(kernel, "raw_var", 1)
        self._target = kernel.target_task_index if getattr(kernel, "unit_scale_for_target", False) else None
        self._identity, tasks = np.eye(self._variance.stop - self._variance.start), inputs.fixed(columns).astype(int)
        if len(tasks) != 1 or tasks.min() < 0 or tasks.max() >= len(self._identity):
            raise NotImplementedError("the tasks are not one column of indices")
        self._one_hot, self._k = self._identity[:, tasks[0]], inputs.matrix()
        count, changes = len(self._identity), self._factor.stop - self._factor.start
        inputs.matrices += changes * count * (4 * count + inputs.rows) / inputs.rows**2

    def value(self, values: Array) -> Array:
        self._f = values[self._factor].reshape(len(self._identity), -1)
        covariance = self._f @ self._f.T + self._identity * values[self._variance]
        self._unit = 1.0 if self._target is None else covariance[self._target, self._target]
        self._b = covariance / self._unit
        return np.matmul(self._one_hot.T @ self._b, self._one_hot, out=self._k)

    def derive(self, weight: Weight, out: Derivatives) -> None:
        identity, one_hot = self._identity, self._one_hot
        by_pair = one_hot @ out.against_inverse(weight) @ one_hot.T
        by_task = weighted_sums(one_hot * out.alpha, weight)
        half = (identity[:, None, :, None] * self._f.T[None, :, None, :]).reshape(-1, *identity.shape)
        of_variance = identity[:, :, None] * identity[:, None, :]
        for slot, change in ((self._factor, half + half.swapaxes(1, 2)), (self._variance, of_variance)):
            if self._target is not None:
                change = (change - change[:, self._target, self._target, None, None] * self._b) / self._unit
            images = np.einsum("ksa,sa->ka", change @ by_task, one_hot)
            out.add(slot, (change * by_pair).sum((1, 2)), images)
