"""Deciding which of a checkpoint's rounds answer the call at hand."""

import contextlib
from typing import Self

from xgboost import Booster
from xgboost.callback import EarlyStopping

from safefit._boosting import resuming, upstream
from safefit._boosting.callbacks import rewinder
from safefit._boosting.identity import signatures_of
from safefit._boosting.parameters import given_parameters
from safefit._core.checkpoint.file import Checkpoint, Saved
from safefit._core.errors import warn


class SavedRounds:
    """A checkpoint that also records the callbacks and functions that grew its trees. Create it before training.

    Trees cannot be grown again, so a finished fit is refused if those have changed, and an unfinished one goes on.
    A callback may change itself as it runs. Leaving the `with` block records that state too, so that the file knows
    both a new callback like it and the very same object.
    """

    def __init__(self, checkpoint: Checkpoint, estimator: upstream.XGBModel) -> None:
        self._checkpoint, self._estimator = checkpoint, estimator
        self._at_first = self._at_start = signatures_of(estimator)
        self._is_ours = False
        callbacks = [*(estimator.callbacks or ()), *resuming.implied_callbacks(estimator, verbose=False)]
        self._stoppers = [callback for callback in callbacks if isinstance(callback, EarlyStopping)]

    def load(self) -> Saved | None:
        """The rounds to go on from, if any. Raises ValueError if the file cannot answer this call."""
        if (saved := self._checkpoint.load()) is None:
            return None
        steps, planned = saved.progress["steps"], self._estimator.get_num_boosting_rounds()
        if steps > planned:
            raise self._checkpoint.refusal(f"it has {steps:,} rounds, which is more than n_estimators={planned}")
        booster = resuming.booster_in(saved)
        end = self._early_end(booster, saved)
        self._check_changes(saved, is_finished=end is not None or steps == planned)
        if end is not None and end < steps:
            return resuming.saved_form(self._without_last(booster, steps - end), end, saved.progress["scores"])
        if saved.progress.get("stops_early") and not self._stoppers:  # Predictions would end at its best round.
            booster.set_attr(best_iteration=None, best_score=None)
            return resuming.saved_form(booster, steps, saved.progress["scores"])
        return saved

    def store(self, saved: Saved) -> None:
        self._is_ours = True
        self._write(saved, {"stops_early": bool(self._stoppers), "signatures": [self._at_first, self._at_start]})

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._is_ours and (now := signatures_of(self._estimator)) != self._at_start:
            with contextlib.suppress(ValueError, OSError):  # Something else has taken or removed the file.
                if (saved := self._checkpoint.load()) and self._at_first in saved.progress.get("signatures", ()):
                    self._write(saved, {"signatures": [self._at_first, self._at_start, now]})

    def _write(self, saved: Saved, additions: dict[str, object]) -> None:
        self._checkpoint.save(saved.progress | additions, lambda file: file.write(saved.payload))

    def _early_end(self, booster: Booster, saved: Saved) -> int | None:
        """After how many of the saved rounds this call's early stopping ends the fit, if it does."""
        rewind = rewinder(self._stoppers)
        try:
            return resuming.replay(self._stoppers, booster, saved.progress, {})
        finally:
            rewind()

    def _check_changes(self, saved: Saved, is_finished: bool) -> None:
        recorded = saved.progress.get("signatures", [self._at_start])  # What a file did not record is unchanged.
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

    def _without_last(self, booster: Booster, rounds: int) -> Booster:
        if (kind := given_parameters(self._estimator).get("booster")) in ("dart", "gblinear"):
            raise self._checkpoint.refusal(
                f"this early stopping would have ended it {rounds:,} rounds sooner, and {kind} cannot take rounds back"
            )
        return booster[: booster.num_boosted_rounds() - rounds]
