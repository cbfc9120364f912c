"""Keeping the meaning of categories, which XGBoost 3.1 and later match by name.

It does so wrongly in two cases. A value that it has not seen is read as the next one in the alphabet. And some
versions cut the UTF-8 names of a pandas column at offsets counted in characters, so that beyond ASCII they store and
compare fragments. A booster keeps the names as XGBoost would store them, since plain XGBoost compares with those; the
true ones go in an attribute, which `save_model` keeps too.
"""

import contextlib
import importlib.util
import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import xgboost
from narwhals.dependencies import is_pandas_series

from safefit._boosting.data.sources import split_qid
from safefit._boosting.upstream import CUTS_NAMES, RECODES_CATEGORIES, BaseModel, XGBModel, XGBRanker, booster_of
from safefit._tables.categories import (
    Levels,
    UnknownCategoryError,
    as_list,
    categorical_labels,
    categories_of,
    codes_of,
    with_categories,
)
from safefit._tables.frames import Frame, Label, Library, collected, in_library, labels_of, library_of, with_columns
from safefit._tables.values import columns_of

# The levels of each categorical column, by its position among the features.
Known = dict[int, Levels]

# A stored format: JSON, a list of [position, levels].
_ATTRIBUTE = "safefit_categories"


@contextlib.contextmanager
def _as_xgboost_error() -> Iterator[None]:
    """Raise what XGBoost raises for the unknown categories that it does notice."""
    try:
        yield
    except UnknownCategoryError as error:
        raise xgboost.core.XGBoostError(str(error)) from None


class CategoryEncoder(NamedTuple):
    """Hands every set of one fit to XGBoost, so that a code means the same in all of them.

    Attributes:
        library: Where the names must all come from one library, to be cut alike.
        as_codes: Whether XGBoost gets no names at all, because it would confuse two of them.
    """

    known: Known
    library: Library | None = None
    as_codes: bool = False

    @staticmethod
    def of(features: Frame, categories: dict[Label, Levels], continued: BaseModel) -> "CategoryEncoder":
        """Choose the encoder for a training set with these columns and `categories`, and for `fit`'s `xgb_model`."""
        if not categories or not RECODES_CATEGORIES:
            return CategoryEncoder({})
        if continued is not None:
            return _continued_encoder(booster_of(continued), features, categories)
        known = {at: categories[label] for at, label in enumerate(labels_of(features)) if label in categories}
        if _is_ascii(known) or not CUTS_NAMES:
            return CategoryEncoder(known)
        if library_of(features) != "pandas":
            return CategoryEncoder(known, "pyarrow")
        return CategoryEncoder(known, as_codes=True) if _would_be_confused(known) else CategoryEncoder(known, "pandas")

    @_as_xgboost_error()
    def encode(self, table: Frame, ranking: bool = False) -> Frame:
        """Encode a table for XGBoost. One with other categorical columns is left for XGBoost to refuse."""
        if not (categories := _by_label(self.known, table, ranking)):
            return table
        if self.as_codes:
            return _with_codes(table, categories)
        table = with_categories(table, categories)
        is_cut_alike = (self.library == "pandas") == (library_of(table) == "pandas")
        return table if self.library is None or is_cut_alike else in_library(table, self.library)

    def feature_types(self, given: Sequence[str] | None, columns: int) -> Sequence[str] | None:
        """Give the `feature_types` for a matrix, which alone say that a column of codes is categorical."""
        if not self.as_codes or given is not None:
            return given
        return ["c" if position in self.known else "q" for position in range(columns)]

    def record_in(self, booster: xgboost.Booster) -> None:
        """Store the true names, where XGBoost's own may not be."""
        if not _is_ascii(self.known):
            booster.set_attr(**{_ATTRIBUTE: json.dumps([[at, as_list(each)] for at, each in self.known.items()])})


def for_prediction(estimator: XGBModel, X: Frame, in_place: bool, validate: bool = True) -> Any:
    """Put codes in the place of the categories of `X`, if XGBoost would misread their names.

    Args:
        in_place: Whether it is for `inplace_predict`, which takes codes only in an array. A DMatrix needs a frame.
        validate: Whether columns with other names than in training are to be left for XGBoost to refuse.
    """
    if not estimator.__sklearn_is_fitted__() or "c" not in (estimator.get_booster().feature_types or ()):
        return X
    X = X.to_frame() if is_pandas_series(X) else collected(X)
    if not (categories := categories_for(estimator, X, validate)):
        return X
    offered = categories_of(X)
    if _is_ascii(categories) and all({*as_list(offered[each])} <= {*as_list(categories[each])} for each in categories):
        # From 3.3 XGBoost refuses polars' Categorical, and takes its Enum.
        return with_categories(X, categories) if library_of(X) == "polars" else X
    if in_place:
        return to_codes(split_qid(X, isinstance(estimator, XGBRanker))[0], categories)
    return _with_codes(X, categories)


def categories_for(estimator: XGBModel, X: Frame, validate: bool = True) -> dict[Label, Levels]:
    """Find the levels of training for each categorical column of `X`, or none if it is not like the training set."""
    if not RECODES_CATEGORIES or not categorical_labels(X):
        return {}
    booster, features = estimator.get_booster(), split_qid(X, isinstance(estimator, XGBRanker))[0]
    names = [" ".join(map(str, each)) if isinstance(each, tuple) else str(each) for each in labels_of(features)]
    if validate and booster.feature_names not in (None, names):
        return {}
    return _by_label(_known_to(booster, features), features, False)


