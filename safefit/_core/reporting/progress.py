"""The progress bar of a long fit."""

import sys
import time
from collections.abc import Callable
from typing import Any

from safefit._core.memory.sizes import format_bytes

_QUIET_SECONDS = 2.0
_REFRESH_SECONDS = 0.2


class Progress:
    """Shows steps, loss and memory. With "auto" it appears only to a person, and only once the fit is long."""

    watched_elsewhere = False  # By whoever reads the parent process that relays this one's output.

    def __init__(self, mode: bool | str) -> None:
        if mode not in (True, False, "auto"):
            raise ValueError(f"progress={mode!r} is not understood. Use True, False or 'auto'.")
        self._enabled = somebody_is_watching() if mode == "auto" else bool(mode)
        self._next_refresh = time.monotonic() + (_QUIET_SECONDS if mode == "auto" else 0.0)
        self._bar: Any = None
        self.rows: int | None = None

    def show(self, steps: int, loss: float | None, held: Callable[[], int]) -> None:
        if not self._enabled:
            return
        if self._bar is not None:
            self._bar.n = steps
        if time.monotonic() < self._next_refresh:
            return
        self._next_refresh = time.monotonic() + _REFRESH_SECONDS
        if self._bar is None:
            self._bar = _new_bar(steps, self.rows)
        shown_loss = "" if loss is None else f"loss={loss:.4g}, "
        self._bar.set_postfix_str(f"{shown_loss}memory={format_bytes(max(0, held()))}")

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


def somebody_is_watching() -> bool:
    return Progress.watched_elsewhere or "ipykernel" in sys.modules or bool(getattr(sys.stderr, "isatty", bool)())


def _new_bar(steps: int, rows: int | None) -> Any:
    from tqdm.auto import tqdm

    class Bar(tqdm):
        monitor_interval = 0  # tqdm's monitor thread would outlive the fit.

    return Bar(desc="safefit", unit=" steps" if rows is None else " rows", total=rows, initial=steps)
