"""The names that are served, and the drop-in behind each. A drop-in is imported at its first call."""

from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple

from safefit._core.memory.sizes import MemoryLimit

Keywords = dict[str, Any]
Function = Callable[..., Any]
# From upstream's function, the call's arguments and the limit in force, to what the caller gets.
Serve = Callable[[Function, tuple[Any, ...], Keywords, MemoryLimit], Any]


class Name(NamedTuple):
    """A function of upstream's, or a method as `Class.method`. Classes stay, so that pickles name upstream's.

    Attributes:
        module: Where it is defined.
        fits: The parameter that takes the model on which the call leaves its report, if there is one.
        not_from: Modules whose calls are left to upstream.
    """

    module: str
    attribute: str
    serve: Serve
    fits: str | None = None
    not_from: tuple[str, ...] = ()


def _find(home: str, name: str) -> Function:
    import_module("safefit._api.frameworks")  # A release asks the frameworks about their cycles.
    return getattr(import_module(home), name)


def _drop_in(name: str, home: str = "safefit", takes_limit: bool = True, **settings: object) -> Serve:
    def serve(upstream: Function, args: tuple[Any, ...], kwargs: Keywords, limit: MemoryLimit) -> Any:
        return _find(home, name)(*args, **settings | ({"memory_limit": limit} if takes_limit else {}) | kwargs)

    return serve


def _fit_estimator(upstream: Function, args: tuple[Any, ...], kwargs: Keywords, limit: MemoryLimit) -> Any:
    return _find("safefit._boosting.estimators", "fit_in_place")(args[0], upstream, args[1:], kwargs, limit)


def _choose(upstream: Function, args: tuple[Any, ...], kwargs: Keywords, limit: MemoryLimit) -> Any:
    return _find("safefit._gp.sampling.thompson", "choose")(upstream, *args, **kwargs, memory_limit=limit)


_OPTIMIZE, _SAMPLING = "botorch.optim.optimize", "botorch.generation.sampling"
# An estimator's `fit` is served as a whole, and a Dask worker's `train` is one part of a collective.
_CALLERS_OF_TRAIN = ("xgboost.sklearn", "xgboost.dask", "xgboost.spark.core")

NAMES = (
    Name("botorch.fit", "fit_gpytorch_mll", _drop_in("fit_gpytorch_mll", to_cpu=False, progress=False), fits="mll"),
    Name("botorch.optim.core", "torch_minimize", _drop_in("torch_minimize", takes_limit=False)),
    Name(_OPTIMIZE, "optimize_acqf", _drop_in("optimize_acqf")),
    Name(_OPTIMIZE, "optimize_acqf_discrete", _drop_in("optimize_acqf_discrete")),
    Name(_OPTIMIZE, "optimize_acqf_list", _drop_in("optimize_acqf_list")),
    Name(_OPTIMIZE, "optimize_acqf_mixed", _drop_in("optimize_acqf_mixed")),
    Name(f"{_OPTIMIZE}_mixed", "optimize_acqf_mixed_alternating", _drop_in("optimize_acqf_mixed_alternating")),
    Name(_SAMPLING, "MaxPosteriorSampling.forward", _choose),
    Name(_SAMPLING, "ConstrainedMaxPosteriorSampling.forward", _choose),
    # The regressor inherits the first, and the forests call those of their bases.
    Name("xgboost.sklearn", "XGBModel.fit", _fit_estimator, fits="self"),
    Name("xgboost.sklearn", "XGBClassifier.fit", _fit_estimator, fits="self"),
    Name("xgboost.sklearn", "XGBRanker.fit", _fit_estimator, fits="self"),
    Name("xgboost.training", "train", _drop_in("train", "safefit.xgboost", to_cpu=False), not_from=_CALLERS_OF_TRAIN),
    Name("xgboost.training", "cv", _drop_in("cv", "safefit.xgboost")),
)
