"""Deciding which of a checkpoint's rounds answer the call at hand."""

import contextlib

from xgboost.callback import EarlyStopping

from safefit._boosting.callbacks import callbacks_of, snapshot
from safefit._boosting.checkpoint.callback import SCORES, SIGNATURES, STEPS, STOPS_EARLY, booster_in, replay, saved_form
from safefit._boosting.checkpoint.identity import model_identity, signatures_of
from safefit._boosting.upstream import BaseModel, Keywords, XGBModel
from safefit._core.checkpoint.file import Checkpoint, CheckpointPath, Saved
from safefit._core.errors import warn


class BoosterCheckpoint(contextlib.AbstractContextManager):
    """A checkpoint that also records the callbacks and functions that grew its trees. Create it before training.

    Trees cannot be grown again, so a finished fit is refused if those have changed, and an unfinished one goes on.
    A callback may change itself as it runs. Leaving the `with` block records that state too, so that the file knows
    both a new callback like it and the very same object.
    """

    def __init__(self, path: CheckpointPath, kind: str, estimator: XGBModel, base: BaseModel, data: Keywords) -> None:
        self._checkpoint = Checkpoint(path, kind, {"model": model_identity(estimator, base), "data": data})
        self._estimator, self._is_ours = estimator, False
        self._at_first = self._at_start = signatures_of(estimator)
        self._stoppers = [each for each in callbacks_of(estimator, verbose=False) if isinstance(each, EarlyStopping)]

    def load(self) -> Saved | None:
        """Read the rounds to go on from, if any. Raises ValueError if the file cannot answer this call."""
        if (saved := self._checkpoint.load()) is None:
            return None
        steps, planned = saved.progress[STEPS], self._estimator.get_num_boosting_rounds()
        if steps > planned:
            raise self._checkpoint.refusal(f"it has {steps:,} rounds, which is more than n_estimators={planned}")
        booster, restore = booster_in(saved), snapshot(self._stoppers)
        end = replay(self._stoppers, booster, saved.progress, {})  # Where this call's early stopping would end it.
        restore()
        self._check_changes(saved, is_finished=end is not None or steps == planned)
        if end is not None and end < steps:
            if (kind := self._estimator.booster) in ("dart", "gblinear"):
                raise self._checkpoint.refusal(
                    f"this early stopping would have ended it {steps - end:,} rounds sooner, and {kind} cannot take "
                    "rounds back"
                )
            return saved_form(booster[: booster.num_boosted_rounds() - (steps - end)], end, saved.progress[SCORES])
        if saved.progress.get(STOPS_EARLY) and not self._stoppers:  # Predictions would end at its best round.
            booster.set_attr(best_iteration=None, best_score=None)
            return saved_form(booster, steps, saved.progress[SCORES])
        return saved

    def store(self, saved: Saved) -> None:
        self._is_ours = True
        self._write(saved, {STOPS_EARLY: bool(self._stoppers), SIGNATURES: [self._at_first, self._at_start]})

    def __exit__(self, *_: object) -> None:
        if self._is_ours and (now := signatures_of(self._estimator)) != self._at_start:
            with contextlib.suppress(ValueError, OSError):  # Something else has taken or removed the file.
                if (saved := self._checkpoint.load()) and self._at_first in saved.progress.get(SIGNATURES, ()):
                    self._write(saved, {SIGNATURES: [self._at_first, self._at_start, now]})

    def _write(self, saved: Saved, additions: dict[str, object]) -> None:
        self._checkpoint.save(saved.progress | additions, lambda file: file.write(saved.payload))

    def _check_changes(self, saved: Saved, is_finished: bool) -> None:
        recorded = saved.progress.get(SIGNATURES, [self._at_start])  # What a file did not record is unchanged.
        changed = [
            name
            for name in sorted({*self._at_start, *recorded[0]})
            if all(each.get(name) != self._at_start.get(name) for each in recorded)
        ]
        if not changed:
            self._at_first, self._is_ours = recorded[0], True
            return
        change = f"{' and '.join(changed)} had other code or values"
        if is_finished:
            raise self._checkpoint.refusal(f"its trees are finished, and were grown when {change}")
        if "eval_metric" in changed and self._stoppers:
            raise self._checkpoint.refusal(f"early stopping cannot use its scores, which are from when {change}")
        if changed != ["callbacks"]:
            warn(
                f"The fit goes on from the {saved.progress['steps']:,} rounds in {self._checkpoint.path}, which were "
                f"trained when {change}. To start afresh, pass another path or delete it."
            )
