"""The query of a polars LazyFrame, run by polars' streaming engine."""

import re
import sys
from collections.abc import Iterator, Sequence

import pyarrow as pa

from safefit._core.memory.host import HOST
from safefit._core.memory.sizes import MIB
from safefit._tables.frames import Frame
from safefit._tables.scans.base import Batch, Scan, standard_type

# The steps and functions of a plan that keep the order of the rows, and draw nothing at random.
_ORDERLY_STEP = re.compile(
    r"\s*((Parquet|Ipc) SCAN |DF |PROJECT |SELECTION: |ESTIMATED ROWS|SLICE\b|FILTER |FROM$|SELECT |WITH_COLUMNS:|"
    r"simple π |ROW.INDEX|\[|$)"
)
_ORDERLY_FUNCTION = re.compile(
    r"col|alias|(strict_)?cast|is_\w+|not|fill_null|fill_nan|when|then|otherwise|abs|clip|round|floor|ceil|exp|log\w*|"
    r"sqrt|pow|sin|cos|replace\w*|(dt|str)\.\w+|(all|any|sum|min|max)_horizontal|[A-Z]\w+"  # The last are types.
)
_QUOTED, _CALL = re.compile(r'"[^"]*"'), re.compile(r"((?:dt\.|str\.)?\w+)\(")
# polars fetches several row groups ahead for each thread, and holds them both as stored and decoded.
_ROWS_AHEAD_PER_THREAD, _COPIES = 2**21, 2.5
_ENGINE_BYTES = 8 * MIB


class QueryScan(Scan):
    """A LazyFrame. Only a query that is seen to give the same rows each time may be run more than once."""

    name = "The LazyFrame"

    def __init__(self, query: Frame) -> None:
        self.used_at_first = HOST.used()
        self._polars = polars = sys.modules["polars"]
        # The levels of a Categorical are shared by all frames of the process, so they say nothing about this one.
        self._query = query.cast({polars.Categorical: polars.String})
        empty = polars.DataFrame(schema=self._query.collect_schema()).to_arrow()
        self.types = {field.name: standard_type(field.type) for field in empty.schema}
        self.index = frozenset(column for column in self.types if re.fullmatch(r"__index_level_\d+__", column))
        plan = _QUOTED.sub("", query.explain()).splitlines()
        calls = {call for line in plan if " SCAN " not in line for call in _CALL.findall(line)}
        self.is_columnar = all(map(_ORDERLY_STEP.match, plan)) and all(map(_ORDERLY_FUNCTION.fullmatch, calls))
        self._is_in_memory = len(plan) == 1 and plan[0].startswith("DF ")
        self._rows_before_filter = max(map(int, re.findall(r"ESTIMATED ROWS: (\d+)", "\n".join(plan))), default=0)
        self._rows: int | None = None

    def count_rows(self) -> int:
        if self._rows is None:
            self._rows = self._query.select(self._polars.len()).collect(engine="streaming").item()
        return self._rows

    def decoder_bytes(self, columns: Sequence[str]) -> int:
        """Estimate what polars holds. What a join or a sort takes is not known, and can only be measured."""
        if self._is_in_memory or not self.is_columnar:
            return 0
        rows = max(self.count_rows(), self._rows_before_filter)
        size = _COPIES * min(rows, _ROWS_AHEAD_PER_THREAD * self._polars.thread_pool_size()) * self.row_bytes(columns)
        return int(size + min(size, _ENGINE_BYTES))

    def batches(self, columns: Sequence[str], rows: int, coded: Sequence[str] = ()) -> Iterator[tuple[str, Batch]]:
        query = self._query.select(self._polars.nth([list(self.types).index(column) for column in columns]))
        schema = pa.schema({column: self.types[column] for column in columns})
        if self._is_in_memory:
            frames = (query.slice(start, rows).collect() for start in range(0, self.count_rows(), rows))
        else:
            frames = query.collect_batches(chunk_size=rows, maintain_order=True, engine="streaming")
        for frame in frames:
            table = frame.to_arrow()
            yield self.name, table if table.schema == schema else table.cast(schema)
