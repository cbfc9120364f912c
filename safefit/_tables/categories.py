"""Categorical columns: their levels, and codes that mean the same in every frame."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import narwhals.stable.v2 as nw
import numpy as np

from safefit._tables.frames import Frame, Label, library_of, listed, with_columns, wrapped

# A list, or a pandas Index or an array, whose dtype XGBoost insists on when it predicts.
Levels: TypeAlias = Any

_NULL, _UNKNOWN = -1, -2


class UnknownCategoryError(ValueError):
    """The code for a categorical value cannot be known."""


def categorical_labels(table: object, text: bool = False) -> list[Label]:
    """List the labels of a frame's categorical columns, and with `text` those of strings. Other tables have none."""
    schema = wrapped(table).schema if library_of(table) else {}
    kinds = nw.Categorical, nw.Enum, *(nw.String,) * text
    return [label for label, dtype in schema.items() if isinstance(dtype, kinds)]


def levels_of(frame: Frame, label: Label) -> Levels:
    return _levels_and_codes(frame, label)[0]


def categories_of(table: object) -> dict[Label, Levels]:
    """Read the levels of each categorical column, in the order of their codes."""
    return {label: levels_of(table, label) for label in categorical_labels(table)}


def as_list(levels: Levels) -> list[Any]:
    return levels if isinstance(levels, list) else levels.tolist()


def united(known: Levels, found: Levels) -> Levels:
    """Merge two sets of levels: in their order if that is the same, and else sorted."""
    if as_list(known) == as_list(found):
        return known
    return sorted({*known, *found}) if isinstance(known, list) else known.union(found)


def codes_of(frame: Frame, label: Label, levels: Levels | None = None) -> np.ndarray:
    """Find each row's position in `levels`, or else in the column's own, as float32 with NaN for nulls."""
    codes = _levels_and_codes(frame, label)[1] if levels is None else _recoded(frame, label, levels)
    return np.where(codes == _NULL, np.float32("nan"), codes.astype(np.float32))


def with_categories(frame: Frame, categories: Mapping[Label, Levels]) -> Frame:
    """Make a shallow copy of the frame, in which these columns have exactly these levels.

    Raises:
        UnknownCategoryError: If a row holds any other value.
    """
    if not categories:
        return frame
    library, module = library_of(frame), nw.get_native_namespace(wrapped(frame))
    columns = {}
    for label, levels in categories.items():
        codes = _recoded(frame, label, levels)
        if library == "pandas":
            columns[label] = module.Categorical.from_codes(codes, levels)
        elif library == "polars":
            names = module.Series(as_list(levels), dtype=module.Enum(as_list(levels)))
            columns[label] = names.gather(module.Series(codes).replace(_NULL, None))
        else:
            indices = module.array(codes, mask=codes == _NULL)
            columns[label] = module.DictionaryArray.from_arrays(indices, module.array(as_list(levels)))
    return with_columns(frame, columns)


def _levels_and_codes(frame: Frame, label: Label) -> tuple[Levels, np.ndarray]:
    """Read a column's own. narwhals does not give its codes, and pandas has to work without Arrow."""
    column = wrapped(frame).get_column(label)
    if library_of(frame) == "pandas" and (column.to_native().dtype == "category" or column.dtype == nw.String):
        values = column.to_native().astype("category").array
        return values.categories, values.codes
    values = column.to_arrow().dictionary_encode()
    return values.dictionary.to_pylist(), values.indices.cast("int32").fill_null(_NULL).to_numpy()


def _recoded(frame: Frame, label: Label, levels: Levels) -> np.ndarray:
    own, codes = _levels_and_codes(frame, label)
    if (own := as_list(own)) == (levels := as_list(levels)):
        return codes.astype(np.int32)
    positions = {level: position for position, level in enumerate(levels)} | {None: _NULL}
    recoded = np.array([*(positions.get(level, _UNKNOWN) for level in own), _NULL], np.int32)[codes]
    if unknown := [own[code] for code in np.unique(codes[recoded == _UNKNOWN])]:
        raise UnknownCategoryError(
            f"Found a category not in the training set: the column {label!r} holds {listed(unknown)}. Make those "
            "values null, or train with them among the column's categories."
        )
    return recoded
