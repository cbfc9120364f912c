"""From the prior at new points to the posterior, for each kind of factorisation.

`cross` has the axes: training matrix, test batch, test row, and training row or column of the root. `own` is the new
points' own covariance, or with one axis less its diagonal. Results have first derivatives with respect to both.
"""

from typing import Protocol

import torch
from torch import Tensor

from safefit._core.run import Run
from safefit._gp.solvers.base import Factorization
from safefit._gp.solvers.kronecker import Eigen, KroneckerFactor, TaskByTask
from safefit._gp.solvers.low_rank import WoodburyFactor


class Conditioner(Protocol):
    """`weights` are those of the columns of `cross` in the mean. Without a structure, they are A⁻¹r as a column."""

    weights: Tensor

    def mean(self, cross: Tensor) -> Tensor:
        """Compute what the training data add to the mean."""

    def covariance(self, cross: Tensor, own: Tensor, run: Run) -> Tensor:
        """Compute the posterior's covariance, or its diagonal if `own` is one."""


def conditioner_of(factor: Factorization, residual: Tensor, run: Run) -> Conditioner:
    if isinstance(factor, KroneckerFactor):
        return _Multitask(factor, run)
    if isinstance(factor, WoodburyFactor):
        return _InWeights(factor)
    return _InRows(factor, _weights_of(factor, residual, run))


class _InRows(Conditioner):
    def __init__(self, factor: Factorization, weights: Tensor) -> None:
        self.weights, self._factor = weights, factor

    def mean(self, cross: Tensor) -> Tensor:
        return _times(cross, self.weights).squeeze(-1)

    def covariance(self, cross: Tensor, own: Tensor, run: Run) -> Tensor:
        return own - _explained(self._factor, cross, own.dim() == cross.dim(), run)


class _InWeights(Conditioner):
    """A low-rank GP is a linear model of its root's columns, so the training rows are not needed again."""

    def __init__(self, factor: WoodburyFactor) -> None:
        self.weights, self._inner = factor.weights, factor.inner

    def mean(self, cross: Tensor) -> Tensor:
        return _times(cross.to(self.weights.dtype), self.weights).squeeze(-1).to(cross.dtype)

    def covariance(self, cross: Tensor, own: Tensor, run: Run) -> Tensor:
        rows = cross.flatten(1, 2).to(self._inner.dtype)
        whitened = torch.linalg.solve_triangular(self._inner.mT, rows, upper=True, left=False).to(cross.dtype)
        whitened = whitened.unflatten(1, cross.shape[1:3])
        return own + (whitened @ whitened.mT if own.dim() == cross.dim() else whitened.square().sum(-1))


class _Multitask(Conditioner):
    """The posterior of each independent task, mixed into the model's. Its rows are those of the data kernel."""

    def __init__(self, factor: KroneckerFactor, run: Run) -> None:
        self._mixing, self._shifted = factor.mixing, factor.shifted
        if isinstance(shifted := factor.shifted, TaskByTask):
            weights = [
                _weights_of(shifted.factor(task), each.residual, run) for task, each in enumerate(shifted.systems)
            ]
            self.weights = torch.cat(weights, -1).to(factor.mixing.dtype) @ factor.mixing.mT
        else:
            self.weights = shifted.solve(factor.residual.unsqueeze(-1), run).squeeze(-1).mT @ factor.mixing.mT

    def mean(self, cross: Tensor) -> Tensor:
        return _times(cross, self.weights).flatten(-2)

    def covariance(self, cross: Tensor, own: Tensor, run: Run) -> Tensor:
        apart, mixing = self._of_each_task(cross, own, run), self._mixing
        if own.dim() < cross.dim():
            return _times(apart, mixing.square().mT).flatten(-2)
        pairs = (mixing.unsqueeze(2) * mixing.unsqueeze(1)).flatten(1, 2)
        mixed = (apart.flatten(1, 3) @ pairs.mT).view(*apart.shape[:4], *mixing.shape[1:])
        return mixed.transpose(3, 4).flatten(4).flatten(2, 3)

    def _of_each_task(self, cross: Tensor, own: Tensor, run: Run) -> Tensor:
        """The task is the last axis."""
        shifted = self._shifted
        if isinstance(shifted, TaskByTask):
            tasks = range(len(shifted.systems))
            return torch.stack([_covariance_of(shifted.factor(task), cross, own, run) for task in tasks], -1)
        assert isinstance(shifted, Eigen)
        rotated = _times(cross, shifted.basis)
        if own.dim() < cross.dim():
            return own.unsqueeze(-1) - _times(rotated.square(), shifted.inverses.mT)
        inverses = shifted.inverses[:, None, None].unbind(-2)
        return torch.stack([own - (rotated * inverse) @ rotated.mT for inverse in inverses], -1)


def _weights_of(factor: Factorization, residual: Tensor, run: Run) -> Tensor:
    return factor.weights if isinstance(factor, WoodburyFactor) else factor.solve(residual.unsqueeze(-1), run)


def _covariance_of(factor: Factorization, cross: Tensor, own: Tensor, run: Run) -> Tensor:
    if isinstance(factor, WoodburyFactor):
        return _InWeights(factor).covariance(cross, own, run)
    return own - _explained(factor, cross, own.dim() == cross.dim(), run)


def _times(cross: Tensor, matrix: Tensor) -> Tensor:
    """Multiply with no copy of `matrix` for each test batch."""
    return (cross.flatten(1, 2) @ matrix).unflatten(1, cross.shape[1:3])


def _explained(factor: Factorization, cross: Tensor, joint: bool, run: Run) -> Tensor:
    """Compute K A⁻¹ Kᵀ for each test batch K, or its diagonal, which has no derivative.

    With S = A⁻¹Kᵀ held fixed, K S + (K S)ᵀ has the same derivative, so the backward pass needs no solve.
    """
    columns = cross.detach().flatten(1, 2).mT
    if not joint:
        return factor.inv_quad(columns, run).unflatten(1, cross.shape[1:3])
    product = cross @ factor.solve(columns, run).mT.unflatten(1, cross.shape[1:3]).mT
    twice = product + product.mT
    return twice - twice.detach() / 2
