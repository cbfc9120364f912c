"""The drop-ins for XGBoost's scikit-learn estimators."""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

from safefit._boosting import upstream
from safefit._boosting.boosters import beside_booster
from safefit._boosting.data.encoding import for_prediction
from safefit._boosting.driver import Driver
from safefit._boosting.predict.methods import own_prediction
from safefit._core.checkpoint.file import CheckpointPath
from safefit._core.errors import warn
from safefit._core.memory.sizes import MemoryLimit, parse_limit
from safefit._core.serving import original
from safefit._core.tracebacks import unpinning
from safefit._tables.frames import Frame

Method = TypeVar("Method", bound=Callable[..., Any])
# The name of one of XGBoost's objectives, or a function from labels and margins to gradients and Hessians.
Objective = str | Callable[..., tuple[Any, Any]] | None

_DIFFERENCES = """

    It takes every argument of `xgboost.{name}`, grows the same trees, and differs in these ways:

    1. `fit` stays inside `memory_limit`, and starts again with less if memory runs out: at last on the CPU.
    2. `fit` and `eval_set` take files, as in `fit("table.parquet", "label")`, and re-iterables of (X, y[, weight]).
    3. After `fit` the booster is on the CPU. `get_params()` keeps `device`, so a clone or a refit trains there again.
    4. Memory is released after `fit`, also after an error, and `safefit.report(estimator)` says what it took.
    5. XGBoost's own callbacks start fresh at each `fit`, and predicting keeps the limit and leaves no buffer behind.
    6. `fit(..., checkpoint=path, checkpoint_every=None)` saves its rounds, and the same call resumes.
    7. Given Dask collections, `fit` trains on the active client, and predictions are lazy.

    Args:
        memory_limit: Extra working memory that a fit or a prediction may take: bytes, a string such as "512MiB",
            or a float in (0, 1] as a share of what is free. None is a safe share of what is free.
        to_cpu: Pass False to leave the booster on the device that it trained on.
        **kwargs: The other parameters of `xgboost.{name}`.

    Returns:
        An unfitted estimator. Its `fit` returns the estimator itself.

    Raises:
        MemoryBudgetError: From `fit`, if no way of training fits. The estimator is then as it was.
        ValueError: From `fit`, for a malformed `memory_limit` or batch, or the checkpoint of another fit.

    Example:
        model = safefit.{name}(max_depth=8, memory_limit="2G").fit(X, y{qid})
        print(model.predict(X), safefit.report(model))
    """


def _positional_as_in(upstream_method: Callable[..., object]) -> Callable[[Method], Method]:
    """Let a method take keyword-only arguments by position, in upstream's order and with its FutureWarning."""
    _, *parameters = inspect.signature(upstream_method).parameters.values()
    names = [parameter.name for parameter in parameters if parameter.kind != parameter.VAR_KEYWORD]
    positional = sum(parameter.kind == parameter.POSITIONAL_OR_KEYWORD for parameter in parameters)

    def decorate(method: Method) -> Method:
        @functools.wraps(method)
        def lenient(self: object, *args: object, **kwargs: object) -> object:
            if len(args) > len(names):
                raise TypeError(
                    f"{type(self).__name__}.{method.__name__} got {len(args)} positional arguments, and has names for "
                    f"only {len(names)}: {', '.join(names)}. Pass them by keyword."
                )
            if late := names[positional : len(args)]:
                warn(f"Pass `{', '.join(late)}` as keyword args.", FutureWarning)
            return method(self, **kwargs | dict(zip(names, args, strict=False)))

        return cast(Method, lenient)

    return decorate


def _safe(upstream_fit: Callable[..., Any]) -> Any:
    """Wrap a `fit`, keeping its signature: scikit-learn reads it to find `sample_weight` and to route metadata."""
    upstream_fit = original(upstream_fit)
    own, X, y, *options = inspect.signature(upstream_fit).parameters.values()
    added = [inspect.Parameter(name, y.KEYWORD_ONLY, default=None) for name in ("checkpoint", "checkpoint_every")]
    signature = inspect.Signature([own, X, y.replace(default=None), *options, *added])

    @functools.wraps(upstream_fit)
    def fit(
        self: "XGBRegressor",
        *,
        checkpoint: CheckpointPath = None,
        checkpoint_every: int | None = None,
        **arguments: Any,
    ) -> upstream.XGBModel:
        _drive(self, upstream_fit, arguments, checkpoint, checkpoint_every, self.memory_limit, self.to_cpu)
        return self

    fit.__signature__ = signature  # type: ignore[attr-defined]
    return unpinning(_positional_as_in(upstream_fit)(fit))


@unpinning
def fit_in_place(
    estimator: upstream.XGBModel,
    upstream_fit: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: upstream.Keywords,
    memory_limit: MemoryLimit,
) -> upstream.XGBModel:
    """Fit an estimator of XGBoost's own class inside a limit. Its booster stays on the device that it trained on.

    Args:
        upstream_fit: The `fit` that XGBoost defines for its class, which `args` and `kwargs` are for.
    """

    def fit(self: upstream.XGBModel, **arguments: Any) -> upstream.XGBModel:
        _drive(self, upstream_fit, arguments, None, None, memory_limit, False)
        return self

    return _positional_as_in(upstream_fit)(fit)(estimator, *args, **kwargs)


