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
from collections.abc import Callable, Iterator, Sequence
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
    levels_of,
    with_categories,
)
from safefit._tables.frames import Frame, Label, Library, in_library, labels_of, library_of, with_columns
from safefit._tables.values import as_float32

# The levels of each categorical column, by its position among the features.
Known = dict[int, Levels]

# A stored format: JSON, a list of [position, levels].
_ATTRIBUTE = "safefit_categories"


@contextlib.contextmanager
def as_xgboost_error() -> Iterator[None]:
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
    def of(
        features: Frame, categories: dict[Label, Levels], continued: BaseModel, from_text: bool = False
    ) -> "CategoryEncoder":
        """Choose the encoder for a training set with these columns and `categories`, and for `fit`'s `xgb_model`.

        Args:
            from_text: Whether safefit chose the codes, so that it has to keep the names where XGBoost does not.
        """
        if not categories or not (RECODES_CATEGORIES or from_text):
            return CategoryEncoder({})
        known = {at: categories[label] for at, label in enumerate(labels_of(features)) if label in categories}
        if not RECODES_CATEGORIES:
            return CategoryEncoder((continued is not None and _recorded_in(booster_of(continued))) or known)
        if continued is not None:
            return _continued_encoder(booster_of(continued), features, categories)
        if _is_ascii(known) or not CUTS_NAMES:
            return CategoryEncoder(known)
        if library_of(features) != "pandas":
            return CategoryEncoder(known, "pyarrow")
        return CategoryEncoder(known, as_codes=True) if _would_be_confused(known) else CategoryEncoder(known, "pandas")

    @as_xgboost_error()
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
        if self.known and not (RECODES_CATEGORIES and _is_ascii(self.known)):
            booster.set_attr(**{_ATTRIBUTE: json.dumps([[at, as_list(each)] for at, each in self.known.items()])})


def for_prediction(estimator: XGBModel, X: Frame, in_place: bool, validate: bool = True) -> Any:
    """Put codes in the place of the categories of `X`, if XGBoost would misread their names.

    Args:
        in_place: Whether it is for `inplace_predict`, which takes codes only in an array. A DMatrix needs a frame.
        validate: Whether columns with other names than in training are to be left for XGBoost to refuse.
    """
    if not estimator.__sklearn_is_fitted__() or "c" not in (estimator.get_booster().feature_types or ()):
        return X
    X = X.to_frame() if is_pandas_series(X) else X
    if not (
        categories := categories_for(
            estimator.get_booster(), split_qid(X, isinstance(estimator, XGBRanker))[0], validate
        )
    ):
        return X
    if is_read_rightly(X, categories):
        # From 3.3 XGBoost refuses polars' Categorical, and takes its Enum.
        return with_categories(X, categories) if library_of(X) == "polars" else X
    if in_place:
        return to_codes(split_qid(X, isinstance(estimator, XGBRanker))[0], categories)
    return _with_codes(X, categories)


def is_read_rightly(frame: Frame, categories: dict[Label, Levels]) -> bool:
    """Tell whether XGBoost would itself match a frame's categories with these, the levels of training."""
    offered = categories_of(frame)
    is_known = all(each in offered and {*as_list(offered[each])} <= {*as_list(categories[each])} for each in categories)
    return RECODES_CATEGORIES and is_known and _is_ascii(categories)


def categories_for(
    booster: xgboost.Booster, features: Frame, validate: bool = True, whole: Frame = None
) -> dict[Label, Levels]:
    """Find the levels of training for each column of categories or text, or none if it is unlike the training set.

    Args:
        whole: The table of which `features` are some rows and columns.
    """
    if "c" not in (booster.feature_types or ()) or not (columns := categorical_labels(features, text=True)):
        return {}
    names = [" ".join(map(str, each)) if isinstance(each, tuple) else str(each) for each in labels_of(features)]
    if validate and booster.feature_names not in (None, names):
        return {}
    labels = labels_of(features)
    whole = features if whole is None else whole
    known = known_to(booster, labels, lambda label: levels_of(whole, label) if label in columns else [])
    found = {at: label for at, label in enumerate(labels) if label in columns}
    return {label: known[at] for at, label in found.items()} if found.keys() == known.keys() else {}


def without_record(booster: xgboost.Booster) -> dict[int, Levels]:
    """Remove safefit's record of the levels, and return it if XGBoost has none of its own."""
    recorded = _recorded_in(booster)
    booster.set_attr(**{_ATTRIBUTE: None})
    return {} if _has_names(booster) else recorded


@as_xgboost_error()
def to_codes(frame: Frame, categories: dict[Label, Levels]) -> np.ndarray:
    """Convert a frame to one float32 array, with its categories coded by these levels."""
    return as_float32(frame, categories)


@as_xgboost_error()
def _with_codes(frame: Frame, categories: dict[Label, Levels]) -> Frame:
    return with_columns(frame, {label: codes_of(frame, label, levels) for label, levels in categories.items()})


def _by_label(known: Known, table: Frame, ranking: bool) -> dict[Label, Levels]:
    """Key `known` by the labels of the table, or give nothing if it has its categories in other columns."""
    if not known or not (categorical := categorical_labels(table := split_qid(table, ranking)[0])):
        return {}
    found = {at: label for at, label in enumerate(labels_of(table)) if label in categorical}
    return {label: known[at] for at, label in found.items()} if found.keys() == known.keys() else {}


def _continued_encoder(booster: xgboost.Booster, features: Frame, categories: dict[Label, Levels]) -> CategoryEncoder:
    if _is_ascii(known := known_to(booster, labels_of(features), lambda label: categories.get(label, []))):
        return CategoryEncoder(known)
    if not _has_names(booster):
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


def known_to(booster: xgboost.Booster, labels: Sequence[Label], offered: Callable[[Label], Levels]) -> Known:
    """Find the levels that a booster was trained with. Where it has only fragments, the `offered` ones may tell."""
    true, known = _recorded_in(booster), {}
    for position, stored in _stored_in(booster).items():
        if not isinstance(stored, list):
            known[position] = stored
        elif all(name.isascii() for name in stored):
            known[position] = [name.decode() for name in stored]
        elif position in true:
            known[position] = true[position]
        else:
            label = labels[position] if position < len(labels) else None
            known[position] = _recovered(stored, as_list(offered(label)), label)
    return known or true


def _recorded_in(booster: xgboost.Booster) -> Known:
    return dict(json.loads(booster.attr(_ATTRIBUTE) or "[]"))


def _has_names(booster: xgboost.Booster) -> bool:
    """Tell whether XGBoost has stored the names of categories. A linear booster cannot be asked."""
    return RECODES_CATEGORIES and "c" in (booster.feature_types or ()) and not booster.get_categories().empty()


def _stored_in(booster: xgboost.Booster) -> dict[int, Any]:
    """Read the booster's own levels, integers or bytes. XGBoost gives them only through Arrow."""
    if importlib.util.find_spec("pyarrow") is None or not _has_names(booster):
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
