"""How many t-batches of an acquisition function fit at once, found by trying a copy of it."""

import contextlib
import functools
import math
import warnings
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from botorch.acquisition import OneShotAcquisitionFunction
from torch import Tensor

from safefit._core.backoff import is_out_of_memory
from safefit._core.errors import MemoryBudgetError
from safefit._core.memory.sizes import MIB
from safefit._gp.acquisition.estimate import Estimate
from safefit._gp.acquisition.garbage import GARBAGE_SHARE, FantasyCollector
from safefit._gp.acquisition.room import Room
from safefit._gp.acquisition.search import Search
from safefit._gp.upstream.acquisition import (
    appended_pending,
    enumerates_subsets,
    extent_of,
    forget_pending,
    parts_of,
    twin_of,
)
from safefit._torch.accelerator import preserved_random_state
from safefit._torch.peaks import CeilingReached
from safefit._torch.probing import Probe
from safefit._torch.solves import chunked_solves

# On the host, larger chunks fall out of the processor's caches and are slower, unless they are of very few points.
_AMPLE_ON_HOST, _AMPLE_WITH_GRADIENT, _FEWEST_EFFICIENT = 16 * MIB, 128 * MIB, 16
_STEP, _LARGEST_TRIAL = 8, 64
# A backward pass holds no more than this many times all the tensors of the forward pass, with much to spare.
_BACKWARD_BOUND = 8
_FEW_SUBSETS = 8  # Up to this many points, listing all their subsets takes no memory to speak of.
_LEAST_GROWTH, _MOST_GROWTH = 1.8, 2.7  # Of q 2^q and its like, from one q to the next.
_REMEDY = "Raise memory_limit, or lower q or the number of samples."
_SUBSETS_REMEDY = (
    "Its memory doubles with each point that is evaluated jointly. Raise memory_limit, lower q or the number of "
    "samples, or use a noisy hypervolume improvement with sequential=True."
)


