"""The frames of pandas, polars and Arrow, through narwhals. Functions take and return the library's own objects."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Literal, TypeAlias

import narwhals.stable.v2 as nw
import numpy as np
from narwhals import Series
from narwhals.dependencies import is_pandas_dataframe, is_polars_dataframe, is_polars_lazyframe, is_pyarrow_table

# None of the three libraries is a dependency, so their types cannot be named.
Frame: TypeAlias = Any
# The label of a column. narwhals types it as a string, which in pandas it need not be.
Label: TypeAlias = Any
Library = Literal["pandas", "polars", "pyarrow"]

NUMERIC_KINDS = "biuf"


def library_of(table: object) -> Library | None:
    """Name a frame's library, or give None. A frame that repeats a name can be read only as an array."""
    if is_pandas_dataframe(table):
        return "pandas" if table.columns.is_unique else None
    return "polars" if is_polars_dataframe(table) else "pyarrow" if is_pyarrow_table(table) else None


def wrapped(frame: Frame) -> nw.DataFrame[Any]:
    return nw.from_native(frame, eager_only=True)


def collected(table: Frame) -> Frame:
    """Run the query of a polars LazyFrame. Any other table is returned as it is."""
    return table.collect() if is_polars_lazyframe(table) else table


def in_library(frame: Frame, library: Library) -> Frame:
    """Convert a frame, unless it belongs to that library already."""
    if library_of(frame) == library:
        return frame
    view = nw.maybe_reset_index(wrapped(frame))  # Arrow would make a column of an index.
    return {"pandas": view.to_pandas, "polars": view.to_polars, "pyarrow": view.to_arrow}[library]()


def labels_of(frame: Frame) -> list[Label]:
    """List the labels of a frame's columns, which in pandas need not be strings."""
    return wrapped(frame).columns


def names_of(table: object) -> list[str] | None:
    """List the names of the columns, if the table is a frame and all of them are strings."""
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
    return wrapped(table)[list(names)].to_native()


def with_columns(frame: Frame, columns: Mapping[Label, object]) -> Frame:
    """Make a shallow copy of the frame, with these columns replaced by arrays of the same length."""
    view = wrapped(frame)
    series = [nw.new_series(label, values, backend=view.implementation) for label, values in columns.items()]
    return view.with_columns(series).to_native() if series else frame


def concatenate(frames: Sequence[Frame]) -> Frame:
    """Join frames of one library, with the same columns and categories. Numbers whose types differ become floats."""
    views = list(map(wrapped, frames))
    schemas = [view.schema for view in views]
    if mixed := [label for label, dtype in schemas[0].items() if any(schema[label] != dtype for schema in schemas)]:
        views = [view.with_columns(view.get_column(label).cast(nw.Float64) for label in mixed) for view in views]
    return nw.concat(views).to_native()


def numbers_in(column: Series[Any]) -> np.ndarray:
    """Convert a column's values to numbers, with NaN for nulls.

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
    """Gather a frame's values in one numeric array."""
    view = wrapped(frame)
    dtypes = view.schema.dtypes()
    # One call for all columns is far quicker, where it gives numbers and not objects.
    is_uniform = all(dtype.is_numeric() and dtype == dtypes[0] for dtype in dtypes)
    if is_uniform and (values := view.to_numpy()).dtype.kind in NUMERIC_KINDS:
        return values
    return np.column_stack([numbers_in(column) for column in view.iter_columns()])


def listed(items: Sequence[Hashable], most: int = 8) -> str:
    """Quote the first few items, for a message."""
    rest = f" and {len(items) - most:,} more" if len(items) > most else ""
    return ", ".join(map(repr, items[:most])) + rest