def _drive(
    estimator: upstream.XGBModel,
    upstream_fit: Callable[..., Any],
    arguments: upstream.Keywords,
    checkpoint: CheckpointPath,
    checkpoint_every: int | None,
    memory_limit: MemoryLimit,
    to_cpu: bool,
) -> None:
    signature = inspect.signature(upstream_fit)
    signature.bind(estimator, **{"y": None} | arguments)
    if isinstance(estimator.callbacks, Iterator):  # XGBoost reads them once, and safefit several times.
        estimator.callbacks = list(estimator.callbacks)
    arguments.setdefault("verbose", signature.parameters["verbose"].default)
    Driver(estimator, upstream_fit, arguments, checkpoint, checkpoint_every).fit(parse_limit(memory_limit), to_cpu)


def _in_chunks(upstream_method: Method) -> Method:
    """Wrap `predict`, `predict_proba` or `apply`."""

    @functools.wraps(upstream_method)
    def method(self: upstream.XGBModel, X: Frame, **options: Any) -> Any:
        return own_prediction(self, upstream_method, X, options)

    return cast(Method, _positional_as_in(upstream_method)(method))


class _Safe:
    """What the five share. It must not define `get_params`: XGBoost picks the base to read parameters from by that."""

    # For a subclass whose `__init__` goes straight to XGBoost's.
    memory_limit: MemoryLimit = None
    to_cpu: bool = True

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if cls.__module__ == __name__:
            cls.__module__ = "safefit"  # Pickles name only public names.
            cls.__doc__ = (cls.__doc__ or "") + _DIFFERENCES.format(
                name=cls.__name__, qid=", qid=qid" * issubclass(cls, upstream.XGBRanker)
            )
            for name in ("predict", "predict_proba", "apply"):
                if hasattr(cls, name) and _Safe in cls.__bases__:  # A forest inherits these.
                    setattr(cls, name, _in_chunks(getattr(cls, name)))

    def _get_doc_link(self) -> str:
        """Link scikit-learn's HTML view to the page of the XGBoost class that this one stands for."""
        kind = type(self)
        if kind.__module__ == "safefit":
            kind = getattr(upstream, kind.__name__)
        return str(upstream.XGBModel._get_doc_link(object.__new__(kind)))

    def get_xgb_params(self) -> dict[str, Any]:
        """Give the parameters for the native library, which knows nothing of safefit's."""
        parameters = super().get_xgb_params()  # type: ignore[misc]
        return {name: value for name, value in parameters.items() if name not in ("memory_limit", "to_cpu")}

    def set_params(self: Any, **params: Any) -> Any:
        """Set parameters. A fitted booster stays on the CPU unless `device` is among them."""
        super().set_params(**params)  # type: ignore[misc]
        # Upstream sends every parameter to the booster again, `device` included.
        if (
            self.__sklearn_is_fitted__()
            and self.to_cpu
            and "device" not in params
            and upstream.names_accelerator(self.device)
        ):
            self.get_booster().set_param({"device": "cpu"})
        return self


class XGBClassifier(_Safe, upstream.XGBClassifier):
    """Gradient-boosted classification that leaves nothing behind and predicts on any CPU."""

    @_positional_as_in(upstream.XGBClassifier.__init__)
    def __init__(
        self,
        *,
        objective: Objective = "binary:logistic",
        memory_limit: MemoryLimit = None,
        to_cpu: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(objective=objective, **kwargs)
        self.memory_limit, self.to_cpu = memory_limit, to_cpu

    fit = _safe(upstream.XGBClassifier.fit)


class XGBRegressor(_Safe, upstream.XGBRegressor):
    """Gradient-boosted regression that leaves nothing behind and predicts on any CPU."""

    @_positional_as_in(upstream.XGBRegressor.__init__)
    def __init__(
        self,
        *,
        objective: Objective = "reg:squarederror",
        memory_limit: MemoryLimit = None,
        to_cpu: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(objective=objective, **kwargs)
        self.memory_limit, self.to_cpu = memory_limit, to_cpu

    fit = _safe(upstream.XGBRegressor.fit)


class XGBRanker(_Safe, upstream.XGBRanker):
    """Gradient-boosted ranking that leaves nothing behind and predicts on any CPU."""

    @_positional_as_in(upstream.XGBRanker.__init__)
    def __init__(
        self,
        *,
        objective: str = "rank:ndcg",
        memory_limit: MemoryLimit = None,
        to_cpu: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(objective=objective, **kwargs)
        self.memory_limit, self.to_cpu = memory_limit, to_cpu

    fit = _safe(upstream.XGBRanker.fit)

    @functools.wraps(upstream.XGBRanker.score)
    def score(self, X: Frame, y: Frame) -> float:
        return super().score(for_prediction(self, beside_booster(X, self), in_place=False), beside_booster(y, self))


class XGBRFClassifier(XGBClassifier, upstream.XGBRFClassifier):
    """Random-forest classification that leaves nothing behind and predicts on any CPU."""

    @_positional_as_in(upstream.XGBRFClassifier.__init__)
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
        super().__init__(
            learning_rate=learning_rate,
            subsample=subsample,
            colsample_bynode=colsample_bynode,
            reg_lambda=reg_lambda,
            memory_limit=memory_limit,
            to_cpu=to_cpu,
            **kwargs,
        )


class XGBRFRegressor(XGBRegressor, upstream.XGBRFRegressor):
    """Random-forest regression that leaves nothing behind and predicts on any CPU."""

    @_positional_as_in(upstream.XGBRFRegressor.__init__)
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
        super().__init__(
            learning_rate=learning_rate,
            subsample=subsample,
            colsample_bynode=colsample_bynode,
            reg_lambda=reg_lambda,
            memory_limit=memory_limit,
            to_cpu=to_cpu,
            **kwargs,
        )
