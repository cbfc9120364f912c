"""Saving a boosting fit between rounds, and going on from there as if it had never stopped."""

from collections.abc import Callable, Sequence
from typing import Any

from xgboost import Booster
from xgboost.callback import EarlyStopping, EvaluationMonitor, LearningRateScheduler, TrainingCallback

from safefit._core.checkpoint.file import Saved
from safefit._core.checkpoint.interval import SaveInterval

_FRESH: dict[str, Any] = {"steps": 0, "scores": {}}


def saved_form(booster: Booster, steps: int, scores: dict[str, Any]) -> Saved:
    copied = {
        data: {metric: list(map(float, log[:steps])) for metric, log in logs.items()} for data, logs in scores.items()
    }
    return Saved({"steps": steps, "scores": copied}, booster.save_raw("ubj"))  # type: ignore[arg-type]


def booster_in(saved: Saved) -> Booster:
    return Booster(model_file=bytearray(saved.payload))


def implied_callbacks(estimator: Any, verbose: int | None) -> list[TrainingCallback]:
    """Those that XGBoost would add by itself, where `Resuming` could not reach them."""
    monitors: list[TrainingCallback] = [EvaluationMonitor(period=int(verbose))] if verbose else []
    rounds = estimator.early_stopping_rounds
    return monitors + ([EarlyStopping(rounds=rounds)] if rounds else [])


class Resuming(TrainingCallback):
    """Runs all of a fit's callbacks. They see the round numbers and the scores of an unbroken fit.

    Args:
        progress: From the checkpoint, whose booster must be the fit's `xgb_model`.
        keep: Takes each save.
    """

    def __init__(
        self,
        callbacks: list[TrainingCallback],
        rounds: int,
        progress: dict[str, Any] | None,
        pace: SaveInterval,
        keep: Callable[[Saved], None],
    ) -> None:
        super().__init__()
        self._callbacks, self._rounds, self._pace, self._keep = callbacks, rounds, pace, keep
        self._before: dict[str, Any] = progress or _FRESH
        self._steps = self._saved_steps = self._before["steps"]
        self._scores: dict[str, Any] = {}
        self._booster: Booster | None = None

    def before_training(self, model: Any) -> Any:
        for callback in self._callbacks:
            model = callback.before_training(model)
            if isinstance(callback, EarlyStopping):
                callback.starting_round -= self._steps
        self._booster, self._first_round = model, model.num_boosted_rounds() - self._steps
        self._pace.start(self._steps)
        return model

    def before_iteration(self, model: Any, epoch: int, evals_log: Any) -> bool:
        self._scores = evals_log
        if (epoch == 0 and self._replay(model, evals_log)) or self._steps >= self._rounds:
            return True
        return any(callback.before_iteration(model, self._steps, evals_log) for callback in self._callbacks)

    def after_iteration(self, model: Any, epoch: int, evals_log: Any) -> bool:
        stops = any(callback.after_iteration(model, self._steps, evals_log) for callback in self._callbacks)
        self._steps += 1
        model.num_boosted_rounds()  # On a cluster this may be a collective call, so every worker has to make it.
        if self._pace.is_due(self._steps):
            self.save()
        return stops

    def after_training(self, model: Any) -> Any:
        self.save()
        self._booster = None
        for callback in self._callbacks:
            model = callback.after_training(model)
        return model

    def save(self) -> None:
        """Also called after Ctrl-C, when the booster may be a round ahead of the callbacks."""
        if (booster := self._booster) is None or self._steps == self._saved_steps:
            return
        with self._pace.saving(self._steps):
            if booster.num_boosted_rounds() > (end := self._first_round + self._steps):
                try:
                    booster = booster[:end]
                except ValueError:  # A linear booster has no rounds to cut off.
                    return
            self._keep(saved_form(booster, self._steps, self._scores))
        self._saved_steps = self._steps

    def _replay(self, model: Booster, evals_log: Any) -> bool:
        """The state of these two follows from the scores. Returns whether early stopping has ended the fit."""
        replayed = [each for each in self._callbacks if isinstance(each, EarlyStopping | LearningRateScheduler)]
        return replay(replayed, model, self._before, evals_log) is not None


def replay(callbacks: Sequence[TrainingCallback], model: Booster, progress: dict[str, Any], log: Any) -> int | None:
    """Show the callbacks the saved scores, round by round in `log`. Returns after how many rounds one stops the fit."""
    scores = progress["scores"]
    log.update({data: {metric: [] for metric in logs} for data, logs in scores.items()})
    for epoch in range(progress["steps"]):
        for data, logs in scores.items():
            for metric, values in logs.items():
                log[data][metric].append(values[epoch])
        if any(callback.after_iteration(model, epoch, log) for callback in callbacks):
            return epoch + 1
    return None
