"""Standing in for an exact GP's own way of predicting, whose interface GPyTorch does not document.

`ExactGP.__call__` joins the training and test inputs and runs the model on both, which for some models is as large as
the whole covariance. So for the length of a loan the model is of a subclass that steps in just before that call. The
model's own overrides, its transforms and its noise all still apply.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol

from gpytorch import Module, settings
from gpytorch.distributions import MultivariateNormal
from gpytorch.models import ExactGP
from gpytorch.models.exact_prediction_strategies import prediction_strategy
from torch import Tensor


class Lender(Protocol):
    def posterior(self, model: ExactGP, inputs: Sequence[Tensor], kwargs: Mapping[str, object]) -> MultivariateNormal:
        """Compute what the model's call would."""

    def needs_only_marginals(self) -> bool:
        """Tell whether nothing but means and variances will be read."""


@contextlib.contextmanager
def predicting_by(model: ExactGP, lender: Lender) -> Iterator[None]:
    """Make the model's own calls in evaluation mode go to `lender`, until its caches are dropped."""
    inputs, targets, likelihood = list(model.train_inputs), model.train_targets, model.likelihood

    @functools.cache
    def upstreams() -> Any:
        return own or prediction_strategy(inputs, Module.__call__(model, *inputs), targets, likelihood)

    own, kind = model.prediction_strategy, own_class(model)
    outer = type(model) if isinstance(own, _StandIn) else kind
    model.__class__, model.prediction_strategy = _lent(kind), _StandIn(lender, upstreams)
    try:
        yield
    finally:
        model.__class__, model.prediction_strategy = outer, own


def own_class(model: object) -> type:
    """Return the class that the model has outside a loan."""
    return vars(type(model)).get("_own_class", type(model))


class _StandIn:
    """Holds the strategy's place. Whatever else is asked of it, such as a fantasy, is left to GPyTorch's."""

    def __init__(self, lender: Lender, upstreams: Callable[[], Any]) -> None:
        self.lender, self._upstreams = lender, upstreams

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._upstreams(), name)

    def __reduce__(self) -> Any:
        return type(None), ()  # A copy of the model goes without, as it goes without GPyTorch's.


class _Lent(ExactGP):
    def __call__(self, *inputs: Tensor, **kwargs: object) -> MultivariateNormal:
        if self.training or settings.prior_mode.on() or not isinstance(self.prediction_strategy, _StandIn):
            return super().__call__(*inputs, **kwargs)
        columns = [x.unsqueeze(-1) if x.dim() == 1 else x for x in inputs]
        return self.prediction_strategy.lender.posterior(self, columns, kwargs)

    def __reduce_ex__(self, protocol: object) -> Any:
        """A copy or a pickle is of the model's own class."""
        return object.__new__, (own_class(self),), *super().__reduce_ex__(2)[2:]


@functools.lru_cache(maxsize=32)
def _lent(kind: Any) -> type:
    namespace = {"_own_class": kind, "__module__": kind.__module__, "__qualname__": kind.__qualname__}
    if getattr(getattr(kind, "posterior", None), "__qualname__", "") == "KroneckerMultiTaskGP.posterior":
        namespace["posterior"] = _through_the_call(kind.posterior)
    return type(kind)(kind.__name__, (kind, _Lent), namespace)


def _through_the_call(own: Callable[..., Any]) -> Callable[..., Any]:
    """BoTorch's Kronecker model has algebra of its own, which builds the whole matrix. Only it can draw its samples."""
    from botorch.posteriors import GPyTorchPosterior

    @functools.wraps(own)
    def posterior(model: Any, X: Tensor, *args: Any, **kwargs: Any) -> Any:
        strategy = model.prediction_strategy
        is_lent = isinstance(strategy, _StandIn) and strategy.lender.needs_only_marginals()
        given = {name for name, value in kwargs.items() if value is not None}
        if not is_lent or args or given - {"observation_noise"}:
            return own(model, X, *args, **kwargs)
        latent = model(X := model.transform_inputs(X))
        made = GPyTorchPosterior(model.likelihood(latent) if kwargs.get("observation_noise") else latent)
        transform = getattr(model, "outcome_transform", None)
        return made if transform is None else transform.untransform_posterior(made, X=X)

    return posterior
