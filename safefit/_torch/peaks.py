"""The most tensor memory that a piece of work holds at once, backward pass included, on any device."""

import math
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils.weak import WeakIdKeyDictionary

from safefit._core.memory.host import POOLED_BELOW
from safefit._torch.dispatch import Interceptor
from safefit._torch.forecast import bytes_of, forecast_of


class CeilingReached(BaseException):
    """Stops tracked work. It is no Exception, so that the work's own handlers let it through.

    Attributes:
        reached: What would have been held after the operation that was stopped.
        pending: The part of that which the operation itself would have taken.
    """

    def __init__(self, reached: int, pending: int) -> None:
        super().__init__(reached, pending)
        self.reached, self.pending = reached, pending


def peak_of(work: Callable[[], object]) -> int:
    """Run `work`, and return the most bytes of tensors that it held at once."""
    with Tracker() as tracker:
        work()
    return tracker.peak


class _Ledger:
    live = 0


class _Entry:
    """Counts in a ledger for as long as it lives."""

    __slots__ = ("_ledger", "_size")

    def __init__(self, ledger: _Ledger, size: int) -> None:
        self._ledger, self._size = ledger, size
        ledger.live += size

    def __del__(self) -> None:
        self._ledger.live -= self._size


class Tracker(Interceptor):
    """Counts the tensors that are made while it is on, until they are freed. It may be entered again and again.

    It keeps one small entry for each live tensor, and nothing for each operation.

    Args:
        slack: What a byte counts for in an array that the host's allocator pools. Larger ones leave no holes.

    Attributes:
        peak: The most bytes that were live at once.
        total: The bytes of all the tensors, freed or not.
        ceiling: An operation that would take the live bytes past this raises CeilingReached.
    """

    def __init__(self, ceiling: float = math.inf, slack: float = 1.0) -> None:
        super().__init__()
        self.peak, self.total, self.ceiling = 0, 0, ceiling
        self._ledger, self._slack = _Ledger(), slack
        self._entries: weakref.WeakKeyDictionary[Any, _Entry] = weakref.WeakKeyDictionary()
        self._sparse_entries = WeakIdKeyDictionary()  # They have no storage.

    @property
    def live(self) -> int:
        return self._ledger.live

    def intercept(self, func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
        if not isinstance(func, OpOverload):  # An operator that takes functions has no schema.
            return func(*args, **kwargs)
        forecast = forecast_of(func)
        output, scratch = map(self._charge, forecast.bytes(args, kwargs))
        self._require_room(output + scratch, output + scratch)
        result, before = func(*args, **kwargs), self.live
        returns = result if isinstance(result, tuple) else (result,)
        for made, is_alias in zip(returns, forecast.aliases, strict=False):
            if isinstance(made, Tensor):
                self._note_view(made, args[0]) if is_alias else self._note_new(made)
        self.peak = max(self.peak, self.live + scratch)
        self._require_room(0, self.live - before)  # Not every operation has a forecast.
        return result

    def _charge(self, size: int) -> int:
        return int(self._slack * size) if size < POOLED_BELOW else size

    def _require_room(self, more: int, pending: int) -> None:
        if pending > 0 and self.live + more > self.ceiling:
            raise CeilingReached(self.live + more, pending)

    def _note_new(self, made: Tensor) -> None:
        self.total += (size := self._charge(bytes_of(made)))
        if made.layout == torch.strided:
            self._entries[made.untyped_storage()] = _Entry(self._ledger, size)
        elif made.layout == torch.sparse_coo:
            self._sparse_entries[made] = _Entry(self._ledger, size)

    def _note_view(self, made: Tensor, viewed: object) -> None:
        """A view of a subclass may have a storage of its own, so storages share an entry."""
        is_subclass = type(made) is not Tensor and isinstance(viewed, Tensor)
        if is_subclass and made.layout == viewed.layout == torch.strided:  # type: ignore[attr-defined]
            entry = self._entries.get(viewed.untyped_storage())  # type: ignore[attr-defined]
            if entry is not None:
                self._entries.setdefault(made.untyped_storage(), entry)
