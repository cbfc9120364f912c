"""The callbacks of a fit: the user's, and those that XGBoost's parameters imply."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

from xgboost import Booster
from xgboost.callback import EarlyStopping, EvaluationMonitor, TrainingCallback, TrainingCheckPoint

from safefit._boosting.upstream import XGBModel

# For each evaluation set and each metric, the score of every round.
EvalsLog: TypeAlias = dict[str, dict[str, Any]]


class InOrder(TrainingCallback):
    """Runs callbacks in their order, until one ends the fit. XGBoost 2 keeps them in a set."""

    def __init__(self, callbacks: Iterable[TrainingCallback]) -> None:
        self._callbacks = list(dict.fromkeys(callbacks))
        if not all(isinstance(callback, TrainingCallback) for callback in self._callbacks):
            raise TypeError("callback must be an instance of `TrainingCallback`.")

    def before_training(self, model: Booster) -> Booster:
        for callback in self._callbacks:
            if (model := callback.before_training(model)) is None:
                break  # XGBoost says that it should have returned the model.
        return model

    def before_iteration(self, model: Booster, epoch: int, evals_log: EvalsLog) -> bool:
        return any(callback.before_iteration(model, epoch, evals_log) for callback in self._callbacks)

    def after_iteration(self, model: Booster, epoch: int, evals_log: EvalsLog) -> bool:
        return any(callback.after_iteration(model, epoch, evals_log) for callback in self._callbacks)

    def after_training(self, model: Booster) -> Booster:
        for callback in self._callbacks:
            if (model := callback.after_training(model)) is None:
                break
        return model


def callbacks_of(estimator: XGBModel, verbose: int | None) -> list[TrainingCallback]:
    """List the estimator's callbacks, then those that XGBoost would add by itself, out of a checkpoint's reach."""
    monitors = [EvaluationMonitor(period=int(verbose))] if verbose else []
    patience = estimator.early_stopping_rounds
    stoppers = [EarlyStopping(rounds=patience, maximize=vars(estimator).get("maximize"))] if patience else []
    return [*(estimator.callbacks or ()), *monitors, *stoppers]


@contextlib.contextmanager
def fresh_callbacks(callbacks: Iterable[TrainingCallback] | None) -> Iterator[None]:
    """Reset XGBoost's own callbacks, which remember their last fit: a reused EarlyStopping ends the next at once.

    They are reset in place, so that their history can be read after the fit, as upstream.
    """
    undecided = [each for each in callbacks or () if isinstance(each, EarlyStopping) and each.maximize is None]
    for callback in callbacks or ():
        if isinstance(callback, EarlyStopping):
            callback.stopping_history, callback.best_scores, callback.current_rounds = {}, {}, 0
        elif isinstance(callback, TrainingCheckPoint):
            callback._epoch = 0
    try:
        yield
    finally:
        # The direction was inferred from this fit's metric, and the next fit may use another.
        for stopper in undecided:
            stopper.maximize = None


def snapshot(callbacks: Iterable[TrainingCallback] | None) -> Callable[[], None]:
    """Make a function that puts the callbacks' attributes back as they are now, with the containers in them."""
    contents: dict[int, tuple[Any, Any]] = {}
    pending: list[object] = [vars(callback) for callback in callbacks or ()]
    while pending:
        item = pending.pop()
        if isinstance(item, list | dict | set) and id(item) not in contents:
            contents[id(item)] = item, item.copy()
            pending += item.values() if isinstance(item, dict) else item

    def restore() -> None:
        for container, saved in contents.values():
            container.clear()
            container.extend(saved) if isinstance(container, list) else container.update(saved)

    return restore
