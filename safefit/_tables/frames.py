"""The frames of pandas, polars and Arrow, through narwhals. Functions take and return the library's own objects."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, Literal, TypeAlias

import narwhals.stable.v2 as nw
import numpy as np
from narwhals.dependencies import is_pandas_dataframe, is_polars_dataframe, is_polars_lazyframe, is_pyarrow_table

# None of the three libraries is a dependency, so their types cannot be named.
Frame: TypeAlias = Any
Library = Literal["pandas", "polars", "pyarrow"]

NUMERIC_KINDS = "biuf"


def library_of(table: object) -> Library | None:
    """The library of a frame, or None for anything else. A frame that repeats a name can be read only as an array."""
    if is_pandas_dataframe(table):
        return "pandas" if table.columns.is_unique else None
    return "polars" if is_polars_dataframe(table) else "pyarrow" if is_pyarrow_table(table) else None


def collected(table: Frame) -> Frame:
    """Run the query of a polars LazyFrame. Any other table is returned as it is."""
    return table.collect() if is_polars_lazyframe(table) else table


def in_library(frame: Frame, library: Library) -> Frame:
    """Convert a frame, unless it belongs to that library already."""
    if library_of(frame) == library:
        return frame
    wrapped = nw.maybe_reset_index(nw.from_native(frame, eager_only=True))  # Arrow would make a column of an index.
    return {"pandas": wrapped.to_pandas, "polars": wrapped.to_polars, "pyarrow": wrapped.to_arrow}[library]()


def labels_of(frame: Frame) -> list[Any]:
    """The labels of a frame's columns, which in pandas need not be strings."""
    return nw.from_native(frame, eager_only=True).columns


def names_of(table: object) -> list[str] | None:
    """The names of the columns, if the table is a frame and all of them are strings."""
    labels = labels_of(table) if library_of(table) else []
    return list(map(str, labels)) if labels and all(isinstance(label, str) for label in labels) else None


def by_name(table: Frame, names: Sequence[str] | None, what: str) -> Frame:
    """Select the columns `names`, in that order. If either side has no names, return the table as it is.

    Raises:
        ValueError: If a column is missing or repeated. The message calls the table `what`.
    """
    if names is not None and is_pandas_dataframe(table) and not table.columns.is_unique:
        if repeated := [name for name in table.columns[table.columns.duplicated()] if name in names]:
            raise ValueError(f"{what} has more than one column named {listed(repeated)}. Keep one of each.")
        table = table.loc[:, ~table.columns.duplicated()]
    labels = labels_of(table) if library_of(table) else []
    if names is None or labels == list(names) or not any(isinstance(label, str) for label in labels):
        return table
    if missing := sorted(set(names) - set(labels), key=list(names).index):
        raise ValueError(
            f"{what} lacks the column(s) {listed(missing)}. The model takes {len(names)} columns, matched by name, "
            f"and this has {listed(labels)}. Add or rename them, or pass an array to match by position."
        )
    return nw.from_native(table, eager_only=True)[list(names)].to_native()


def column_of(frame: Frame, label: Any) -> nw.Series[Any]:
    return nw.from_native(frame, eager_only=True).get_column(label)


def columns_in(frame: Frame) -> Iterator[nw.Series[Any]]:
    return nw.from_native(frame, eager_only=True).iter_columns()


def with_columns(frame: Frame, columns: Mapping[Any, object]) -> Frame:
    """A shallow copy of the frame, with these columns replaced by arrays of the same length."""
    wrapped = nw.from_native(frame, eager_only=True)
    series = [nw.new_series(label, values, backend=wrapped.implementation) for label, values in columns.items()]
    return wrapped.with_columns(series).to_native() if series else frame


def concatenate(frames: Sequence[Frame]) -> Frame:
    """Join frames of one library, with the same columns and categories. Numbers whose types differ become floats."""
    wrapped = [nw.from_native(frame, eager_only=True) for frame in frames]
    schemas = [frame.schema for frame in wrapped]
    mixed = [label for label, dtype in schemas[0].items() if any(schema[label] != dtype for schema in schemas)]
    if mixed:
        wrapped = [frame.with_columns(frame.get_column(each).cast(nw.Float64) for each in mixed) for frame in wrapped]
    return nw.concat(wrapped).to_native()


def numbers_in(column: nw.Series[Any]) -> np.ndarray:
    """A column's values as numbers, with NaN for nulls.

    Raises:
        ValueError: If it holds something else. Times count as that, since their unit differs between libraries.
    """
    try:
        if not column.dtype.is_temporal():
            values = column.to_numpy()
            if values.dtype.kind in NUMERIC_KINDS:
                return values
            has_nulls = column.dtype.is_numeric() or column.dtype == nw.Boolean
            return np.asarray(column.cast(nw.Float64).to_numpy() if has_nulls else values, np.float64)
    except (TypeError, ValueError):
        pass
    raise ValueError(f"the column {column.name!r} is not numeric ({column.dtype})")


def frame_to_numpy(frame: Frame) -> np.ndarray:
    """A frame's values in one numeric array."""
    wrapped = nw.from_native(frame, eager_only=True)
    dtypes = wrapped.schema.dtypes()
    # One call for all columns is far quicker, where it gives numbers and not objects.
    is_uniform = all(dtype.is_numeric() and dtype == dtypes[0] for dtype in dtypes)
    if is_uniform and (values := wrapped.to_numpy()).dtype.kind in NUMERIC_KINDS:
        return values
    return np.column_stack([numbers_in(column) for column in wrapped.iter_columns()])


def listed(items: Sequence[Hashable], most: int = 8) -> str:
    """Quote the first few items, for a message."""
    rest = f" and {len(items) - most:,} more" if len(items) > most else ""
    return ", ".join(map(repr, items[:most])) + rest
