"""Reading a scan inside a budget: as it is, or through a temporary copy that is made a few columns at a time."""

import errno
import sys
import tempfile
import weakref
from collections.abc import Callable, Iterator, Sequence

import pyarrow as pa

from safefit._core.errors import MemoryBudgetError
from safefit._core.memory.host import HOST
from safefit._core.memory.meter import Meter
from safefit._core.memory.sizes import MIB, format_bytes
from safefit._tables.disk import temporary_parent
from safefit._tables.scans.base import Batch, Scan, regrouped, release_pool
from safefit._tables.scans.queries import QueryScan

# Decoders may take this share of a budget for as long as the table is read, and the last while nothing else is held.
_DIRECT_SHARE, _GROUP_SHARE, _MOST_SHARE = 0.4, 0.2, 0.9
# Arrow's threads keep some of their heaps for good, which only a large table is worth.
_WORTH_THREADS, _BUDGET_PER_THREAD = 512 * MIB, 64 * MIB


class Spill(Scan):
    """A copy of some columns, whose batches cost nothing to decode. It has no name on disk, and ends with the object.

    Attributes:
        query_peak: The memory that polars took to make it, which can only be estimated beforehand.
    """

    batches_in_budget = 20

    def __init__(self, scan: Scan, groups: Sequence[Sequence[str]], budget: int) -> None:
        self.name, self.types = scan.name, {column: scan.types[column] for group in groups for column in group}
        self._groups, self._block_rows = groups, self.batch_rows(list(self.types), budget)
        self._budget, self._folder = budget, temporary_parent()
        self._file = tempfile.SpooledTemporaryFile(min(budget // 64, 16 * MIB) + 1, dir=str(self._folder))  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        meter = Meter(HOST)
        try:
            copies = [self._copy(scan, group) for group in groups]
        finally:
            peak = meter.start + meter.stop()
        self.query_peak = peak - scan.used_at_first if isinstance(scan, QueryScan) else 0
        self._offsets, counts = zip(*copies, strict=True)
        if len(set(counts)) > 1:
            raise ValueError(f"{scan.name} gave {min(counts):,} rows, and then {max(counts):,}. It must not change.")
        self._rows: int = counts[0]

    def count_rows(self) -> int:
        return self._rows

    def decoder_bytes(self, columns: Sequence[str]) -> int:
        return 0

    def batches(self, columns: Sequence[str], rows: int, coded: Sequence[str] = ()) -> Iterator[tuple[str, Batch]]:
        wanted = set(columns)
        offsets = [each for each, group in zip(self._offsets, self._groups, strict=True) if wanted.intersection(group)]
        for block in range(len(self._offsets[0]) - 1):
            found: dict[str, pa.ChunkedArray] = {}
            for each in offsets:
                self._file.seek(each[block])
                part = pa.ipc.open_stream(self._file.read(each[block + 1] - each[block])).read_all()
                found |= dict(zip(part.column_names, part.columns, strict=True))
            table = pa.table([found[column] for column in columns], list(columns))
            for start in range(0, len(table), rows):
                yield self.name, table.slice(start, rows)

    def _copy(self, scan: Scan, group: Sequence[str]) -> tuple[list[int], int]:
        """Append these columns in blocks, and give the offsets between the blocks and the number of rows."""
        offsets, rows = [self._file.tell()], 0
        batches = (batch for _, batch in scan.batches(group, scan.batch_rows(group, self._budget)))
        for block in regrouped(batches, self._block_rows):
            with pa.ipc.new_stream(sink := pa.BufferOutputStream(), block.schema) as writer:
                writer.write_table(block)
            try:
                self._file.write(sink.getvalue())
                self._file.flush()
            except OSError as error:
                raise OSError(
                    error.errno or errno.ENOSPC,
                    f"{scan.name} is read through a temporary copy, which failed in {self._folder} after "
                    f"{format_bytes(offsets[-1])}: {error.strerror}. Free some space, or set TMPDIR to a larger disk",
                ) from None
            offsets.append(self._file.tell())
            rows += len(block)
        return offsets, rows


def within(scan: Scan, columns: Sequence[str], budget: int, is_alone: bool = False) -> Scan:
    """Give a scan that reads these columns in a small part of the budget, as often as needed and always alike.

    Args:
        is_alone: Whether only small chunks share the budget with it, as in predicting.

    Raises:
        MemoryBudgetError: If one column alone is too much.
    """
    scan.require(columns)
    is_large = scan.is_columnar and scan.count_rows() * scan.row_bytes(columns) >= _WORTH_THREADS
    scan.threads = is_large and budget >= _BUDGET_PER_THREAD * pa.cpu_count()
    if scan.is_columnar and scan.reading_bytes(columns, budget) <= _DIRECT_SHARE * (1 + is_alone / 2) * budget:
        return scan
    scan.threads = False
    groups = _groups(scan, columns, int(_GROUP_SHARE * budget)) if scan.is_columnar else [list(columns)]
    if (needed := max(scan.reading_bytes(group, budget) for group in groups)) > _MOST_SHARE * budget:
        raise MemoryBudgetError(
            int(1.3 * needed) + MIB,
            budget,
            f"{scan.name} takes that to decode. Raise memory_limit, or write it as Parquet in small row groups.",
        )
    spill = Spill(scan, groups, budget)
    release_pool()
    HOST.trim()
    return spill


def most_reading_bytes(scan: Scan, columns: Sequence[str]) -> Callable[[int], int]:
    """Make a function of the budget that bounds what a pass of the scan from `within` holds."""
    most = scan.reading_bytes(columns, sys.maxsize) + scan.heap_bytes(columns)
    return lambda budget: min(most, int(_DIRECT_SHARE * budget))


def overrun(scan: Scan, budget: int) -> str | None:
    """Write the warning that is due if reading took more than the budget, as a query with a sort or a join may."""
    if not isinstance(scan, Spill) or scan.query_peak <= budget:
        return None
    return (
        f"polars took {format_bytes(scan.query_peak)} for the query, and {format_bytes(budget)} is allowed. Write its "
        "result with sink_parquet, and pass the path."
    )


def _groups(scan: Scan, columns: Sequence[str], allowed: int) -> list[list[str]]:
    """Part the columns, so that the decoders of each part take no more than is allowed, or it is a single column."""
    if len(columns) == 1 or scan.decoder_bytes(columns) <= allowed:
        return [list(columns)]
    half = len(columns) // 2
    return _groups(scan, columns[:half], allowed) + _groups(scan, columns[half:], allowed)