@_as_xgboost_error()
def to_codes(frame: Frame, categories: dict[Label, Levels]) -> np.ndarray:
    """Convert a frame to one float32 array, with its categories coded by these levels."""
    values = np.empty(frame.shape, np.float32)
    for position, column in enumerate(columns_of(frame, categories)):
        values[:, position] = column
    return values


@_as_xgboost_error()
def _with_codes(frame: Frame, categories: dict[Label, Levels]) -> Frame:
    return with_columns(frame, {label: codes_of(frame, label, levels) for label, levels in categories.items()})


def _by_label(known: Known, table: Frame, ranking: bool) -> dict[Label, Levels]:
    """Key `known` by the labels of the table, or give nothing if it has its categories in other columns."""
    if not known or not (categorical := categorical_labels(table := split_qid(table, ranking)[0])):
        return {}
    found = {at: label for at, label in enumerate(labels_of(table)) if label in categorical}
    return {label: known[at] for at, label in found.items()} if found.keys() == known.keys() else {}


def _continued_encoder(booster: xgboost.Booster, features: Frame, categories: dict[Label, Levels]) -> CategoryEncoder:
    if _is_ascii(known := _known_to(booster, features, categories)):
        return CategoryEncoder(known)
    if booster.get_categories().empty():
        return CategoryEncoder(known, as_codes=True)
    stored = _stored_in(booster)
    if stored and all(
        stored[at] == [name.encode() for name in known[at]] for at in known if isinstance(stored[at], list)
    ):
        return CategoryEncoder(known, "pyarrow" if CUTS_NAMES else None)
    if _would_be_confused(known) or not CUTS_NAMES:
        raise UnknownCategoryError(
            "xgb_model cannot be continued: XGBoost has stored fragments of the names of its non-ASCII categories, "
            "and would confuse them. Fit it again from the start, with safefit."
        )
    return CategoryEncoder(known, "pandas")


def _known_to(booster: xgboost.Booster, features: Frame, offered: dict[Label, Levels] | None = None) -> Known:
    """Find the levels that a booster was trained with. `offered` are those of `features`, if that is only a sample."""
    recorded, known = booster.attr(_ATTRIBUTE), {}
    if recorded is not None and booster.get_categories().empty():
        return dict(json.loads(recorded))
    labels, true = labels_of(features), dict(json.loads(recorded or "[]"))
    for position, stored in _stored_in(booster).items():
        if not isinstance(stored, list):
            known[position] = stored
        elif all(name.isascii() for name in stored):
            known[position] = [name.decode() for name in stored]
        elif position in true:
            known[position] = true[position]
        else:
            offered = offered or categories_of(features)
            label = labels[position] if position < len(labels) else None
            known[position] = _recovered(stored, as_list(offered.get(label, [])), label)
    return known or true


def _stored_in(booster: xgboost.Booster) -> dict[int, Any]:
    """Read the booster's own levels, integers or bytes. XGBoost gives them only through Arrow."""
    if importlib.util.find_spec("pyarrow") is None or booster.get_categories().empty():
        return {}
    exported = booster.get_categories(export_to_arrow=True)
    return {
        position: levels.view("binary").to_pylist() if levels.type == "string" else np.array(levels)
        for position, (_, levels) in enumerate(exported.to_arrow())
        if levels is not None and len(levels)
    }


def _recovered(stored: list[bytes], offered: list[str], label: Label) -> list[str]:
    """Recover the true names of a booster that has no record of them, as far as the `offered` levels show them.

    Fragments still give the length of every name, and the text of the first ones.
    """
    if not all(isinstance(name, str) for name in offered):
        return []
    if _cut(offered) == stored:
        return offered
    with contextlib.suppress(UnicodeDecodeError):
        whole = [name.decode() for name in stored]
        if any(name in whole and not name.isascii() for name in offered) or (not CUTS_NAMES and {*offered} <= {*whole}):
            return whole  # They came from Arrow, or from an XGBoost that does not cut them.
    text, ends = b"".join(stored).decode(errors="ignore"), itertools.accumulate(map(len, stored))
    starts = [(text[end - len(name) : end], len(name)) for name, end in zip(stored, ends, strict=True)]
    levels = [start if len(start) == length else f"\0{at}" for at, (start, length) in enumerate(starts)]
    lost = [at for at, (start, length) in enumerate(starts) if len(start) < length]
    others = sorted(set(offered) - set(levels))
    for at in lost:
        start, length = starts[at]
        fitting = [name for name in others if len(name) == length and name.startswith(start)]
        # A length alone says nothing, unless the frame has all of the levels.
        if len(fitting) == 1 and (start or len(offered) == len(stored)):
            levels[at] = fitting[0]
            others.remove(fitting[0])
    if others and any(level[:1] == "\0" for level in levels):
        raise UnknownCategoryError(
            f"The model's names for the categories of {label!r} do not show which is {others[0]!r}: XGBoost cuts "
            "non-ASCII names short. Pass a frame with the categories of training, in the same order, or fit the "
            "model again with safefit."
        )
    return levels


def _cut(names: Sequence[str]) -> list[bytes]:
    """Cut names into the fragments that XGBoost stores for the levels of a pandas column."""
    text, ends = "".join(names).encode(), itertools.accumulate(map(len, names))
    return [text[end - len(name) : end] for name, end in zip(names, ends, strict=True)]


def _would_be_confused(known: Known) -> bool:
    texts = [names for names in map(as_list, known.values()) if all(isinstance(name, str) for name in names)]
    return any(len(set(_cut(names))) < len(names) for names in texts)


def _is_ascii(known: dict[Label, Levels]) -> bool:
    return all(not isinstance(name, str) or name.isascii() for each in known.values() for name in as_list(each))
