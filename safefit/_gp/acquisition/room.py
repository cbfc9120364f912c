"""The budget of one call, and what is taken of it."""

from contextlib import AbstractContextManager

from torch.nn import Module

from safefit._core.errors import MemoryBudgetError
from safefit._core.memory.host import HOST, HOST_MARGIN, HOST_SLACK
from safefit._core.run import Run
from safefit._gp.acquisition.models import Models
from safefit._gp.upstream.acquisition import changed_by_an_evaluation, restored_after
from safefit._torch.peaks import Tracker
from safefit._torch.probing import Probe

_MARGIN_SHARE = 1 / 8  # Of a budget so small that the host's usual margin would be most of it.


class Room:
    """What is left for evaluations, beside the models' factors.

    Attributes:
        models: The exact GPs, which a function shares with the copy that is tried.
        tracker: Counts the tensors of all trials, and so the caches that they have filled.
        refusal: Once there is one, every evaluation raises it, as some of BoTorch's searches catch the first.
    """

    def __init__(self, run: Run, models: Models) -> None:
        assert run.budget is not None
        self.pool, self.budget, self.models = run.pool, run.budget, models.members
        self.tracker, self._on_host = Tracker(), run.pool is HOST
        self._held, self._lean_refusal = models.held_bytes, models.refusal
        self._fragile: list[Module] = changed_by_an_evaluation(models.members)
        self.refusal: MemoryBudgetError | None = None
        self.free = self.budget - self._held - self._on_host * min(HOST_MARGIN, int(_MARGIN_SHARE * self.budget))

    def for_tensors(self, taken: int, share: float = 1.0) -> float:
        """Count the bytes of short-lived tensors that fit in a share of what is left beside `taken`."""
        return share * (self.free - taken) / (HOST_SLACK if self._on_host else 1)

    def probe(self, taken: int) -> Probe:
        held = self.budget - self.free + self.tracker.live + taken
        return Probe(self.pool, self.budget, held - self._on_host * HOST_MARGIN)  # It adds that margin itself.

    def models_kept(self) -> AbstractContextManager[None]:
        """Mend the models if an evaluation is stopped half-way."""
        return restored_after(BaseException, self._fragile)

    def refuse(self, needed: int, remedy: str) -> MemoryBudgetError:
        """Make the error for work that needs this much in all. A higher limit sets more aside for the allocator."""
        needed += self._on_host * min(HOST_MARGIN, int(needed * _MARGIN_SHARE / (1 - _MARGIN_SHARE)) + 1)
        if (lean := self._lean_refusal) is not None:  # It was upstream's way that was tried. The lean one needs less.
            needed, remedy = lean.needed, lean.remedy
        self.refusal = MemoryBudgetError(needed, self.budget, remedy)
        return self.refusal
