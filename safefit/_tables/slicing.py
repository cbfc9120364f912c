"""Cutting a table in memory into chunks that each cost no more than a budget."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from safefit._core.errors import MemoryBudgetError
from safefit._core.memory.sizes import KIB, MIB
from safefit._tables.arrays import forget_pages, rows_of
from safefit._tables.values import is_sparse, size_of

# Larger chunks are no faster, and smaller ones are all overhead.
_SMALLEST_CHUNK, _LARGEST_CHUNK = 256 * KIB, 256 * MIB
# The rest is for the holes that one chunk leaves and the next does not fit.
_SHARE, _LEAST_SHARE = 0.75, 0.1
_BLOCK = 2**16


class Cost(NamedTuple):
    """The bytes that working on a chunk takes.

    Attributes:
        value: For each stored value of a sparse chunk.
        most_rows: A bound on a chunk that does not come from the budget.
        indivisible: Why all rows have to be worked on at once, if they do.
    """

    row: int
    value: int = 0
    fixed: int = 0
    most_rows: int = 2**62
    indivisible: str = ""

    def of(self, table: Any) -> int:
        return self.fixed + self.row * length_of(table) + self.value * (table.nnz if is_sparse(table) else 0)


class Allowance(NamedTuple):
    """A budget, and whether it is a reason to refuse. If not, the smallest chunk is taken whatever it costs.

    Attributes:
        held: What the reader of a file takes of it, which is a part of any budget.
    """

    budget: int
    strict: bool = True
    held: int = 0

    def for_chunk(self, cost: Cost, least: int) -> int:
        """Give the bytes for a chunk's rows and values, of which the smallest chunk takes `least`."""
        allowed = int(max(_SHARE * self.budget - self.held, _LEAST_SHARE * self.budget)) - cost.fixed
        if not self.strict:
            allowed = max(allowed, least, _SMALLEST_CHUNK)
        elif allowed < least:
            share = _LEAST_SHARE if self.held else _SHARE
            remedy = f"{cost.indivisible or 'One row does not fit.'} Raise memory_limit."
            raise MemoryBudgetError(int((cost.fixed + least) / share) + 16, self.budget, remedy)
        return max(least, min(allowed, _LARGEST_CHUNK))

    def rows(self, cost: Cost, count: int) -> int:
        """Choose the rows in each chunk of a dense table."""
        least = max(1, count) if cost.indivisible else 1
        return max(least, min(cost.most_rows, self.for_chunk(cost, least * cost.row) // cost.row))


def length_of(table: Any) -> int:
    return int(table.shape[0] if hasattr(table, "shape") else len(table))


def head_of(table: Any, rows: int) -> Any:
    return _sparse_rows(table, 0, min(rows, table.shape[0])) if is_sparse(table) else rows_of(table, 0, rows)


def slices(table: Any, cost: Cost, allowance: Allowance) -> Iterator[Any]:
    """Yield the table's rows in order. Sparse ones come as CSR, and are costed by their values."""
    if is_sparse(table):
        yield from _sparse_slices(table, cost, allowance)
        return
    rows = allowance.rows(cost, count := length_of(table))
    for start in range(0, count, rows):
        yield table if rows >= count else rows_of(table, start, start + rows)
        forget_pages(table)


def _sparse_slices(table: Any, cost: Cost, allowance: Allowance) -> Iterator[Any]:
    count = table.shape[0]
    if table.format != "csr":
        # Without a copy by rows, each chunk takes a pass over all values.
        if table.format not in ("csc", "coo") or size_of(table) < allowance.budget // 3:
            cost, table = cost._replace(fixed=cost.fixed + size_of(table)), table.tocsr()
        else:
            cost = cost._replace(fixed=cost.fixed + 8 * count, value=2 * cost.value)
    ends = table.indptr if table.format == "csr" else _row_ends(table)
    longest = max((int(np.diff(ends[at : at + _BLOCK + 1]).max()) for at in range(0, count, _BLOCK)), default=0)
    allowed = allowance.for_chunk(
        cost, cost.of(table) - cost.fixed if cost.indivisible else cost.row + cost.value * longest
    )
    start = 0
    while start < count:
        rows = count if cost.indivisible else min(count - start, cost.most_rows, allowed // cost.row)
        while (needed := cost.row * rows + cost.value * int(ends[start + rows] - ends[start])) > allowed:
            rows = max(1, min(rows - 1, rows * allowed // needed))
        yield _sparse_rows(table, start, start + rows)
        start += rows


def _row_ends(table: Any) -> np.ndarray:
    """Compute the `indptr` that a CSC or COO matrix would have as CSR."""
    rows, ends = table.row if table.format == "coo" else table.indices, np.zeros(table.shape[0] + 1, np.int64)
    for at in range(0, len(rows), _BLOCK):
        np.add.at(ends[1:], rows[at : at + _BLOCK], 1)
    return np.cumsum(ends, out=ends)


def _sparse_rows(table: Any, start: int, stop: int) -> Any:
    """Slice rows as a `csr_matrix`, the only sparse class that XGBoost predicts from in place."""
    if table.format != "coo":
        return scipy.sparse.csr_matrix((table if table.format in ("csr", "csc") else table.tocsr())[start:stop])
    blocks = ((at, table.row[at : at + _BLOCK]) for at in range(0, table.nnz + 1, _BLOCK))
    kept = np.concatenate([at + np.flatnonzero((start <= rows) & (rows < stop)) for at, rows in blocks])
    places = table.row[kept] - start, table.col[kept]
    return scipy.sparse.csr_matrix((table.data[kept], places), (stop - start, table.shape[1]))
