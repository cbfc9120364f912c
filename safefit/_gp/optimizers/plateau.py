"""When to stop a fit whose loss is noisy."""

import math
import statistics
from collections.abc import Callable
from typing import Any

from torch import Tensor

from safefit._gp.loaders.batches import Batches

_SHORTEST_WINDOW = 30
# A window that is not whole epochs needs this many rows, or else the most steps, for its noise to average out.
_WINDOW_ROWS, _LONGEST_WINDOW = 100_000, 300
_MAX_STEPS = 20_000
# The fall in the loss, in nats a row, that is worth a hundred more steps. Past some rows, ever more is asked.
_WORTHWHILE, _UNHURRIED_ROWS = 2e-3, 200_000
_SLOWDOWNS = 2
_PATIENCE = 3
# The keys that checkpoints store, and the attribute that each stands for.
_STORED = {
    "steps": "_steps",
    "plateaus": "_plateaus",
    "epochs": "_epochs",
    "window": "_window",
    "previous": "_previous",
    "rows_before_window": "_rows_before_window",
}


class Plateau:
    """A stopping rule that compares the mean loss of one window of steps with that of the window before.

    A window is a whole number of epochs, so that two windows cover the same rows and the choice of batches cancels.
    Where an epoch is too long for that, a window is long enough for it to average out.

    Args:
        batches: The source of the data, or None if each step sees all of it.
        slow_down: Lowers the step size. It is tried on a plateau before the fit is stopped.
        may_stop: If False, it only ever lowers the step size.
    """

    def __init__(self, batches: Batches | None, slow_down: Callable[[], None] | None, may_stop: bool = True) -> None:
        self._may_stop = may_stop
        self._rows_before_window = 0
        self.verdict = ""
        self._batches = batches
        self._slow_down = slow_down
        self._steps = self._plateaus = 0
        self._epochs = 0 if batches is None else batches.epochs
        self._window: list[float] = []
        self._previous = math.inf

    def __call__(self, loss: Tensor) -> bool:
        """Record a step's loss, and tell whether to stop."""
        self._steps += 1
        epochs = self._steps if self._batches is None else self._batches.epochs
        epoch_ended, self._epochs = epochs != self._epochs, epochs
        rows = 0 if self._batches is None else self._batches.rows_read
        long_enough = epoch_ended or rows - self._rows_before_window >= _WINDOW_ROWS
        if len(self._window) >= (_SHORTEST_WINDOW if long_enough else _LONGEST_WINDOW):
            self._rows_before_window = rows
            self._judge_window(hurry=max(1.0, min(rows / _UNHURRIED_ROWS, self._steps / 200)) ** 2)
        self._window.append(loss.item())
        if self._may_stop and self._steps >= _MAX_STEPS:
            self.verdict = self.verdict or f"the default limit of {_MAX_STEPS:,} steps was reached"
        return bool(self.verdict)

    def state_dict(self) -> dict[str, Any]:
        return {key: getattr(self, attribute) for key, attribute in _STORED.items()}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        vars(self).update({attribute: saved[key] for key, attribute in _STORED.items()})

    def _judge_window(self, hurry: float) -> None:
        mean = statistics.fmean(self._window)
        fall = (self._previous - mean) * 100 / len(self._window)
        self._previous, self._window = mean, []
        if self._slow_down is None:
            # The step size is the user's and may be small, so slow progress is still progress.
            self._plateaus = self._plateaus + 1 if fall < _WORTHWHILE / 10 else 0
            done = self._plateaus >= _PATIENCE
        elif done := fall < _WORTHWHILE * hurry:
            self._plateaus += 1
            if not (done := self._plateaus > _SLOWDOWNS):
                self._slow_down()
        if done and self._may_stop:
            self.verdict = "the loss stopped falling"
