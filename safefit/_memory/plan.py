"""What `safefit.plan` returns."""

from dataclasses import dataclass

from safefit._memory.sizes import format_bytes


@dataclass(frozen=True, repr=False)
class Plan:
    """What a fit would do and need. Memory is in bytes, above what the process holds on entry.

    Attributes:
        strategy: How the work would be done.
        details: The sizes that were chosen, in words.
        device: Whose memory is meant.
        estimated_bytes: The expected peak.
        limit_bytes: The budget in force.
        fallbacks: The FallbackWarnings that the fit would give.
    """

    strategy: str
    details: str
    device: str
    estimated_bytes: int
    limit_bytes: int
    fallbacks: tuple[str, ...] = ()

    def __repr__(self) -> str:
        memory = f"{format_bytes(self.estimated_bytes)} of {format_bytes(self.limit_bytes)} allowed, on {self.device}"
        rows = [("strategy", self.strategy), ("details", self.details), ("estimate", memory)]
        return in_columns("safefit plan", rows + [("fallback", text) for text in self.fallbacks])


def in_columns(title: str, rows: list[tuple[str, str]]) -> str:
    return "\n".join([title, *(f"  {label:<9} {text}" for label, text in rows)])
