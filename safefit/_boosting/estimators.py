"""The drop-ins for XGBoost's scikit-learn estimators."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import xgboost

from safefit._boosting.boosters import move_to_cpu, names_accelerator
from safefit._boosting.callbacks import fresh_callbacks
from safefit._memory.errors import warn
from safefit._memory.host import HOST
from safefit._memory.run import Run
from safefit._memory.sizes import MemoryLimit, format_bytes, parse_limit
from safefit._memory.tracebacks import unpinning

Fit = TypeVar("Fit", bound=Callable[..., Any])

_DIFFERENCES = """

    It takes every argument of `xgboost.{name}`, grows the same trees, and differs in these ways:

    1. After `fit` the booster is on the CPU. `get_params()` keeps `device`, so a clone or a refit trains there again.
    2. Memory is released after `fit`, also after an error, and `safefit.report(estimator)` says what it took.
    3. XGBoost's own callbacks start fresh at each `fit`.

    Args:
        memory_limit: Extra host memory for `fit`. A fit that takes more warns afterwards; it is not held back.
        to_cpu: Pass False to leave the booster on the device that it trained on.
    """


def _safe(upstream_fit: Fit) -> Fit:
    """Wrap a `fit`, keeping its signature: scikit-learn reads it to find `sample_weight` and to route metadata."""

    @functools.wraps(upstream_fit)
    def fit(self: Any, *args: Any, **kwargs: Any) -> Any:
        # Not get_params(): each call of it draws from a `random_state` that is a generator.
        limit = parse_limit(self.memory_limit)
        accelerated = names_accelerator(self.device)
        run = Run(HOST, limit if limit.given else None, models=[self])
        run.used_other_accelerator = accelerated
        with run, fresh_callbacks(self.callbacks):
            run.strategy = f"XGBoost, in memory, on {self.device or 'cpu'}"
            earlier_rounds = _rounds_in(kwargs.get("xgb_model"))
            upstream_fit(self, *args, **kwargs)
            booster = self.get_booster()
            # A continued model brings its own device. Training has already emptied the buffers.
            if self.to_cpu and (accelerated or earlier_rounds):
                move_to_cpu(booster)
            run.steps = booster.num_boosted_rounds() - earlier_rounds
            run.end("finished", _stop_reason(booster, run.steps, self.get_num_boosting_rounds()))
        if run.budget is not None and run.report.peak_bytes > run.budget:
            warn(
                f"The fit took {format_bytes(run.report.peak_bytes)}, which is over memory_limit "
                f"({format_bytes(run.budget)}). Lower max_depth, max_bin or max_cached_hist_node.",
                RuntimeWarning,
            )
        return self

    return cast(Fit, unpinning(fit))


def _rounds_in(model: Any) -> int:
    if model is None:
        return 0
    if isinstance(model, xgboost.XGBModel):
        model = model.get_booster()
    return (model if isinstance(model, xgboost.Booster) else xgboost.Booster(model_file=model)).num_boosted_rounds()


def _stop_reason(booster: xgboost.Booster, rounds: int, planned: int) -> str:
    if rounds >= planned:
        return "all rounds were trained"
    best = booster.attr("best_iteration")
    return "a callback stopped it" if best is None else f"early stopping, with the best score at round {best}"


class _Safe:
    """What the five share. It must not define `get_params`: XGBoost picks the base to read parameters from by that."""

    memory_limit: MemoryLimit
    to_cpu: bool

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if cls.__module__ == __name__:
            cls.__module__ = "safefit"  # Pickles name only public names.
            cls.__doc__ = (cls.__doc__ or "") + _DIFFERENCES.format(name=cls.__name__)

    def get_xgb_params(self) -> dict[str, Any]:
        """The parameters for the native library, which knows nothing of safefit's."""
        parameters = super().get_xgb_params()  # type: ignore[misc]
        return {name: value for name, value in parameters.items() if name not in ("memory_limit", "to_cpu")}

    def set_params(self: Any, **params: Any) -> Any:
        """Set parameters. A fitted booster stays on the CPU unless `device` is among them."""
        super().set_params(**params)  # type: ignore[misc]
        # Upstream sends every parameter to the booster again, `device` included.
        if self.__sklearn_is_fitted__() and self.to_cpu and "device" not in params and names_accelerator(self.device):
            self.get_booster().set_param({"device": "cpu"})
        return self


class XGBClassifier(_Safe, xgboost.XGBClassifier):
    """Gradient-boosted classification that leaves nothing behind and predicts on any CPU."""

    def __init__(
        self,
        *,
        objective: Any = "binary:logistic",
        memory_limit: MemoryLimit = None,
        to_cpu: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(objective=objective, **kwargs)
        self.memory_limit, self.to_cpu = memory_limit, to_cpu

    fit = _safe(xgboost.XGBClassifier.fit)


class XGBRegressor(_Safe, xgboost.XGBRegressor):
    """Gradient-boosted regression that leaves nothing behind and predicts on any CPU."""

    def __init__(
        self,
        *,
        objective: Any = "reg:squarederror",
        memory_limit: MemoryLimit = None,
        to_cpu: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(objective=objective, **kwargs)
        self.memory_limit, self.to_cpu = memory_limit, to_cpu

    fit = _safe(xgboost.XGBRegressor.fit)


class XGBRanker(_Safe, xgboost.XGBRanker):
    """Gradient-boosted ranking that leaves nothing behind and predicts on any CPU."""

    def __init__(
        self, *, objective: str = "rank:ndcg", memory_limit: MemoryLimit = None, to_cpu: bool = True, **kwargs: Any
    ) -> None:
        super().__init__(objective=objective, **kwargs)
        self.memory_limit, self.to_cpu = memory_limit, to_cpu

    fit = _safe(xgboost.XGBRanker.fit)


class _SafeForest(_Safe):
    def __init__(
        self,
        *,
        learning_rate: float = 1.0,
        subsample: float = 0.8,
        colsample_bynode: float = 0.8,
        reg_lambda: float = 1e-5,
        memory_limit: MemoryLimit = None,
        to_cpu: bool = True,
        **kwargs: Any,
    ) -> None:
        kwargs.update(
            learning_rate=learning_rate, subsample=subsample, colsample_bynode=colsample_bynode, reg_lambda=reg_lambda
        )
        super().__init__(**kwargs)
        self.memory_limit, self.to_cpu = memory_limit, to_cpu


class XGBRFClassifier(_SafeForest, xgboost.XGBRFClassifier):
    """Random-forest classification that leaves nothing behind and predicts on any CPU."""

    fit = _safe(xgboost.XGBRFClassifier.fit)


class XGBRFRegressor(_SafeForest, xgboost.XGBRFRegressor):
    """Random-forest regression that leaves nothing behind and predicts on any CPU."""

    fit = _safe(xgboost.XGBRFRegressor.fit)
