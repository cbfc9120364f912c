"""How many t-batches of an acquisition function fit at once, found by trying a copy of it."""

import contextlib
import warnings
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from botorch.acquisition import OneShotAcquisitionFunction
from torch import Tensor

from safefit._core.backoff import is_out_of_memory
from safefit._core.errors import MemoryBudgetError
from safefit._core.memory.host import HOST, HOST_MARGIN, HOST_SLACK
from safefit._core.memory.pool import Pool
from safefit._core.memory.sizes import MIB
from safefit._gp.acquisition.garbage import GARBAGE_SHARE, FantasyCollector
from safefit._gp.acquisition.search import Search
from safefit._gp.upstream.acquisition import appended_pending, enumerates_subsets, extent_of, forget_pending, twin_of
from safefit._torch.accelerator import preserved_random_state
from safefit._torch.peaks import CeilingReached, Tracker
from safefit._torch.probing import Probe
from safefit._torch.solves import chunked_solves

# On the host, larger chunks fall out of the processor's caches and are slower, unless they are of very few points.
_AMPLE_ON_HOST, _AMPLE_WITH_GRADIENT, _FEWEST_EFFICIENT = 16 * MIB, 128 * MIB, 16
_STEP, _LARGEST_TRIAL = 8, 64
_FEW_SUBSETS = 8  # Up to this many points, listing all their subsets takes no memory to speak of.
_REMEDY = "Raise memory_limit, or lower q or the number of samples."
_SUBSETS_REMEDY = (
    "Its memory doubles with each point that is evaluated jointly. Raise memory_limit, lower q or the number of "
    "samples, or use a noisy hypervolume improvement with sequential=True."
)


