"""Collecting the fantasy models that each call of a look-ahead function leaves behind in a reference cycle."""

from typing import Any

from torch.nn import Module

from safefit._core.memory.host import HOST, HOST_MARGIN
from safefit._core.memory.reclaim import reclaim_everything
from safefit._core.memory.sizes import MIB
from safefit._core.run import Run
from safefit._gp.upstream.acquisition import is_module
from safefit._gp.upstream.caches import collect_young

GARBAGE_SHARE, _MOST_GARBAGE = 0.2, 256 * MIB


class FantasyCollector:
    """Keeps the garbage under its share of the budget.

    Attributes:
        always: Whether to collect before every evaluation, as is done once memory has run out.
    """

    def __init__(self, functions: list[Any], run: Run, models: list[Module]) -> None:
        self.always = False
        self._in_use, self._pool = [*filter(is_module, functions), *models], run.pool
        self._allowed, self._floor = min(GARBAGE_SHARE * (run.budget or 0), _MOST_GARBAGE), run.pool.used()
        if run.pool is HOST:  # Resident memory moves by this much with no garbage at all.
            self._allowed = max(self._allowed, HOST_MARGIN)

    def collect_recent(self) -> None:
        """Collect the last evaluations' garbage, which takes milliseconds."""
        collect_young(module for root in self._in_use for module in root.modules())

    def collect(self, held: int = 0) -> None:
        """Collect once there is more garbage than its share, and cheaply if that is enough.

        Args:
            held: Bytes that are known to be in use, beyond those at the start.
        """
        used = self._pool.used()
        if self.always or used > self._floor + held + self._allowed:
            self.collect_recent()
            HOST.trim()
            used = self._pool.used()
        if used > self._floor + held + self._allowed:
            reclaim_everything()
            self._floor = (used := self._pool.used()) - held
        self._floor = min(self._floor, used)
