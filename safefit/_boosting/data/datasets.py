"""The data arguments of one `fit`."""

import math
import os
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from safefit._boosting.data.encoding import CategoryEncoder
from safefit._boosting.data.named import FOR_EVALUATION, Named, columns_named, evaluation_arguments, split_named
from safefit._boosting.data.sources import BatchSource, Source, TableSource, is_readable, split_qid
from safefit._boosting.upstream import Keywords, XGBClassifier, XGBModel, XGBRanker
from safefit._core.memory.host import HOST
from safefit._core.memory.pool import budget_in
from safefit._core.memory.sizes import Limit
from safefit._tables.arrays import in_native_byte_order, is_batches, is_on_device, is_scan, on_host, require_pyarrow
from safefit._tables.categories import Levels, categorical_labels, categories_of
from safefit._tables.frames import Label, by_name, names_of

_TABLE_SUFFIXES = ".parquet", ".pq", ".arrow", ".feather", ".ipc", ".csv", "/"


class _Set(NamedTuple):
    """One data set: its source if it is readable, the X that XGBoost's `fit` gets, and the values that were named."""

    source: Source | None
    X: Any
    y: Any
    loaded: Named


class Datasets:
    """Finds the training and evaluation sets among the arguments, and puts stand-ins in the place of batches and files.

    Args:
        limit: For the host. Files are read inside it.

    Attributes:
        arguments: For XGBoost's `fit`, with arrays for the names of columns.
        sources: The training set first. Empty if any set is of a kind that only XGBoost can read, such as CuPy's.
        evaluated: For each item of `eval_set`, which of the sources it is.
        pairs: The X and y that XGBoost gets for each distinct set, readable or not. The first has `targets` columns.
        streamed: Whether any set can be read only in chunks.
        device_bytes: What a copy of those that are on a GPU would take on the host.
        encoder: Of the categories, for all sets.
        warnings: The text of each `FallbackWarning` that reading has made due.
    """

    def __init__(self, estimator: XGBModel, arguments: Keywords, limit: Limit | None = None) -> None:
        self.ranking, self._estimator = isinstance(estimator, XGBRanker), estimator
        self._limit, self._kept_bytes = limit or Limit(given=False), 0
        self._train: tuple[list[str] | None, dict[Label, Levels]] | None = None
        self._reorder = False
        X, named = arguments["X"], {role: arguments.get(role) for role in ("y", *FOR_EVALUATION)}
        if named["y"] is None and not is_batches(X):
            raise ValueError(
                f"{type(estimator).__name__} requires y to be passed, but the target y is None. For a file, it is the "
                "name of a column. It may be left out only when X is a re-iterable of (X, y) batches."
            )
        first = self._read(X, named, "X")
        train, features = first.source, split_qid(first.X, self.ranking)[0]
        categories = (train.categories if train else categories_of(features)) if estimator.enable_categorical else {}
        self.encoder = CategoryEncoder.of(features, categories, arguments.get("xgb_model"), is_scan(X))
        self.arguments = arguments | {"X": first.X, "y": first.y} | first.loaded
        self._train = (train and train.feature_names) or names_of(features), categories
        self._reorder = is_scan(X) or isinstance(train, BatchSource)
        found = self._read_evaluation_sets({_key(X, named): first}, named)

        self.pairs = [(each.X, each.y) for each in found]
        self.targets = train.targets if train else math.prod(np.shape(first.y)[1:])
        self.device_bytes = sum(getattr(X, "nbytes", 8 * math.prod(X.shape)) for X, _ in self.pairs if is_on_device(X))
        readable = [each.source for each in found if each.source]
        self.sources = readable if len(readable) == len(found) else []
        self.streamed = any(source.whole_bytes is None for source in readable)
        self.warnings = [source.warning for source in readable if source.warning]
        has_batches = any(isinstance(source, BatchSource) for source in readable)
        self.weighted = has_batches or arguments.get("sample_weight") is not None
        stands_in = has_batches or any(source.feature_types for source in readable)
        if stands_in and not self.sources:
            raise TypeError("Beside batches or files, every other set must be a NumPy or SciPy array, or a DataFrame.")
        for at, index in enumerate(self.evaluated if stands_in else ()):
            if (columns := self.sources[index].columns) != (expected := self.sources[0].columns):
                raise ValueError(f"eval_set[{at}] has {columns} columns, but X has {expected}. Give both the same.")

    def encoded(self, given: Keywords) -> Keywords:
        """Make the arguments of a matrix that XGBoost builds from a whole table: read it, and encode its categories."""
        for source in self.sources:
            if source.feature_types and source.X is given["data"]:
                (whole,) = source.chunks(source.rows)
                return given | {"data": self.encoder.encode(whole.X)} | self.description(source, given)
        if not self.encoder.known or not categorical_labels(given["data"]):
            return given
        types = self.encoder.feature_types(given["feature_types"], split_qid(given["data"], self.ranking)[0].shape[1])
        return given | {"data": self.encoder.encode(given["data"], self.ranking), "feature_types": types}

    def description(self, source: Source, given: Keywords) -> Keywords:
        """Give the names and types of a source's features, where its chunks do not show them."""
        types = self.encoder.feature_types(given["feature_types"], source.columns)
        return {
            "feature_names": source.feature_names,
            "feature_types": source.feature_types if types is None else types,
        }

    def _read_evaluation_sets(self, found: dict[Hashable, _Set], train: Named) -> list[_Set]:
        """Read those that are not among the `found` yet, put them in the arguments, and list all distinct sets."""
        arguments, keys = self.arguments, []
        for at, item in enumerate(() if (given := arguments.get("eval_set")) is None else list(given)):
            if is_scan(item) and not columns_named(train["y"]):
                raise TypeError(f"eval_set[{at}] has no y. Pass a pair, such as ('valid.parquet', 'label').")
            X, y = (item, train["y"]) if is_scan(item) else (item, None) if is_batches(item) else item
            named = {"y": y} | evaluation_arguments(arguments, at)
            if columns_named(y) and named["qid"] is None and named["group"] is None and columns_named(train["qid"]):
                named["qid"] = train["qid"]
            keys.append(key := _key(X, named))
            if key not in found:
                found[key] = self._read(X, named, f"eval_set[{at}]")
        self.evaluated = [list(found).index(key) for key in keys]
        arguments["eval_set"] = None if given is None else [(found[key].X, found[key].y) for key in keys]
        for role, name in FOR_EVALUATION.items():
            if any(role in found[key].loaded for key in keys):
                items = [None] * len(keys) if arguments.get(name) is None else arguments[name]
                loaded = {at: found[key].loaded[role] for at, key in enumerate(keys) if role in found[key].loaded}
                arguments[name] = [loaded.get(at, value) for at, value in enumerate(items)]
        return list(found.values())

    def _read(self, X: Any, named: Named, name: str) -> _Set:
        """Read one set. Batches and files are put in the order of the training set's columns.

        So is a table beside them. Between whole tables, XGBoost's own error stands.
        """
        names = self._train and self._train[0]
        if named["y"] is None and is_batches(X):
            classes = isinstance(self._estimator, XGBClassifier) and name == "X"
            batches = BatchSource(X, name, ranking=self.ranking, classes=classes, names=names)
            return _Set(batches, batches.X, batches.y, {})
        if isinstance(X, list | tuple) and X and is_batches(X):
            raise TypeError(f"{name} is a list of batches, which carry their own targets. Leave y out.")
        source: Source | None
        if is_scan(X) and (columns_named(named["y"]) or not _may_be_xgboosts(X)):
            require_pyarrow()
            from safefit._boosting.data.scans import ScanSource

            budget = max(1, budget_in(HOST, self._limit) - self._kept_bytes)
            source = ScanSource(X, named, self._estimator, budget, self._train)
            X, given, self._kept_bytes = source.X, source.given, self._kept_bytes + source.kept_bytes
        else:
            X, given = split_named(X, named, name, self.ranking)
            table = in_native_byte_order(np.asarray(X) if isinstance(X, list | tuple) else X)
            if names and (self._reorder or given is not named):
                table = by_name(table, names + ["qid"] * (split_qid(table, self.ranking)[1] is not None), name)
            source = (
                TableSource(table, given["y"], self.ranking) if is_readable(table) and 0 not in table.shape else None
            )
            X = table if source else X
        return _Set(
            source, X, given["y"], {role: given[role] for role in FOR_EVALUATION if given[role] is not named[role]}
        )


