"""Standing in for an exact GP's prediction strategy, whose interface GPyTorch does not document."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from gpytorch import Module
from gpytorch.models import ExactGP
from gpytorch.models.exact_prediction_strategies import prediction_strategy
from linear_operator import LinearOperator
from torch import Size, Tensor

# From the prior's mean and covariance at the test points, and their covariance with the training points.
Posterior = Callable[[Tensor, LinearOperator, LinearOperator], tuple[Tensor, LinearOperator]]


@contextlib.contextmanager
def predicting_by(model: ExactGP, train_shape: Size, posterior: Posterior) -> Iterator[None]:
    """Make the model's own calls use `posterior`, so that they still apply its transforms and its noise."""
    inputs, targets, likelihood = list(model.train_inputs), model.train_targets, model.likelihood

    @functools.cache
    def upstreams() -> Any:
        return own or prediction_strategy(inputs, Module.__call__(model, *inputs), targets, likelihood)

    own, model.prediction_strategy = model.prediction_strategy, _StandIn(train_shape, posterior, upstreams)
    try:
        yield
    finally:
        model.prediction_strategy = own


class _StandIn:
    """Has what `ExactGP.__call__` asks of a strategy. Anything else, such as a fantasy, is left to GPyTorch's."""

    def __init__(self, train_shape: Size, posterior: Posterior, upstreams: Callable[[], Any]) -> None:
        self.train_shape, self.num_train, self._posterior = train_shape, train_shape.numel(), posterior
        self._upstreams = upstreams

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._upstreams(), name)

    def __reduce__(self) -> Any:
        return type(None), ()  # A copy of the model goes without, as it goes without GPyTorch's.

    def exact_prediction(
        self, test_mean: Tensor, test_test_covar: LinearOperator, test_train_covar: LinearOperator | None = None
    ) -> tuple[Tensor, LinearOperator]:
        if test_train_covar is not None:
            return self._posterior(test_mean, test_test_covar, test_train_covar)
        joint, start = test_test_covar, self.num_train  # GPyTorch 1.14 passes the prior of all the points.
        return self._posterior(test_mean[..., start:], joint[..., start:, start:], joint[..., start:, :start])
