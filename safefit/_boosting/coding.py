"""Keeping the meaning of categories, which XGBoost 3.1 and later match by name.

It does so wrongly in two cases. A value that it has not seen is read as the next one in the alphabet. And it cuts
the UTF-8 names of a pandas column at offsets counted in characters, so that beyond ASCII it stores and compares
fragments. A booster keeps the names as XGBoost would store them, since plain XGBoost compares with those; the true
ones go in an attribute, which `save_model` keeps too.
"""

import contextlib
import importlib.util
import itertools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xgboost
from narwhals.dependencies import is_pandas_series

from safefit._boosting import tables, upstream
from safefit._tables.categories import (
    Levels,
    UnknownCategoryError,
    as_list,
    categorical_labels,
    categories_of,
    codes_of,
    with_categories,
)
from safefit._tables.frames import Frame, Library, collected, in_library, labels_of, library_of, with_columns

# The levels of each categorical column, by its position among the features.
Known = dict[int, Levels]

_MATCHES_NAMES = hasattr(xgboost.Booster, "get_categories")
# A stored format: JSON, a list of [position, levels].
_ATTRIBUTE = "safefit_categories"


@dataclass(frozen=True)
class Coding:
    """How every set of one fit is handed to XGBoost, so that a code means the same in all of them.

    Attributes:
        library: Where the names must all come from one library, to be cut alike.
        as_codes: Whether XGBoost gets no names at all, because it would confuse two of them.
    """

    known: Known
    library: Library | None = None
    as_codes: bool = False

    @staticmethod
    def of(features: Any, categories: dict[Any, Levels], continued: Any) -> "Coding":
        """The coding for a training set with these columns and `categories`, and for `fit`'s `xgb_model`."""
        if not categories or not _MATCHES_NAMES:
            return Coding({})
        if continued is not None:
            return _continued_coding(continued, features, categories)
        known = {at: categories[label] for at, label in enumerate(labels_of(features)) if label in categories}
        if _is_ascii(known):
            return Coding(known)
        if library_of(features) != "pandas":
            return Coding(known, "pyarrow")
        return Coding(known, as_codes=True) if _would_be_confused(known) else Coding(known, "pandas")

    def table(self, table: Any, ranking: bool = False) -> Any:
        """The table for XGBoost. One with other categorical columns is left for XGBoost to refuse."""
        if not (categories := _by_label(self.known, table, ranking)):
            return table
        with _as_xgboost_error():
            if self.as_codes:
                return _with_codes(table, categories)
            table = with_categories(table, categories)
        is_cut_alike = self.library is None or (self.library == "pandas") == (library_of(table) == "pandas")
        return table if is_cut_alike or self.library is None else in_library(table, self.library)

    def feature_types(self, given: Any, columns: int) -> Any:
        """The `feature_types` for a matrix, which alone say that a column of codes is categorical."""
        if not self.as_codes or given is not None:
            return given
        return ["c" if position in self.known else "q" for position in range(columns)]

    def record_in(self, booster: xgboost.Booster) -> None:
        """Store the true names, where XGBoost's own may not be."""
        if not _is_ascii(self.known):
            booster.set_attr(**{_ATTRIBUTE: json.dumps([[at, as_list(each)] for at, each in self.known.items()])})