def names_files(arguments: Keywords) -> bool:
    """Tell whether a call has files, or names of columns, which XGBoost's own `fit` does not know."""
    sets = arguments.get("eval_set")
    items = [(arguments["X"], arguments.get("y")), *(sets if isinstance(sets, list | tuple) else ())]
    parts = [part for item in items for part in (item[:2] if isinstance(item, list | tuple) else [item])]
    named = (arguments.get(role) for role in ("y", *FOR_EVALUATION))
    return any(isinstance(value, str) or is_scan(value) for value in (*parts, *named))


def _may_be_xgboosts(X: object) -> bool:
    """Tell a name of no file and of no table's format. Beside an array for y, XGBoost has its own error for it."""
    return isinstance(X, str) and not os.path.exists(X) and not X.lower().endswith(_TABLE_SUFFIXES)


def _key(X: object, named: Named) -> Hashable:
    """Make a key that is equal for sets which are the same. Weights in arrays do not make a table another one."""
    names = tuple(tuple(columns_named(value)) for value in named.values())
    return os.fspath(X) if isinstance(X, str | os.PathLike) else id(X), names, names[0] or id(named["y"])


def moved_to_host(item: object) -> Any:
    """Copy the GPU's arrays among the arguments of a fit to the host."""
    if isinstance(item, dict):
        return {name: moved_to_host(value) for name, value in item.items()}
    if isinstance(item, list | tuple) and any(hasattr(part, "shape") or isinstance(part, tuple) for part in item[:1]):
        return type(item)(map(moved_to_host, item))
    return on_host(item)
