"""Amounts of memory, as people write and read them."""

import math
import numbers
import re
from dataclasses import dataclass

KIB, MIB, GIB = 2**10, 2**20, 2**30

MemoryLimit = int | float | str | None

_UNITS = {"b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("b", 1000), ("ib", 1024), ("i", 1024), ("", 1024))  # Docker and Slurm read "4G" as 4 GiB.
}
_AMOUNT = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*([a-z]+|%)\s*")
# The rest is left for the allocator's slack and for whatever else runs on the machine.
_DEFAULT_SHARE = 0.8


@dataclass(frozen=True)
class Limit:
    """A parsed `memory_limit`: a number of bytes, or else a share of what is free."""

    size: int | None = None
    share: float = _DEFAULT_SHARE
    given: bool = True

    def resolve(self, free: int) -> int:
        """Return the bytes allowed when `free` bytes are free. What is not there cannot be allowed."""
        return int(self.share * free) if self.size is None else min(self.size, free)


def parse_limit(value: object) -> Limit:
    """Read a `memory_limit`, or raise ValueError."""
    if value is None:
        return Limit(given=False)
    if isinstance(value, str):
        match = _AMOUNT.fullmatch(value.lower())
        if match and match[2] in _UNITS and (size := int(float(match[1]) * _UNITS[match[2]])) > 0:
            return Limit(size)
        if match and match[2] == "%" and 0 < float(match[1]) <= 100:
            return Limit(share=float(match[1]) / 100)
    elif isinstance(value, numbers.Real) and not isinstance(value, bool):
        number = float(value)
        if 0 < number <= 1 and not isinstance(value, numbers.Integral):
            return Limit(share=number)
        # 4e9 is plainly bytes, but 1.5 and 8.0 are more likely gigabytes with the unit left out.
        if math.isfinite(number) and number >= (1 if isinstance(value, numbers.Integral) else KIB):
            return Limit(int(number))
    raise ValueError(
        f"memory_limit={value!r} is not an amount of memory. Give a positive number of bytes, a string such as "
        "'512MiB', '4G' or '4 GB', a share of what is free such as '50%' or 0.5, or None."
    )


def format_bytes(size: float) -> str:
    for unit, scale in (("TiB", 2**40), ("GiB", GIB), ("MiB", MIB), ("KiB", KIB)):
        if abs(size) >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size:.0f} B"