class Sizer:
    """Sizes the chunks of one function, for each kind of evaluation when it first comes.

    The trials are at the search's own points, so they meet its constraints and have its q. They run on a copy, so
    that the function's samples and the random generator stay as upstream would leave them.

    Attributes:
        obstacle: Why there are no sizes, if so.
    """

    def __init__(
        self, function: Any, search: Search, room: Room, garbage: FantasyCollector, estimate: Estimate | None
    ) -> None:
        self._function, self._search, self._garbage, self._estimate = function, search, garbage, estimate
        self._sizes: dict[Hashable, int | None] = {}
        # For each shape and extent, the bytes of all the tensors of one t-batch's forward pass.
        self._totals: dict[Hashable, int] = {}
        self._most: int | None = None
        self._own_bytes = 0  # What the function keeps from its first evaluation on, such as base samples.
        self._widest_that_fits = _FEW_SUBSETS
        self._first_pending = appended_pending(function) or 0
        self.obstacle: str | None = None
        self.room, self._parts = room, parts_of(function)
        self._held = 0  # What the search and the function hold during the current evaluation.
        self._caches = 0  # What first trials have left on the models. Whatever later ones leave is garbage.

    def kind_of(self, X: Tensor) -> tuple[Hashable, bool]:
        """Gather what the memory for one t-batch depends on."""
        return (X.shape[X.dim() > 2 :], X.dim(), extent_of(self._parts)), needs_gradient(X)

    def size_for(self, X: Tensor) -> int | None:
        """Return how many of the t-batches of `X` to evaluate at once, or None to leave it whole.

        Raises:
            MemoryBudgetError: If not even one fits.
        """
        if self.room.refusal is not None:
            raise self.room.refusal
        self._held = self._search.held_bytes(self.room.free, needs_gradient(X)) + self._own_bytes
        if (kind := self.kind_of(X)) not in self._sizes:
            self._sizes[kind] = None if self.obstacle else self._bounded(X) or self._measured(X)
        sizes = [size for size in (self._sizes[kind], self._most) if size is not None and X.dim() > 2]
        return min(sizes, default=None)

    def halve(self, X: Tensor) -> bool:
        """Take half as many at once from now on, and say whether that is fewer."""
        tried = min(self._sizes.get(self.kind_of(X), _STEP) or len(X), self._most or len(X), len(X))
        self._most = max(1, tried // 2)
        return X.dim() > 2 and tried > 1

    def collect(self) -> None:
        """Keep garbage under its share of the budget. The functions that have an estimate make none."""
        if self._estimate is None:
            self._garbage.collect(self._held + min(self._caches, self.room.tracker.live))

    def _for_chunks(self) -> float:
        return max(0.0, self.room.for_tensors(self._held, 1 - GARBAGE_SHARE) - self.room.tracker.live)

    def _bounded(self, X: Tensor) -> int | None:
        """Size the chunks without a trial, if a bound on their memory is known and leaves room to spare."""
        (shape, with_gradient), restarts = self.kind_of(X), max(len(X), self._search.restarts)
        if self._estimate is not None and X.dim() <= 3 and X.is_cpu:
            shared, each = self._estimate(X)
            size, most = _efficient(each, with_gradient), int((self._for_chunks() - shared) // each)
            if most >= min(size, max(_FEWEST_EFFICIENT, restarts * with_gradient)):
                return min(size, most)
        if with_gradient and _BACKWARD_BOUND * self._totals.get(shape, math.inf) * restarts <= self._for_chunks():
            return restarts
        return None

    def _measured(self, X: Tensor) -> int | None:
        try:
            with _unnoticed(X.device):
                if enumerates_subsets(self._function) and self._final_width(X) > self._widest_that_fits:
                    self._require_one(X)
                with contextlib.suppress(CeilingReached):
                    return self._tried(X)
                self._require_one(X, was_stopped=True)
        except Exception as error:  # If the call itself is at fault, the function will say so.
            if isinstance(error, MemoryBudgetError) or is_out_of_memory(error):
                raise
            self.obstacle = f"in a trial, the function raised {error!r}"
        return None

    def _tried(self, X: Tensor) -> int | None:
        with twin_of(self._function, self.room.models) as twin:
            size, with_twin = self._largest(twin, X), self.room.tracker.live
        del twin
        self._own_bytes = max(self._own_bytes, with_twin - self.room.tracker.live)
        return size

    def _largest(self, twin: Any, X: Tensor) -> int | None:
        """Try one t-batch, and then more, as long as what they share is worth spreading."""
        (shape, with_gradient), tracker = self.kind_of(X), self.room.tracker
        batches = X.detach() if X.dim() > 2 else X.detach().unsqueeze(0)
        tracker.ceiling = self.room.for_tensors(self._held)

        def cost_of(count: int) -> float | None:
            """Return the bytes for each t-batch, or None if they do not have one value each."""
            self.collect()
            tracker.peak = before = tracker.live
            tracker.total = 0
            with tracker:
                points = batches[[index % len(batches) for index in range(count)]]
                values = self._evaluate(twin, points if X.dim() > 2 else points[0], with_gradient)
            if values != (count,) and (count, values) != (1, ()):
                if X.dim() == 3 and len(X) > 1:
                    self.obstacle = "the function does not give one value for each t-batch"
                return None
            self._totals[shape] = max(1, tracker.total // count)
            return max(1, tracker.peak - min(before, tracker.live)) / count

        self.collect()
        earlier = tracker.live
        if (each := cost_of(count := 1)) is None or X.dim() == 2:
            return None
        if tracker.live > tracker.ceiling / 16:  # These are caches, as the function will have too, or else garbage.
            self._garbage.collect_recent()
        self._caches += max(0, tracker.live - earlier)
        room = self._for_chunks()

        def size_at(each: float) -> int:
            return max(1, min(int(room / each), _efficient(each, with_gradient) if X.is_cpu else 2**31))

        if size_at(each) == 1:  # The first trial may have been all caches.
            each = cost_of(1) or each
        # Points are scored once, so there a second chunk costs less than another trial.
        wanted = max(len(X), self._search.restarts) if with_gradient else len(X) / 2
        largest = min(self._most or _LARGEST_TRIAL, _STEP if room > _AMPLE_ON_HOST else _LARGEST_TRIAL)
        while count < min(largest, size := size_at(each)) and size < wanted:
            try:
                each = cost_of(more := min(size, _STEP * count, largest))
            except CeilingReached:  # It grows faster than its batch does.
                return count
            if each is None:
                self._totals.pop(shape)
                return None
            count = more
        return size_at(each)

    def _final_width(self, X: Tensor) -> int:
        """Count the points of one t-batch when the search is at its last candidate."""
        pending = appended_pending(self._function)
        if pending is None or X.dim() == 2:
            return X.size(-2) + (pending or 0)
        return X.size(-2) + max(pending, self._first_pending + self._search.later_pending)

    def _require_one(self, X: Tensor, was_stopped: bool = False) -> None:
        """Measure one t-batch at a growing q, and refuse if the hardest that the search will ask for cannot fit."""
        room, search, width = self.room, self._search, self._final_width(X)
        with_gradient, steep = search.differentiates and X.dim() > 2, enumerates_subsets(self._function)
        points = X.detach()[:1] if X.dim() > 3 else X.detach()[:width].reshape(1, -1, X.size(-1))
        if X.dim() == 2:
            points = X.detach().unsqueeze(0)

        def work(q: int) -> None:
            self.collect()
            self._evaluate(twin, points[..., [index % points.size(-2) for index in range(q)], :], with_gradient)

        probe = room.probe(self._own_bytes + max(search.held_bytes(room.free, each) for each in (False, with_gradient)))
        with twin_of(self._function, room.models) as twin:
            if appended_pending(twin):
                forget_pending(twin)
            if steep and not isinstance(twin, OneShotAcquisitionFunction):
                needed = _doubling_need(probe, work, width, room.budget)
            else:
                needed = probe.need(work, width, width if isinstance(twin, OneShotAcquisitionFunction) else 1)
        self._widest_that_fits = max(self._widest_that_fits, width)
        if needed > room.budget or was_stopped:
            raise room.refuse(
                needed if needed > room.budget else 2 * room.budget, _SUBSETS_REMEDY if steep else _REMEDY
            )

    def _evaluate(self, twin: Any, X: Tensor, with_gradient: bool) -> torch.Size:
        """Evaluate as a search would, and return the shape of the values."""
        with self.room.models_kept(), torch.set_grad_enabled(with_gradient or torch.is_grad_enabled()):
            values = twin(X.requires_grad_(with_gradient))
            if with_gradient and values.requires_grad:
                torch.autograd.grad(values.sum(), X, allow_unused=True)
        return values.shape


def _doubling_need(probe: Probe, work: Callable[[int], None], width: int, budget: int) -> int:
    """Bound the peak at `width` of work that about doubles with each point, adding points while they fit."""
    base, q = probe.peak(lambda: None), 0
    peak = base
    while q < width and base + _LEAST_GROWTH * (peak - base) <= budget:
        try:
            peak = probe.peak(functools.partial(work, q + 1))
        except MemoryBudgetError as error:
            peak, q = (error.needed, 1) if q == 0 else (peak, q)
            break
        if base + (peak - base) * _MOST_GROWTH ** min(width - (q := q + 1), 100) <= budget:
            break
    return int(base + (peak - base) * _MOST_GROWTH ** min(width - q, 100))


def needs_gradient(X: Tensor) -> bool:
    return X.requires_grad and torch.is_grad_enabled()


def _efficient(each: float, with_gradient: bool) -> int:
    return int(max((_AMPLE_WITH_GRADIENT if with_gradient else _AMPLE_ON_HOST) / each, _FEWEST_EFFICIENT))


@contextlib.contextmanager
def _unnoticed(device: torch.device) -> Iterator[None]:
    with preserved_random_state(device), warnings.catch_warnings(action="ignore"), chunked_solves(device.type != "cpu"):
        yield
