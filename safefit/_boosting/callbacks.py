"""The callbacks of a fit: the user's, those that XGBoost's parameters imply, and the one that counts trees."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

from xgboost import Booster
from xgboost.callback import EarlyStopping, EvaluationMonitor, TrainingCallback, TrainingCheckPoint

from safefit._boosting.planning.footprint import NODE_BYTES
from safefit._boosting.upstream import XGBModel
from safefit._core.memory.sizes import format_bytes
from safefit._core.run import Run

# For each evaluation set and each metric, the score of every round.
EvalsLog: TypeAlias = dict[str, dict[str, Any]]

_SAVED_NODE_BYTES = 34


class TreeBudget(TrainingCallback):
    """Counts the rounds in `run`, and ends the fit before its trees outgrow `room` bytes.

    Args:
        saved_bytes: The size in its checkpoint of the booster that the fit resumes.
    """

    def __init__(self, run: Run, rounds: int, room: int | None, saved_bytes: int) -> None:
        self._run, self._rounds, self._room = run, rounds, room
        self._taken = saved_bytes * NODE_BYTES // _SAVED_NODE_BYTES

    def after_iteration(self, model: Booster, epoch: int, evals_log: EvalsLog) -> bool:
        # The loss is the last metric on the last evaluation set, which is the one that early stopping follows.
        self._run.advance(float(list(list(evals_log.values())[-1].values())[-1][-1]) if evals_log else None)
        if self._room is None or epoch + 1 == self._rounds:
            return False
        size = len(model[model.num_boosted_rounds() - 1].save_raw()) * NODE_BYTES // _SAVED_NODE_BYTES
        self._taken += size
        # The room comes from an estimate that errs high, so measured memory has to agree.
        if self._taken + size <= self._room or self._run.has_room_for(self._taken + size):
            return False
        self._run.end("stopped", "more trees would outgrow the budget")
        self._run.fall_back(
            f"Training stopped after {epoch + 1:,} of {self._rounds:,} rounds: more trees would outgrow the "
            f"{format_bytes(self._room)} that the budget leaves them. Lower max_depth, or raise memory_limit."
        )
        return True


def callbacks_of(estimator: XGBModel, verbose: int | None) -> list[TrainingCallback]:
    """List the estimator's callbacks, then those that XGBoost would add by itself, out of a checkpoint's reach."""
    monitors = [EvaluationMonitor(period=int(verbose))] if verbose else []
    stoppers = [EarlyStopping(rounds=estimator.early_stopping_rounds)] if estimator.early_stopping_rounds else []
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
