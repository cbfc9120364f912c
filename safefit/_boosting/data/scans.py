"""Training or evaluation data in files, in a dataset or in a lazy query."""

import weakref
from collections.abc import Iterator, Mapping
from importlib.util import find_spec

import numpy as np
import pyarrow as pa

from safefit._boosting.data.named import Named, columns_named, weights_of_queries
from safefit._boosting.data.sources import Chunk, TableSource
from safefit._boosting.upstream import Keywords, XGBModel, XGBRanker, tree_method
from safefit._core.errors import MemoryBudgetError
from safefit._core.memory.host import HOST
from safefit._core.memory.sizes import MIB
from safefit._tables.categories import Levels, as_list, categories_of
from safefit._tables.frames import Frame, Label, collected
from safefit._tables.scans import numbers
from safefit._tables.scans.base import Scan, is_text, release_pool
from safefit._tables.scans.opening import open_scan
from safefit._tables.scans.spill import most_reading_bytes, overrun, within

# What a paged fit holds for a row, with room to spare, for a refusal that has to come before the plan.
_ROW_BYTES = 96
# The most that the readers' allocators and code were seen to keep. More than that is the work of other threads.
_MOST_KEPT = 128 * MIB


class ScanSource(TableSource):
    """A table that stays where it is. One pass loads the columns that arguments name, and finds the categories.

    `X` stands in for it where XGBoost's `fit` wants to look at the data.

    Args:
        named: The arguments that have a value for each row, as arrays or as the names of columns.
        train: For an evaluation set, the training set's names and categories.

    Attributes:
        given: `named`, with arrays for the names.
    """

    qid = None

    def __init__(
        self,
        source: object,
        named: Named,
        estimator: XGBModel,
        budget: int,
        train: tuple[list[str] | None, Mapping[Label, Levels]] | None = None,
    ) -> None:
        start, scan, self._budget = HOST.used(), open_scan(source), budget
        if isinstance(estimator, XGBRanker) and named["qid"] is None and "qid" in scan.types:
            named = named | {"qid": "qid"}
        wanted = {role: columns for role, value in named.items() if (columns := columns_named(value))}
        extras = list(dict.fromkeys(column for columns in wanted.values() for column in columns))
        self._features = (train and train[0]) or scan.columns_without(extras)
        scan.require(columns := list(dict.fromkeys([*extras, *self._features])))
        inherited = train[1] if train and train[0] else None
        categorical = _categorical(scan, self._features, bool(estimator.enable_categorical), inherited)
        for role, names in wanted.items():
            if texts := [name for name in names if not numbers.is_number(numbers.values_type(scan.types[name]))]:
                raise numbers.wrong_type(scan, texts[0], f"but {role} must be numbers. Encode it, counting from 0.")
        self.most_held = most_reading_bytes(scan, self._features)
        self._scan = scan = within(scan, columns, budget)
        self.rows, self.columns, self.warning = scan.count_rows(), len(self._features), overrun(scan, budget)
        if not self.rows:
            raise ValueError(f"{scan.name} has no rows.")
        if 8 * len(extras) * self.rows > budget // 2:
            needed = (_ROW_BYTES + 32 * len(extras)) * self.rows + _MOST_KEPT
            raise MemoryBudgetError(needed, budget, "Use fewer rows, or raise memory_limit.")

        loaded, levels, with_nulls = self._first_pass(wanted, categorical)
        # A column with no value at all is like any other that is all missing.
        self._levels = {name: found or (inherited or {}).get(name, []) for name, found in levels.items()}
        self.given: Named = {role: loaded.get(role, collected(value)) for role, value in named.items()}
        self._check(named, estimator)
        self.y, self.targets = self.given["y"], int(np.prod(np.shape(self.given["y"])[1:]))
        self.X = self._with_levels(np.zeros((1, self.columns), np.float32))
        self.categories = categories_of(self.X)
        self.feature_names = None if train and not train[0] else self._features
        self.feature_types = [
            "c" if name in self.categories else "float" if name in with_nulls else _feature_type(scan.types[name])
            for name in self._features
        ]
        self.size = 4 * self.rows * (self.columns + 2 * len(self.categories))
        self.held_bytes = scan.reading_bytes(self._features, budget)
        self.whole_bytes = None if tree_method(estimator) == "hist" else self.size + self.held_bytes
        weakref.finalize(self, release_pool)
        release_pool()
        HOST.trim()
        arrays = sum(values.nbytes for values in loaded.values())
        self.kept_bytes = max(arrays, min(HOST.used() - start, arrays + _MOST_KEPT))

    @property
    def name(self) -> str:
        return self._scan.name

    def chunks(self, rows: int) -> Iterator[Chunk]:
        for values in numbers.matrices(self._scan, self._features, self._levels, rows, self._budget):
            yield Chunk(self._with_levels(values))

    def _with_levels(self, values: np.ndarray) -> Frame:
        """Make a frame of a chunk that has categories, since only a frame tells XGBoost their names."""
        if not (levels := {name: known for name, known in self._levels.items() if len(known)}):
            return values
        columns = dict(zip(self._features, values.T, strict=True))
        codes = {name: np.nan_to_num(columns[name], nan=-1).astype(np.int32) for name in levels}
        # Plain XGBoost compares non-ASCII names as one library gives them, and most models are served pandas.
        if find_spec("pandas"):
            import pandas as pd

            coded = {name: pd.Categorical.from_codes(codes[name], levels[name]) for name in levels}
            return pd.DataFrame(columns | coded, copy=False)
        indices = {name: pa.array(each, mask=each < 0) for name, each in codes.items()}
        coded = {name: pa.DictionaryArray.from_arrays(indices[name], as_list(levels[name])) for name in levels}
        return pa.table(columns | coded)

    def _first_pass(
        self, wanted: Mapping[str, list[str]], categorical: list[str]
    ) -> tuple[Keywords, dict[str, Levels], set[str]]:
        """Load the named columns, find the levels, and note the integers that pandas would read as floats."""
        scan, start, with_nulls = self._scan, 0, set[str]()
        collectors = {name: numbers.LevelCollector(scan, name, self._budget) for name in categorical}
        whole = [name for name in self._features if _feature_type(scan.types[name]) != "float"]
        loaded = {
            role: np.empty((self.rows, len(names)), np.float64 if role == "qid" else np.float32)
            for role, names in wanted.items()
        }
        columns = list(dict.fromkeys([*(name for names in wanted.values() for name in names), *categorical, *whole]))
        for origin, batch in scan.batches(columns, scan.batch_rows(columns, self._budget)) if columns else ():
            for role, names in wanted.items():
                for at, name in enumerate(names):
                    if np.isnan(values := numbers.numbers_of(batch[name])).any():
                        raise ValueError(
                            f"The column {name!r} of {origin} has nulls, and {role} may have none. Drop those rows."
                        )
                    loaded[role][start : start + len(batch), at] = values
            for name, collector in collectors.items():
                collector.add(batch[name])
            with_nulls.update(name for name in whole if batch[name].null_count)
            start += len(batch)
        arrays = {role: values[:, 0] if values.shape[1] == 1 else values for role, values in loaded.items()}
        return arrays, {name: collector.levels() for name, collector in collectors.items()}, with_nulls

    def _check(self, named: Named, estimator: XGBModel) -> None:
        given = self.given
        if (count := np.shape(given["y"])[:1]) != (self.rows,):
            raise ValueError(f"{self.name} has {self.rows:,} rows, but y has shape {count}. Pass the name of a column.")
        if columns_named(named["qid"]) and (given["qid"][1:] < given["qid"][:-1]).any():
            raise ValueError(f"{self.name} must be sorted by the column {named['qid']!r}, which names its queries.")
        if isinstance(estimator, XGBRanker) and columns_named(named["sample_weight"]):
            given["sample_weight"] = weights_of_queries(given, named["sample_weight"], self.name)