def for_prediction(estimator: upstream.XGBModel, X: Any, in_place: bool, validate: bool = True) -> Any:
    """`X`, with codes for its categories if XGBoost would misread their names.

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
        return X
    if in_place:
        return to_codes(_features_of(X, isinstance(estimator, upstream.XGBRanker)), categories)
    with _as_xgboost_error():
        return _with_codes(X, categories)


def categories_for(estimator: upstream.XGBModel, X: Any, validate: bool = True) -> dict[Any, Levels]:
    """The levels of training, for each categorical column of `X`. It is empty if `X` is not like the training set."""
    if not _MATCHES_NAMES or not categorical_labels(X):
        return {}
    booster, features = estimator.get_booster(), _features_of(X, isinstance(estimator, upstream.XGBRanker))
    names = [" ".join(map(str, each)) if isinstance(each, tuple) else str(each) for each in labels_of(features)]
    if validate and booster.feature_names not in (None, names):
        return {}
    return _by_label(_known_to(booster, features), features, False)


def to_codes(frame: Frame, categories: dict[Any, Levels]) -> np.ndarray:
    """A frame as one float32 array, with its categories coded by these levels."""
    values = np.empty(frame.shape, np.float32)
    with _as_xgboost_error():
        for position, column in enumerate(tables.columns_of(frame, categories)):
            values[:, position] = column
    return values


def _with_codes(frame: Frame, categories: dict[Any, Levels]) -> Frame:
    return with_columns(frame, {label: codes_of(frame, label, levels) for label, levels in categories.items()})


def _features_of(table: Any, ranking: bool) -> Any:
    return tables.split_qid(table)[0] if ranking else table


def _by_label(known: Known, table: Any, ranking: bool) -> dict[Any, Levels]:
    """`known` by the labels of the table, or nothing if it has its categories in other columns."""
    if not known or not (categorical := categorical_labels(table := _features_of(table, ranking))):
        return {}
    found = {at: label for at, label in enumerate(labels_of(table)) if label in categorical}
    return {label: known[at] for at, label in found.items()} if found.keys() == known.keys() else {}


def _continued_coding(model: Any, features: Frame, categories: dict[Any, Levels]) -> Coding:
    model = model.get_booster() if isinstance(model, upstream.XGBModel) else model
    booster = model if isinstance(model, xgboost.Booster) else xgboost.Booster(model_file=model)
    if _is_ascii(known := _known_to(booster, features, categories)):
        return Coding(known)
    if booster.get_categories().empty():
        return Coding(known, as_codes=True)
    stored = _stored_in(booster)
    if stored and all(stored[at] == [name.encode() for name in known[at]] for at in known if _is_text(stored[at])):
        return Coding(known, "pyarrow")
    if _would_be_confused(known):
        raise UnknownCategoryError(
            "xgb_model cannot be continued: XGBoost has stored the same name for two of its non-ASCII categories, and "
            "would confuse them. Fit it again from the start, with safefit."
        )
    return Coding(known, "pandas")


def _known_to(booster: xgboost.Booster, features: Frame, offered: dict[Any, Levels] | None = None) -> Known:
    """The levels that a booster was trained with. `offered` are those of `features`, if that is only a sample."""
    recorded, known = booster.attr(_ATTRIBUTE), {}
    if recorded is not None and booster.get_categories().empty():
        return dict(json.loads(recorded))
    labels, true = labels_of(features), dict(json.loads(recorded or "[]"))
    for position, stored in _stored_in(booster).items():
        if not _is_text(stored):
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
    """The booster's own levels: an array of integers, or a list of bytes. XGBoost gives them only through Arrow."""
    if importlib.util.find_spec("pyarrow") is None or booster.get_categories().empty():
        return {}
    exported = booster.get_categories(export_to_arrow=True)
    return {
        position: levels.view("binary").to_pylist() if levels.type == "string" else np.array(levels)
        for position, (_, levels) in enumerate(exported.to_arrow())
        if levels is not None and len(levels)
    }


def _recovered(stored: list[bytes], offered: list[str], label: Any) -> list[str]:
    """The true names of a booster that has no record of them, as far as a frame's `offered` levels show them.

    Fragments still give the length of every name, and the text of the first ones.
    """
    if not all(isinstance(name, str) for name in offered):
        return []
    if _cut(offered) == stored:
        return offered
    with contextlib.suppress(UnicodeDecodeError):
        if not set(offered).isdisjoint(each for name in stored if not (each := name.decode()).isascii()):
            return [name.decode() for name in stored]  # They came from Arrow, and are whole.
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
    """The fragments that XGBoost stores for the levels of a pandas column."""
    text, ends = "".join(names).encode(), itertools.accumulate(map(len, names))
    return [text[end - len(name) : end] for name, end in zip(names, ends, strict=True)]


def _would_be_confused(known: Known) -> bool:
    texts = [names for names in map(as_list, known.values()) if all(isinstance(name, str) for name in names)]
    return any(len(set(_cut(names))) < len(names) for names in texts)


def _is_text(stored: Any) -> bool:
    return isinstance(stored, list)


def _is_ascii(known: dict[Any, Levels]) -> bool:
    return all(not isinstance(name, str) or name.isascii() for each in known.values() for name in as_list(each))


@contextlib.contextmanager
def _as_xgboost_error() -> Iterator[None]:
    """Raise what XGBoost raises for the unknown categories that it does notice."""
    try:
        yield
    except UnknownCategoryError as error:
        raise xgboost.core.XGBoostError(str(error)) from None
