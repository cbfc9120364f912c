"""What `safefit.plan` returns."""

from dataclasses import dataclass

from safefit._core.memory.sizes import format_bytes
from safefit._core.reporting.display import Rows, Tabular


@dataclass(frozen=True, repr=False)
class Plan(Tabular):
    """What a fit would do and need. Memory is in bytes, above what the process holds on entry.

    Attributes:
        strategy: How the work would be done.
        details: The sizes that were chosen, in words.
        device: Whose memory is meant.
        estimated_bytes: The expected peak.
        limit_bytes: The budget in force.
        fallbacks: The FallbackWarnings that the fit would give.

    Example:
        if safefit.plan(mll, memory_limit="1G").fallbacks:
            print("The result would be an estimate.")
    """

    strategy: str
    details: str
    device: str
    estimated_bytes: int
    limit_bytes: int
    fallbacks: tuple[str, ...] = ()

    def _rows(self) -> Rows:
        memory = f"{format_bytes(self.estimated_bytes)} of {format_bytes(self.limit_bytes)} allowed, on {self.device}"
        rows = [("strategy", self.strategy), ("details", self.details), ("estimate", memory)]
        return rows + [("fallback", text) for text in self.fallbacks]


Plan.__module__ = "safefit"
