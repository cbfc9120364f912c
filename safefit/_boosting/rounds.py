"""The callback that safefit adds to a fit."""

from typing import Any

from xgboost import Booster
from xgboost.callback import TrainingCallback

from safefit._boosting.footprint import NODE_BYTES
from safefit._core.memory.sizes import format_bytes
from safefit._core.run import Run

_SAVED_NODE_BYTES = 34


class Rounds(TrainingCallback):
    """Counts the rounds, and ends the fit before its trees outgrow `tree_room` bytes."""

    def __init__(self, run: Run, rounds: int, tree_room: int | None) -> None:
        super().__init__()
        self._run, self._rounds, self._room = run, rounds, tree_room
        self._taken = 0
        self.outgrown = False

    def count_saved(self, size: int) -> None:
        """Count trees that take `size` bytes in a file."""
        self._taken += size * NODE_BYTES // _SAVED_NODE_BYTES

    def after_iteration(self, model: Booster, epoch: int, evals_log: Any) -> bool:
        self._run.advance(last_score(evals_log))
        if self._room is None or epoch + 1 == self._rounds:
            return False
        size = len(model[model.num_boosted_rounds() - 1].save_raw()) * NODE_BYTES // _SAVED_NODE_BYTES
        self._taken += size
        # The room comes from an estimate that errs high, so measured memory has to agree.
        self.outgrown = self._taken + size > self._room and not self._run.has_room_for(self._taken + size)
        if self.outgrown:
            self._run.fall_back(
                f"Training stopped after {epoch + 1:,} of {self._rounds:,} rounds: more trees would outgrow the "
                f"{format_bytes(self._room)} that the budget leaves them. Lower max_depth, or raise memory_limit."
            )
        return self.outgrown


def last_score(evals_log: Any) -> float | None:
    """Of the last metric on the last evaluation set, which is the one that early stopping follows."""
    return float(list(list(evals_log.values())[-1].values())[-1][-1]) if evals_log else None


def stop_reason(booster: Booster, rounds: int, planned: int) -> str:
    if rounds >= planned:
        return "all rounds were trained"
    best = booster.attr("best_iteration")
    return "a callback stopped it" if best is None else f"early stopping, with the best score at round {best}"