def _categorical(scan: Scan, features: list[str], enabled: bool, inherited: Mapping[Label, Levels] | None) -> list[str]:
    """Choose the columns that become categories, and refuse those that XGBoost cannot take."""
    if not features:
        raise ValueError(f"{scan.name} has no column left to learn from.")
    for name in features:
        kind = scan.types[name]
        if any(sign in name for sign in "[]<"):
            raise ValueError(f"XGBoost takes no [, ] or < in a name. Rename the column {name!r} of {scan.name}.")
        if numbers.is_category(kind) and not enabled:
            raise numbers.wrong_type(scan, name, "so it needs enable_categorical=True. Pass that, or leave it out.")
        require_like(scan, name, inherited is not None, (inherited or {}).get(name))
    return [name for name in features if name in (inherited or ()) or numbers.is_category(scan.types[name])]


def require_like(scan: Scan, name: str, is_trained: bool, levels: Levels | None) -> None:
    """Raise ValueError unless XGBoost can take a column, and it holds the kind of values that a training set had."""
    kind = numbers.values_type(scan.types[name])
    if not (is_text(kind) or numbers.is_number(kind)):
        remedy = "which XGBoost cannot take. Cast it to numbers or to text, or leave it out."
        raise numbers.wrong_type(scan, name, remedy)
    was_text = levels is not None and any(isinstance(level, str) for level in as_list(levels)[:1])
    if is_trained and was_text != is_text(kind) and not pa.types.is_null(kind):
        held = "text" if was_text else "numbers"
        raise numbers.wrong_type(scan, name, f"but the model knows it as {held}. Give it its type of training.")


def _feature_type(kind: pa.DataType) -> str:
    return "i" if pa.types.is_boolean(kind) else "int" if pa.types.is_integer(kind) else "float"