@dataclass
class Room:
    """The budget of a call, and what is taken of it.

    Attributes:
        held: The bytes of the factors, and of the caches that trials have filled.
        refusal: Once there is one, every evaluation raises it, as some of BoTorch's searches catch the first.
    """

    pool: Pool
    budget: int
    held: int
    # Why the lean factors were not made. If upstream's do not fit either, this is the limit to ask for.
    lean_refusal: MemoryBudgetError | None = None
    refusal: MemoryBudgetError | None = None

    @property
    def base(self) -> int:
        return self.held + (min(HOST_MARGIN, self.budget // 8) if self.pool is HOST else 0)

    @staticmethod
    def limit_for(needed: int) -> int:
        """Add what a higher limit sets aside for the allocator."""
        return needed + min(HOST_MARGIN, needed // 7)

    def for_tensors(self, taken: int, share: float = 1.0) -> float:
        """Count the bytes of short-lived tensors that fit in a share of what is left beside `taken`."""
        return share * (self.budget - self.base - taken) / (HOST_SLACK if self.pool is HOST else 1)


class Sizer:
    """Sizes the chunks of one function, for each kind of evaluation when it first comes.

    The trials are at the search's own points, so they meet its constraints and have its q. They run on a copy, so
    that the function's samples and the random generator stay as upstream would leave them.

    Attributes:
        obstacle: Why there are no sizes, if so.
        held_bytes: What the search holds during the current evaluation.
    """

    def __init__(self, function: Any, search: Search, room: Room, garbage: FantasyCollector, is_tried: bool) -> None:
        self._function, self._search, self._room, self._garbage = function, search, room, garbage
        self._sizes: dict[Hashable, int | None] = {}
        self._most: int | None = None
        self.obstacle = None if is_tried else "a function that is no Module is tried only with a memory_limit"
        self.held_bytes, self._first_pending = 0, appended_pending(function) or 0

    def kind_of(self, X: Tensor) -> Hashable:
        """Gather what the memory for one t-batch depends on."""
        return X.shape[X.dim() > 2 :], X.dim(), _needs_gradient(X), extent_of(self._function)

    def size_for(self, X: Tensor) -> int | None:
        """Return how many of the t-batches of `X` to evaluate at once, or None to leave it whole.

        Raises:
            MemoryBudgetError: If not even one fits.
        """
        if self._room.refusal is not None:
            raise self._room.refusal
        if (kind := self.kind_of(X)) not in self._sizes:
            self._sizes[kind] = None if self.obstacle else self._measured(X)
        self.held_bytes = self._taken(_needs_gradient(X))
        sizes = [size for size in (self._sizes[kind], self._most) if size is not None and X.dim() > 2]
        return min(sizes, default=None)

    def halve(self, X: Tensor) -> bool:
        """Take half as many at once from now on, and say whether that is fewer."""
        tried = min(self._sizes.get(self.kind_of(X), _STEP) or len(X), self._most or len(X), len(X))
        self._most = max(1, tried // 2)
        return X.dim() > 2 and tried > 1

    def _taken(self, with_gradient: bool) -> int:
        return self._search.held_bytes(self._room.budget - self._room.held, with_gradient)

    def _measured(self, X: Tensor) -> int | None:
        try:
            with _unnoticed(X.device):
                if enumerates_subsets(self._function) and self._final_width(X) > _FEW_SUBSETS:
                    self._require_one(X)
                with contextlib.suppress(CeilingReached):
                    return self._largest(X)
                self._require_one(X, stopped=True)
        except MemoryBudgetError as error:
            self._room.refusal = error
            raise
        except Exception as error:  # If the call itself is at fault, the function will say so.
            if is_out_of_memory(error):
                raise
            self.obstacle = f"in a trial, the function raised {error!r}"
        return None

    def _largest(self, X: Tensor) -> int | None:
        """Try one t-batch, and then more, as long as what they share is worth spreading."""
        with_gradient, twin = _needs_gradient(X), twin_of(self._function)
        taken, batches = self._taken(with_gradient), X.detach() if X.dim() > 2 else X.detach().unsqueeze(0)
        tracker = Tracker(self._room.for_tensors(taken))
        ample = (_AMPLE_WITH_GRADIENT if with_gradient else _AMPLE_ON_HOST) if X.is_cpu else float("inf")

        def cost_of(count: int) -> tuple[float, bool]:
            """Return the bytes for each t-batch, and whether each has one value."""
            self._garbage.collect(taken)
            tracker.peak = before = tracker.live
            with tracker:
                points = batches[[index % len(batches) for index in range(count)]]
                shape = _evaluate(twin, points if X.dim() > 2 else points[0], with_gradient)
            return max(1, tracker.peak - min(before, tracker.live)) / count, shape == (count,)

        count, (each, is_separable) = 1, cost_of(1)
        if not is_separable or X.dim() == 2:
            return None
        caches = tracker.live  # The function makes its own as the copy did.
        if caches > self._room.budget // 16:  # Unless they are garbage.
            self._garbage.collect(-self._room.budget)
            caches = tracker.live
        room = max(0.0, self._room.for_tensors(taken, 1 - GARBAGE_SHARE) - caches)
        wanted = self._search.restarts if with_gradient else float("inf")

        def size() -> int:
            return max(1, int(min(room / each, max(ample / each, _FEWEST_EFFICIENT))))

        if size() == 1:  # The first trial may have been all caches.
            each = cost_of(1)[0]
        while count < size() < max(wanted, len(X)) and count < (_STEP if room > ample else _LARGEST_TRIAL):
            each, is_separable = cost_of(count := min(size(), _STEP * count, self._most or _LARGEST_TRIAL))
            if not is_separable:
                return None
            if self._most is not None:
                break
        return size()

    def _final_width(self, X: Tensor) -> int:
        """Count the points of one t-batch when the search is at its last candidate."""
        pending = appended_pending(self._function)
        if pending is None:
            return X.size(-2)
        return X.size(-2) + max(pending, self._first_pending + self._search.later_pending)

    def _require_one(self, X: Tensor, stopped: bool = False) -> None:
        """Measure one t-batch at a growing q, and refuse if the hardest that the search will ask for cannot fit."""
        room, twin, width = self._room, twin_of(self._function), self._final_width(X)
        with_gradient, steep = self._search.differentiates, enumerates_subsets(self._function)
        if appended_pending(twin):
            forget_pending(twin)
        points = X.detach()[:1] if X.dim() > 3 else X.detach().reshape(1, -1, X.size(-1))

        def work(q: int) -> None:
            _evaluate(twin, points[..., [index % points.size(-2) for index in range(q)], :], with_gradient)

        held = room.base + max(self._taken(False), self._taken(with_gradient))
        probe = Probe(room.pool, room.budget, held - HOST_MARGIN * (room.pool is HOST))
        start = width if isinstance(twin, OneShotAcquisitionFunction) else 1
        needed = probe.need(work, width, start, steep=steep)
        if needed > room.budget or stopped:
            needed = max(needed, 2 * room.budget if needed <= room.budget else 0)
            if room.lean_refusal is not None:
                raise room.lean_refusal
            raise MemoryBudgetError(Room.limit_for(needed), room.budget, _SUBSETS_REMEDY if steep else _REMEDY)


@contextlib.contextmanager
def _unnoticed(device: torch.device) -> Iterator[None]:
    with preserved_random_state(device), warnings.catch_warnings(action="ignore"), chunked_solves(device.type != "cpu"):
        yield


def _needs_gradient(X: Tensor) -> bool:
    return X.requires_grad and torch.is_grad_enabled()


def _evaluate(function: Any, X: Tensor, with_gradient: bool) -> torch.Size:
    """Evaluate as a search would, and return the shape of the values."""
    with torch.set_grad_enabled(with_gradient or torch.is_grad_enabled()):
        values = function(X.requires_grad_(with_gradient))
        if with_gradient and values.requires_grad:
            torch.autograd.grad(values.sum(), X, allow_unused=True)
    return values.shape
