"""What safefit needs to know about the memory of the host or of an accelerator."""

from typing import Protocol

from safefit._core.memory.sizes import Limit


class Pool(Protocol):
    """The memory of one device."""

    name: str

    def used(self) -> int:
        """Measure the bytes that this process holds now."""

    def high_water(self) -> int:
        """Return the most that this process has ever held, or 0 where that is not recorded."""

    def free(self) -> int:
        """Measure the bytes that this process could still take."""

    def fair_share(self, free: int) -> int:
        """Compute this thread's part of `free` bytes, if it is one of several workers that may all want them."""

    def trim(self) -> None:
        """Hand memory that is cached but unused back to the system."""

    def is_healthy(self) -> bool:
        """Tell whether work can go on after an error."""


def budget_in(pool: Pool, limit: Limit) -> int:
    """Return the bytes that a call may take now. With no limit given, it leaves sibling workers their shares."""
    free = pool.free()
    return limit.resolve(free if limit.given else pool.fair_share(free))
