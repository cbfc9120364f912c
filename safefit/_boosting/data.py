"""The data arguments of one `fit`."""

from typing import Any

import numpy as np

from safefit._boosting import tables, upstream
from safefit._boosting.coding import Coding
from safefit._boosting.sources import Batches, Source, Table, is_batches
from safefit._tables.categories import categorical_labels, categories_of
from safefit._tables.frames import by_name, collected, names_of


class Data:
    """Finds the training and evaluation sets among the arguments, and puts stand-ins in the place of batches.

    Attributes:
        arguments: For XGBoost's `fit`.
        sources: The training set first. Empty if any set is of a kind that only XGBoost can read, such as CuPy's.
        order: For X and for each item of `eval_set`, which of the sources it is.
        coding: Of the categories, for all sets.
    """

    def __init__(self, estimator: Any, arguments: dict[str, Any]) -> None:
        self.ranking = isinstance(estimator, upstream.XGBRanker)
        self._classes = isinstance(estimator, upstream.XGBClassifier)
        self._has_categories = estimator.enable_categorical
        self._known: dict[tuple[int, int], Source | None] = {}
        self.arguments = dict(arguments)
        self.order: list[int] = []
        X, y = arguments["X"], arguments.get("y")
        if y is None and not is_batches(X):
            raise ValueError(
                f"{type(estimator).__name__} requires y to be passed, but the target y is None. It may be left out "
                "only when X is a re-iterable of (X, y) batches."
            )
        self._names: list[str] | None = None
        self._trains_on_batches = False
        self.arguments["X"], self.arguments["y"] = self._take(X, y, "X")
        train, features = self._known[id(X), id(y)], self._features_of(self.arguments["X"])
        self._names, self._trains_on_batches = names_of(features), isinstance(train, Batches)
        categories = categories_of(features) if train is None else train.categories
        self.coding = Coding.of(features, categories if self._has_categories else {}, arguments.get("xgb_model"))
        if arguments.get("eval_set") is not None:
            pairs = [(item, None) if is_batches(item) else item for item in arguments["eval_set"]]
            self.arguments["eval_set"] = [self._take(X, y, f"eval_set[{at}]") for at, (X, y) in enumerate(pairs)]
        self.sources = [source for source in self._known.values() if source is not None]
        self.streamed = any(isinstance(source, Batches) for source in self.sources)
        if len(self.sources) < len(self._known):
            if self.streamed:
                raise TypeError("Beside batches, every other set must be a NumPy or SciPy array, or a DataFrame.")
            self.sources = []
        for at, index in enumerate(self.order[1:] if self.streamed else ()):
            if (found := self.sources[index].columns) != (expected := self.sources[0].columns):
                raise ValueError(f"eval_set[{at}] has {found} columns, but X has {expected}. Give both the same.")

    @property
    def weighted(self) -> bool:
        return self.streamed or self.arguments.get("sample_weight") is not None

    def index_of(self, X: Any) -> int:
        return next(index for index, source in enumerate(self.sources) if source.X is X)

    def whole(self, given: dict[str, Any]) -> dict[str, Any]:
        """The arguments of a matrix that XGBoost builds from a whole table, with its categories coded."""
        if not self.coding.known or not categorical_labels(given["data"]):
            return given
        types = self.coding.feature_types(given["feature_types"], self._features_of(given["data"]).shape[1])
        return given | {"data": self.coding.table(given["data"], self.ranking), "feature_types": types}

    def _features_of(self, X: Any) -> Any:
        return tables.split_qid(X)[0] if self.ranking else X

    def _take(self, X: Any, y: Any, name: str) -> tuple[Any, Any]:
        if (key := (id(X), id(y))) not in self._known:
            self._known[key] = self._source_of(X, y, name)
        source = self._known[key]
        self.order.append(list(self._known).index(key))
        return (X, y) if source is None else (source.X, source.y)

    def _source_of(self, X: Any, y: Any, name: str) -> Source | None:
        if y is None and is_batches(X):
            return Batches(X, name, self.ranking, self._classes and name == "X", self._names)
        if isinstance(X, list | tuple):
            if X and is_batches(X):
                raise TypeError(f"{name} is a list of batches, which carry their own targets. Leave y out.")
            X = np.asarray(X)
        X = tables.in_native_byte_order(collected(X) if self._has_categories else X)
        if self._trains_on_batches and self._names:  # Between whole tables, XGBoost's own error stands.
            has_queries = self._features_of(X) is not X
            X = by_name(X, self._names + ["qid"] * has_queries, name)
        return Table(X, y, self.ranking) if tables.is_readable(X) and 0 not in X.shape else None


def moved_to_host(item: Any) -> Any:
    """The arguments of a fit, without the GPU's arrays."""
    if isinstance(item, dict):
        return {name: moved_to_host(value) for name, value in item.items()}
    if isinstance(item, list | tuple) and any(hasattr(part, "shape") or isinstance(part, tuple) for part in item[:1]):
        return type(item)(map(moved_to_host, item))
    return tables.on_host(item)
