"""One table out of several files, whose columns may differ in order and in width."""

import contextlib
import struct
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from safefit._core.memory.sizes import MIB
from safefit._tables.frames import listed
from safefit._tables.scans.base import Batch, Scan, is_text, release_pool, standard_type
from safefit._tables.scans.formats import File

# The values that a file's folders give to its partition columns.
Keys = Mapping[str, pa.Scalar]

# Arrow's allocator takes memory in huge pages, for each size of buffer.
_POOL_SLACK = 8 * MIB


class FileScan(Scan):
    """The rows of these files, one after another.

    Args:
        schema: That of a dataset. It chooses the columns, and its types count where the files agree on others.
        condition: The filter of a dataset.
    """

    def __init__(
        self,
        name: str,
        files: Sequence[tuple[File, Keys]],
        schema: pa.Schema = None,
        condition: pc.Expression = None,
    ) -> None:
        # polars stores the columns of its partitions in the files too, with their true types.
        files = [(file, {key: keys[key] for key in keys if key not in file.schema.names}) for file, keys in files]
        self.name, self._files, self._condition = name, files, condition
        self.is_columnar = all(file.is_columnar for file, _ in files)
        self.types, self._conflicts = _united(files)
        if schema is not None:
            self.types = {field.name: _declared(field.type, self.types.get(field.name)) for field in schema}
        stored = ((file.schema.pandas_metadata or {}).get("index_columns", ()) for file, _ in files)
        self.index = frozenset(column for columns in stored for column in columns if isinstance(column, str))
        self._filtered = [] if condition is None else [column for column in self.types if column in str(condition)]
        counts = [file.rows for file, _ in files]
        self._rows = sum(filter(None, counts)) if condition is None and None not in counts else None

    def require(self, columns: Sequence[str]) -> None:
        super().require(columns)
        for file, keys in self._files:
            counts = Counter([*file.schema.names, *keys])
            if missing := [column for column in columns if not counts[column]]:
                others = (other.name for other, more in self._files if missing[0] in (*other.schema.names, *more))
                raise ValueError(
                    f"{file.name} lacks the column(s) {listed(missing)}, unlike {next(others, self.name)}. Give all "
                    "files the same columns."
                )
            if repeated := [column for column in columns if counts[column] > 1]:
                raise ValueError(f"{file.name} has more than one column named {listed(repeated)}. Keep one of each.")
        for column in columns:
            if column in self._conflicts:
                raise ValueError(self._conflicts[column])

    def count_rows(self) -> int:
        if self._rows is None:
            columns = self._filtered or list(self.types)[:1]
            self._rows = sum(len(batch) for _, batch in self.batches(columns, self.batch_rows(columns, 0)))
        return self._rows

    def decoder_bytes(self, columns: Sequence[str]) -> int:
        read = {*columns, *self._filtered}
        each = (file.fixed_bytes + sum(file.column_bytes.get(name, 0) for name in read) for file, _ in self._files)
        return (largest := max(each, default=0)) + min(largest, _POOL_SLACK)

    def batches(self, columns: Sequence[str], rows: int, coded: Sequence[str] = ()) -> Iterator[tuple[str, Batch]]:
        read = list(dict.fromkeys([*columns, *self._filtered]))
        coded = [column for column in coded if column not in self._filtered and is_text(self.types[column])]
        try:
            for file, keys in self._files:
                stored, count = [column for column in read if column not in keys], 0
                with blaming(file.name):
                    for batch in file.read(stored or file.schema.names[:1], rows, self.threads, coded):
                        count += len(batch)
                        table = pa.table([self._column(batch, keys, column, column in coded) for column in read], read)
                        if self._condition is not None:
                            table = table.filter(self._condition).select(columns)
                        yield file.name, table
                if file.rows not in (None, count):
                    raise ValueError(
                        f"{file.name} gave {count:,} rows, where it had {file.rows:,}. It is damaged, or was changed "
                        "while it was being read."
                    )
        finally:
            release_pool()

    def _column(self, batch: pa.RecordBatch, keys: Keys, name: str, is_coded: bool) -> pa.Array:
        values, kind = pa.repeat(keys[name], len(batch)) if name in keys else batch.column(name), self.types[name]
        if is_coded and pa.types.is_dictionary(values.type):
            return values
        try:
            return values if values.type == kind else values.cast(kind, safe=not pa.types.is_floating(kind))
        except pa.ArrowException as error:
            raise pa.ArrowInvalid(f"its column {name!r} is {values.type}, and is not {kind}: {error}") from None


@contextlib.contextmanager
def blaming(name: str) -> Iterator[None]:
    """Put the name of the file in an error from reading it."""
    try:
        yield
    except (MemoryError, FileNotFoundError, PermissionError):
        raise
    except (pa.ArrowException, OSError, EOFError, struct.error) as error:
        raise ValueError(f"{name} cannot be read, and may be damaged: {str(error).strip()}") from None


def _united(files: Sequence[tuple[File, Keys]]) -> tuple[dict[str, pa.DataType], dict[str, str]]:
    """Find a type for each column that holds the values of all files, and an error for each that has none."""
    types: dict[str, pa.DataType] = {}
    origins: dict[str, str] = {}
    conflicts: dict[str, str] = {}
    for file, keys in files:
        found = {field.name: field.type for field in file.schema} | {key: value.type for key, value in keys.items()}
        for column, kind in found.items():
            known = types.setdefault(column, standard_type(kind))
            if pa.types.is_null(known) or column not in origins:
                origins[column] = file.name
            if (common := _common_type(known, standard_type(kind))) is not None:
                types[column] = common
            elif column not in conflicts:
                conflicts[column] = (
                    f"The column {column!r} is {kind} in {file.name}, but {known} in {origins[column]}. Give it one "
                    "type in all files."
                )
    return types, conflicts


def _common_type(first: pa.DataType, second: pa.DataType) -> pa.DataType:
    if first == second or pa.types.is_null(first) or pa.types.is_null(second):
        return second if pa.types.is_null(first) else first
    if pa.types.is_dictionary(first) != pa.types.is_dictionary(second):
        first, second = (kind.value_type if pa.types.is_dictionary(kind) else kind for kind in (first, second))
    try:
        return pa.unify_schemas([pa.schema({"": first}), pa.schema({"": second})], promote_options="permissive")[0].type
    except pa.ArrowException:
        return None


def _declared(kind: pa.DataType, found: pa.DataType) -> pa.DataType:
    """Choose a column's type in a dataset. pyarrow takes it from the first file, whose integers may be too narrow."""
    kind = standard_type(kind)
    if found is None:
        return kind
    are_numbers = pa.types.is_integer(kind) and (pa.types.is_integer(found) or pa.types.is_floating(found))
    return found if are_numbers or pa.types.is_null(kind) else kind
