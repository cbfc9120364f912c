"""What every scan can do, and what its batches cost."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import pyarrow as pa

from safefit._core.memory.sizes import KIB, MIB
from safefit._tables.frames import listed

# A `pyarrow.Table` of a few rows.
Batch: TypeAlias = Any

_MIN_BATCH, _MAX_BATCH = 128 * KIB, 8 * MIB
# A batch, the one before it, and a cast.
_BATCHES_AT_ONCE = 3
# Text, lists and the like, whose length is not in their type.
_VARIABLE_WIDTH = 48


class Scan(ABC):
    """A table that is not in memory.

    Attributes:
        name: What an error calls it.
        types: The Arrow type of each column, which all of its batches have.
        index: The columns in which pandas has stored its index.
        is_columnar: Whether a few columns are cheap to read alone, and give the same rows each time.
        threads: Whether columns may be decoded in parallel, which takes a heap for each thread.
    """

    name: str
    types: dict[str, pa.DataType]
    index: frozenset[str] = frozenset()
    is_columnar = True
    threads = False
    batches_in_budget = 64

    @abstractmethod
    def count_rows(self) -> int:
        """Count the rows, without reading them where that is possible."""

    @abstractmethod
    def batches(self, columns: Sequence[str], rows: int, coded: Sequence[str] = ()) -> Iterator[tuple[str, Batch]]:
        """Yield batches of at most this many rows, each with the name of the file that it is from.

        Args:
            coded: Columns of text that may come as dictionaries, where that is quicker.
        """

    @abstractmethod
    def decoder_bytes(self, columns: Sequence[str]) -> int:
        """Estimate what reading these columns together holds, besides the batches."""

    def require(self, columns: Sequence[str]) -> None:
        """Raise ValueError unless these columns can be read."""
        if missing := [column for column in columns if column not in self.types]:
            raise ValueError(
                f"{self.name} lacks the column(s) {listed(missing)}. It has {listed(list(self.types), 20)}."
            )

    def columns_without(self, others: Iterable[str]) -> list[str]:
        left_out = self.index.union(others)
        return [column for column in self.types if column not in left_out]

    def row_bytes(self, columns: Sequence[str]) -> int:
        return sum(width_of(self.types[column]) for column in columns)

    def batch_rows(self, columns: Sequence[str], budget: int) -> int:
        return max(1, self._batch_bytes(budget) // max(1, self.row_bytes(columns)))

    def reading_bytes(self, columns: Sequence[str], budget: int) -> int:
        """Estimate all that a pass holds, in batches of `batch_rows`."""
        heaps = self.heap_bytes(columns) * self.threads
        return self.decoder_bytes(columns) + _BATCHES_AT_ONCE * self._batch_bytes(budget) + heaps

    def heap_bytes(self, columns: Sequence[str]) -> int:
        """Estimate what `threads` adds."""
        return 4 * MIB * min(pa.cpu_count(), len(columns))

    def _batch_bytes(self, budget: int) -> int:
        return max(_MIN_BATCH, min(_MAX_BATCH, budget // self.batches_in_budget))


def width_of(kind: pa.DataType) -> int:
    try:
        return max(4, kind.bit_width // 8)
    except ValueError:
        return _VARIABLE_WIDTH


def is_text(kind: pa.DataType) -> bool:
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind) or pa.types.is_string_view(kind))


def standard_type(kind: pa.DataType) -> pa.DataType:
    """Choose one of the several types in which writers store the same values."""
    if pa.types.is_dictionary(kind):
        return pa.dictionary(pa.int32(), standard_type(kind.value_type))
    return pa.large_string() if is_text(kind) else pa.float32() if pa.types.is_float16(kind) else kind


def regrouped(batches: Iterable[Batch], rows: int) -> Iterator[Batch]:
    """Cut and join batches, without copying, so that all but the last have exactly this many rows."""
    parts, wanted = [], rows
    for batch in batches:
        while len(batch):
            parts.append(batch.slice(0, wanted))
            batch, wanted = batch.slice(len(parts[-1])), wanted - len(parts[-1])
            if not wanted:
                yield pa.concat_tables(parts)
                parts, wanted = [], rows
    if parts:
        yield pa.concat_tables(parts)


def release_pool() -> None:
    """Hand back what Arrow's allocator has kept of a pass."""
    pa.default_memory_pool().release_unused()
