"""The transformers of a fitted scikit-learn Pipeline, applied to one chunk at a time."""

import itertools
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from safefit._core.memory.sizes import MIB
from safefit._tables.arrays import rows_of
from safefit._tables.categories import categorical_labels, levels_of
from safefit._tables.frames import library_of
from safefit._tables.slicing import Cost, length_of
from safefit._tables.values import columns_of, is_sparse, size_of

# Enough to see a step's cost for each row, and whether its rows depend on each other.
SAMPLE_ROWS = 256
# A step validates a copy of its input, and stacks its result from parts.
_COPIES = 3
# A string as a Python object, and the pointers to it.
_OBJECT_BYTES = 80
# It comes out of what a budget leaves beside the chunks.
_WORKING_SHARE = 16


def taken_apart(model: Any) -> tuple[list[Any], Any]:
    """List the transformers of nested Pipelines and fitted searches, and give the model at their end."""
    if (module := sys.modules.get("sklearn.pipeline")) and isinstance(model, module.Pipeline):
        *firsts, last = (step for _, step in model.steps)
        transformers, final = taken_apart(last)
        # "passthrough" and the samplers of imbalanced-learn do nothing at prediction.
        return [*(step for step in firsts if hasattr(step, "transform")), *transformers], final
    best = getattr(model, "__dict__", {}).get("best_estimator_")
    return ([], model) if best is None else taken_apart(best)


class Transformers:
    """The steps before a model.

    Attributes:
        names: The columns that the first was fitted on, if it knows.
    """

    def __init__(self, steps: Sequence[Any], budget: int) -> None:
        self._steps, self._working_memory = steps, budget // _WORKING_SHARE
        names = getattr(steps[0], "feature_names_in_", None)
        self.names: list[str] | None = None if names is None else list(names)

    def __call__(self, X: Any) -> Any:
        return deque(self._stages(X), maxlen=1)[0]

    def columns_among(self, offered: Sequence[Any]) -> list[str] | None:
        """Choose the columns to read. A ColumnTransformer does without those that it drops, and names the others."""
        is_lenient = self.names and hasattr(self._steps[0], "transformers_")
        return [name for name in self.names or () if name in offered] if is_lenient else self.names

    def cost(self, sample: Any, final: Callable[[Any], Cost]) -> Cost:
        """Size the steps and the model after them from a few rows, and try whether a chunk gives the same values."""
        rows, stages = length_of(sample), [sample, *self._stages(sample)]
        sizes, last = [_bytes_of(stage) for stage in stages], final(stages[-1])
        widest = max(_COPIES * (given + made) for given, made in itertools.pairwise(sizes))
        row = (sizes[0] + widest + last.of(stages[-1]) - last.fixed) // rows + 1
        is_alike = rows < 2 or _are_close(rows_of(stages[-1], rows // 2, rows), self(rows_of(sample, rows // 2, rows)))
        reason = "" if is_alike else "A step of the Pipeline makes rows depend on others, so it needs them all at once."
        return Cost(row, 0, last.fixed, last.most_rows, reason)

    def _stages(self, X: Any) -> Iterator[Any]:
        from sklearn import config_context

        rows = length_of(X)
        for step in self._steps:
            with config_context(working_memory=self._working_memory / MIB):  # For distances to the training set.
                X = step.transform(X)
            if length_of(X) != rows:
                raise ValueError(f"The Pipeline's {type(step).__name__} made {length_of(X):,} rows out of {rows:,}.")
            yield X.tocsr() if is_sparse(X) else X


def _bytes_of(table: Any) -> int:
    if is_sparse(table) or library_of(table):
        return size_of(table) + _OBJECT_BYTES * len(categorical_labels(table, text=True)) * length_of(table)
    values = np.asarray(table)
    return values.nbytes + (sum(map(sys.getsizeof, values.flat)) if values.dtype == object else 0)


def _are_close(first: Any, second: Any) -> bool:
    if np.shape(first) != np.shape(second):
        return False
    if is_sparse(first) and is_sparse(second):
        first, second = first.sorted_indices(), second.sorted_indices()
        return np.array_equal(first.indices, second.indices) and _are_close(first.data, second.data)
    if library_of(first):
        levels = {label: levels_of(first, label) for label in categorical_labels(first, text=True)}
        first, second = (np.array(list(columns_of(frame, levels))) for frame in (first, second))
    first, second = (np.asarray(each.toarray() if is_sparse(each) else each, np.float64) for each in (first, second))
    return bool(np.allclose(first, second, rtol=1e-4, atol=1e-6, equal_nan=True))
