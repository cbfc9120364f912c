"""The data arguments of one `fit`."""

import math
from typing import Any

import numpy as np

from safefit._boosting.data.encoding import CategoryEncoder
from safefit._boosting.data.sources import BatchSource, Source, TableSource, is_readable, split_qid
from safefit._boosting.upstream import Keywords, XGBClassifier, XGBModel, XGBRanker
from safefit._tables.arrays import in_native_byte_order, is_batches, is_on_device, on_host
from safefit._tables.categories import categorical_labels, categories_of
from safefit._tables.frames import by_name, collected, names_of


class Datasets:
    """Finds the training and evaluation sets among the arguments, and puts stand-ins in the place of batches.

    Attributes:
        arguments: For XGBoost's `fit`.
        sources: The training set first. Empty if any set is of a kind that only XGBoost can read, such as CuPy's.
        evaluated: For each item of `eval_set`, which of the sources it is.
        pairs: The X and y that XGBoost gets for each distinct set, readable or not. The first has `targets` columns.
        device_bytes: What a copy of those that are on a GPU would take on the host.
        encoder: Of the categories, for all sets.
    """

    def __init__(self, estimator: XGBModel, arguments: Keywords) -> None:
        self.ranking, self._estimator = isinstance(estimator, XGBRanker), estimator
        X, y = arguments["X"], arguments.get("y")
        if y is None and not is_batches(X):
            raise ValueError(
                f"{type(estimator).__name__} requires y to be passed, but the target y is None. It may be left out "
                "only when X is a re-iterable of (X, y) batches."
            )
        train, (first, labels) = self._read(X, y, "X", None, False)
        features = split_qid(first, self.ranking)[0]
        categories = (train.categories if train else categories_of(features)) if estimator.enable_categorical else {}
        self.encoder = CategoryEncoder.of(features, categories, arguments.get("xgb_model"))
        self.arguments = arguments | {"X": first, "y": labels}

        pairs = [] if (given := arguments.get("eval_set")) is None else list(given)
        found, keys = {(id(X), id(y)): (train, (first, labels))}, []
        for at, (X, y) in enumerate((pair, None) if is_batches(pair) else pair for pair in pairs):
            keys.append(key := (id(X), id(y)))
            if key not in found:
                found[key] = self._read(X, y, f"eval_set[{at}]", names_of(features), isinstance(train, BatchSource))
        self.evaluated = [list(found).index(key) for key in keys]
        self.arguments["eval_set"] = None if given is None else [found[key][1] for key in keys]

        self.pairs = [pair for _, pair in found.values()]
        self.targets = train.targets if train else math.prod(np.shape(labels)[1:])
        self.device_bytes = sum(getattr(X, "nbytes", 8 * math.prod(X.shape)) for X, _ in self.pairs if is_on_device(X))
        readable = [source for source, _ in found.values() if source]
        self.sources = readable if len(readable) == len(found) else []
        self.streamed = any(isinstance(source, BatchSource) for source in readable)
        self.weighted = self.streamed or arguments.get("sample_weight") is not None
        if self.streamed and not self.sources:
            raise TypeError("Beside batches, every other set must be a NumPy or SciPy array, or a DataFrame.")
        for at, index in enumerate(self.evaluated if self.streamed else ()):
            if (columns := self.sources[index].columns) != (expected := self.sources[0].columns):
                raise ValueError(f"eval_set[{at}] has {columns} columns, but X has {expected}. Give both the same.")

    def encoded(self, given: Keywords) -> Keywords:
        """Encode the categories in the arguments of a matrix that XGBoost builds from a whole table."""
        if not self.encoder.known or not categorical_labels(given["data"]):
            return given
        types = self.encoder.feature_types(given["feature_types"], split_qid(given["data"], self.ranking)[0].shape[1])
        return given | {"data": self.encoder.encode(given["data"], self.ranking), "feature_types": types}

    def _read(
        self, X: Any, y: Any, name: str, names: list[str] | None, reorder: bool
    ) -> tuple[Source | None, tuple[Any, Any]]:
        """Make the source of one set, if it is readable, and the pair that XGBoost's `fit` gets for it.

        Args:
            names: The columns of the training set. Batches are put in their order, and a table is with `reorder`.
                Between whole tables, XGBoost's own error stands.
        """
        if y is None and is_batches(X):
            classes = isinstance(self._estimator, XGBClassifier) and name == "X"
            batches = BatchSource(X, name, ranking=self.ranking, classes=classes, names=names)
            return batches, (batches.X, batches.y)
        if isinstance(X, list | tuple) and X and is_batches(X):
            raise TypeError(f"{name} is a list of batches, which carry their own targets. Leave y out.")
        table = np.asarray(X) if isinstance(X, list | tuple) else X
        table = in_native_byte_order(collected(table) if self._estimator.enable_categorical else table)
        if reorder and names:
            table = by_name(table, names + ["qid"] * (split_qid(table, self.ranking)[1] is not None), name)
        if is_readable(table) and 0 not in table.shape:
            return TableSource(table, y, self.ranking), (table, y)
        return None, (X, y)


def moved_to_host(item: object) -> Any:
    """Copy the GPU's arrays among the arguments of a fit to the host."""
    if isinstance(item, dict):
        return {name: moved_to_host(value) for name, value in item.items()}
    if isinstance(item, list | tuple) and any(hasattr(part, "shape") or isinstance(part, tuple) for part in item[:1]):
        return type(item)(map(moved_to_host, item))
    return on_host(item)
