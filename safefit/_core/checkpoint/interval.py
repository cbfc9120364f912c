"""When a checkpoint is due."""

import contextlib
import numbers
import time
from collections.abc import Iterator

_SHORTEST_SECONDS = 1.0
_WORK_PER_SAVE = 100


class SaveInterval:
    """Says when to save: every `every` steps, or else by time, so that saving takes about a hundredth of it."""

    def __init__(self, checkpoint: object, every: int | None) -> None:
        if every is not None and checkpoint is None:
            raise ValueError("checkpoint_every has no effect by itself. Pass checkpoint=path too.")
        if every is not None and (not isinstance(every, numbers.Integral) or isinstance(every, bool) or every < 1):
            raise ValueError(f"checkpoint_every={every!r} is not a number of steps. Pass 1 or more, or None.")
        self._every = every
        self.start(0)

    def start(self, steps: int) -> None:
        self._steps, self._next = steps, time.monotonic() + _SHORTEST_SECONDS

    def is_due(self, steps: int) -> bool:
        if self._every is None:
            return time.monotonic() >= self._next
        return steps // self._every > self._steps // self._every

    @contextlib.contextmanager
    def saving(self, steps: int) -> Iterator[None]:
        started = time.monotonic()
        yield
        ended = time.monotonic()
        self._steps, self._next = steps, ended + max(_SHORTEST_SECONDS, _WORK_PER_SAVE * (ended - started))
