"""Saving a boosting fit between rounds, and going on from there as if it had never stopped."""

from collections.abc import Callable, Sequence

from xgboost import Booster
from xgboost.callback import EarlyStopping, LearningRateScheduler, TrainingCallback

from safefit._boosting.callbacks import EvalsLog, InOrder
from safefit._boosting.upstream import Keywords
from safefit._core.checkpoint.file import Saved
from safefit._core.checkpoint.interval import SaveInterval

# The keys of a file's progress. They are part of its format.
STEPS, SCORES, STOPS_EARLY, SIGNATURES = "steps", "scores", "stops_early", "signatures"


def saved_form(booster: Booster, steps: int, scores: EvalsLog) -> Saved:
    copied = {
        data: {metric: list(map(float, log[:steps])) for metric, log in logs.items()} for data, logs in scores.items()
    }
    return Saved({STEPS: steps, SCORES: copied}, booster.save_raw("ubj"))  # type: ignore[arg-type]


def booster_in(saved: Saved) -> Booster:
    return Booster(model_file=bytearray(saved.payload))


class Checkpointer(InOrder):
    """Saves rounds, and runs all of a fit's callbacks, which see the round numbers and scores of an unbroken fit.

    Args:
        progress: From the checkpoint, whose booster must be the fit's `xgb_model`.
        store: Takes each save.
    """

    def __init__(
        self,
        callbacks: list[TrainingCallback],
        rounds: int,
        progress: Keywords | None,
        interval: SaveInterval,
        store: Callable[[Saved], None],
    ) -> None:
        super().__init__(callbacks)
        self._rounds, self._interval, self._store = rounds, interval, store
        self._before: Keywords = progress or {STEPS: 0, SCORES: {}}
        self._steps = self._saved_steps = self._before[STEPS]
        self._scores: EvalsLog = {}
        self._booster: Booster | None = None

    def before_training(self, model: Booster) -> Booster:
        model = super().before_training(model)
        for callback in self._callbacks:
            if isinstance(callback, EarlyStopping):
                callback.starting_round -= self._steps
        self._booster, self._first_round = model, model.num_boosted_rounds() - self._steps
        self._interval.start(self._steps)
        return model

    def before_iteration(self, model: Booster, epoch: int, evals_log: EvalsLog) -> bool:
        self._scores = evals_log
        # The state of these two follows from the scores.
        replayed = [each for each in self._callbacks if isinstance(each, EarlyStopping | LearningRateScheduler)]
        if (epoch == 0 and replay(replayed, model, self._before, evals_log)) or self._steps >= self._rounds:
            return True
        return super().before_iteration(model, self._steps, evals_log)

    def after_iteration(self, model: Booster, epoch: int, evals_log: EvalsLog) -> bool:
        stops = super().after_iteration(model, self._steps, evals_log)
        self._steps += 1
        model.num_boosted_rounds()  # On a cluster this may be a collective call, so every worker has to make it.
        if self._interval.is_due(self._steps):
            self.save()
        return stops

    def after_training(self, model: Booster) -> Booster:
        self.save()
        self._booster = None
        return super().after_training(model)

    def save(self) -> None:
        """Store the rounds that the callbacks have seen. After Ctrl-C, the booster may be a round ahead of them."""
        if (booster := self._booster) is None or self._steps == self._saved_steps:
            return
        with self._interval.saving(self._steps):
            if booster.num_boosted_rounds() > (end := self._first_round + self._steps):
                try:
                    booster = booster[:end]
                except ValueError:  # A linear booster has no rounds to cut off.
                    return
            self._store(saved_form(booster, self._steps, self._scores))
        self._saved_steps = self._steps


def replay(callbacks: Sequence[TrainingCallback], model: Booster, progress: Keywords, log: EvalsLog) -> int | None:
    """Show the callbacks the saved scores, round by round in `log`. Returns after how many rounds one stops the fit."""
    scores = progress[SCORES]
    log.update({data: {metric: [] for metric in logs} for data, logs in scores.items()})
    for epoch in range(progress[STEPS]):
        for data, logs in scores.items():
            for metric, values in logs.items():
                log[data][metric].append(values[epoch])
        if any(callback.after_iteration(model, epoch, log) for callback in callbacks):
            return epoch + 1
    return None
