"""Turning copies of safefit's estimators into XGBoost's own."""

from typing import Any

from xgboost import Booster

from safefit._boosting import upstream
from safefit._boosting.boosters import move_to_cpu
from safefit._boosting.data.encoding import without_record
from safefit._core.errors import warn
from safefit._core.graph import Rule

_PREDICTING = {"predict", "predict_proba", "apply"}


class Plain(Rule):
    """For a walk that copies. It leaves no word of safefit in an estimator, in its class or in a Booster."""

    def replaces(self, item: object) -> bool:
        return isinstance(item, Booster) or (isinstance(item, type) and _is_safefits(item))

    def replace(self, item: Any) -> object:
        if isinstance(item, type):
            return _upstream_class(item)
        booster = move_to_cpu(item.copy())
        booster.__dict__ = {name: value for name, value in vars(booster).items() if not name.startswith("_safefit_")}
        if levels := without_record(booster):
            names = [booster.feature_names[at] if booster.feature_names else at for at in levels]
            warn(
                f"This XGBoost cannot store the names of the categories of {names}, so the "
                "plain model reads their codes. Give it frames with all the categories of training, in the same order."
            )
        return booster

    def tidy(self, item: object) -> None:
        if _is_safefits(type(item)):
            item.__class__ = _upstream_class(type(item))
            for name in ("memory_limit", "to_cpu"):
                vars(item).pop(name, None)


def _is_safefits(kind: type) -> bool:
    return issubclass(kind, upstream.XGBModel) and any(base.__module__ == "safefit" for base in kind.__mro__)


def _upstream_class(kind: type) -> type:
    ours = next(base for base in kind.__mro__ if base.__module__ == "safefit")
    for base in kind.__mro__[: kind.__mro__.index(ours)]:
        if changed := sorted(_PREDICTING.intersection(vars(base))):
            raise TypeError(
                f"{base.__name__} has a `{changed[0]}` of its own, which XGBoost's class would lose. Derive it from "
                f"xgboost.{ours.__name__} and fit it under safefit.install(), or leave plain=True out."
            )
    return getattr(upstream, ours.__name__)
