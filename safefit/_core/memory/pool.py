"""What safefit needs to know about the memory of the host or of an accelerator."""

from typing import Protocol


class Pool(Protocol):
    """The memory of one device."""

    name: str

    def used(self) -> int:
        """Measure the bytes that this process holds now."""

    def high_water(self) -> int:
        """Return the most that this process has ever held, or 0 where that is not recorded."""

    def free(self) -> int:
        """Measure the bytes that this process could still take."""

    def trim(self) -> None:
        """Hand memory that is cached but unused back to the system."""

    def is_healthy(self) -> bool:
        """Tell whether work can go on after an error."""
