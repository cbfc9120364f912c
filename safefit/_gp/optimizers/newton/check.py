"""The one check of a closed-form result against the loss that the model itself computes."""

import warnings

import numpy as np
import torch
from gpytorch import settings
from linear_operator.utils.errors import NanError, NotPSDError
from linear_operator.utils.warnings import NumericalWarning

from safefit._gp.optimizers.base import GiveWay, Problem
from safefit._gp.optimizers.newton.space import as_array
from safefit._gp.optimizers.newton.trust_region import Array
from safefit._gp.upstream.models import likelihood_arguments
from safefit._gp.upstream.threads import evaluation_lock

# A bound on the error of an entry of the covariance, in units of its last place.
ROUNDINGS = 1000
_ALWAYS_ALLOWED = 1e-5
# A model whose own precision puts its loss further off than this would not predict as it was fitted.
_NEVER_ALLOWED = 2e-2
_MOST_ENTRIES = 2**22


class Check:
    """Compares losses with the MLL's own, inside the budget.

    Args:
        entries: Of the covariance matrices of the whole batch.
        copies: A bound on how many arrays of that size GPyTorch holds while it computes them.

    Raises:
        GiveWay: If the budget has room only for an estimate of the loss.
    """

    def __init__(self, problem: Problem, entries: int, copies: float) -> None:
        fits = entries <= _MOST_ENTRIES and 8 * entries * copies <= (problem.run.budget or 0)
        self._problem, self._is_direct = problem, fits and problem.view.device.type == "cpu"
        if not self._is_direct and problem.is_estimate:
            raise GiveWay

    def confirms(self, losses: Array, rounding: Array) -> bool:
        """Tell whether the models of the batch have these losses, given how far `rounding` may move them."""
        try:
            with warnings.catch_warnings(action="ignore", category=NumericalWarning):
                own = as_array(self._own_losses()).ravel()
        except (NanError, NotPSDError, ValueError):  # The last is a prior's, outside its support.
            return False
        allowed = np.minimum(rounding, _NEVER_ALLOWED) + _ALWAYS_ALLOWED * (1 + np.abs(losses))
        return own.shape == losses.shape and bool((np.abs(own - losses) <= allowed).all())

    def _own_losses(self) -> torch.Tensor:
        mll, model, objective = self._problem.view.mll, self._problem.view.model, self._problem.objective
        if not self._is_direct:
            assert objective is not None
            self._problem.training.prepare()
            return objective.evaluate({})
        with (
            evaluation_lock(),
            torch.no_grad(),
            settings.debug(False),
            settings.fast_computations(False, False, False),
            settings.lazily_evaluate_kernels(False),
        ):
            return -mll(model(*model.train_inputs), model.train_targets, *likelihood_arguments(model))
