"""One kind of prediction by an estimator or a Booster: how it is made for a chunk, and what that costs."""

import copy
import functools
import json
import os
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.special
import xgboost

from safefit._boosting.boosters import with_own_booster
from safefit._boosting.upstream import Keywords, XGBModel, booster_of, names_accelerator
from safefit._core.memory.sizes import MIB
from safefit._tables.arrays import mapping_of, on_host
from safefit._tables.frames import library_of
from safefit._tables.slicing import Cost
from safefit._tables.values import is_sparse

METHODS = ("predict", "predict_proba", "margin", "contributions", "apply")

# XGBoost's buffer, the array that is made of it and the one before; and for probabilities, some temporaries.
_OUTPUT_BYTES, _PROBABILITY_BYTES = 14, 24
# A DMatrix holds 8 bytes a value, in an array that grows by doubling.
_MATRIX_BYTES = 16
# A frame's columns are made contiguous, and converted.
_FRAME_BYTES = 12
# Each thread spreads this many rows over all columns, unless it is given a sparse DMatrix.
_BLOCK_ROWS, _NEGLIGIBLE_BLOCKS = 64, 2 * MIB
# The heap of the thread that predicts keeps what it has freed, and a chunk of this many results is long enough.
_MOST_VALUES = 2**18


class Predictor:
    """Predicts from chunks that have the model's columns, in its order.

    Args:
        method: One of `METHODS`.
        call: The estimator's method, as a function, if it is not to be looked up.
        options: Its keyword arguments.
        budget: If there is one, very wide sparse rows are spread out by only as many threads as it allows.
    """

    def __init__(
        self,
        model: XGBModel | xgboost.Booster,
        method: str,
        call: Callable[..., np.ndarray] | None = None,
        options: Keywords | None = None,
        budget: int | None = None,
    ) -> None:
        if method not in METHODS:
            raise ValueError(
                f"method={method!r} is not known. Use None, or one of {', '.join(map(repr, METHODS[1:]))}."
            )
        self.model, self._method, self._call, self._options = model, method, call, options or {}
        self._is_native = isinstance(model, xgboost.Booster) or method in ("contributions", "apply")
        self.booster = booster = booster_of(model)
        self.names = None if booster.feature_names is None else list(booster.feature_names)
        self.columns, learner = booster.num_features(), json.loads(booster.save_config())["learner"]
        self._objective, self._is_linear = (
            learner["objective"]["name"],
            learner["gradient_booster"]["name"] == "gblinear",
        )
        self.is_on_host = not names_accelerator(learner["generic_param"]["device"])
        self._threads = max(0, int(learner["generic_param"]["nthread"])) or os.cpu_count() or 1
        affordable = self._threads if budget is None else budget // (8 * max(1, self.columns))
        self._sparse_threads = max(1, min(self._threads, affordable))
        self._outputs = max(int(learner["learner_model_param"][name]) for name in ("num_class", "num_target"))
        if method == "contributions":
            self._outputs *= self.columns + 1
        elif method == "apply" and not self._is_linear:
            trees = learner["gradient_booster"].get("gbtree", learner["gradient_booster"])["gbtree_model_param"]
            self._outputs = max(1, int(trees["num_trees"]))
        elif method == "predict_proba" and not self._has_probabilities():
            raise ValueError(
                f"method='predict_proba' needs a classifier, and this {type(model).__name__} has the objective "
                f"{self._objective!r}. Leave method out, or use 'margin'."
            )

    def __call__(self, X: Any, base_margin: Any = None) -> np.ndarray:
        model, method, options = self.model, self._method, self._options
        is_narrowed = (is_sparse(X) or isinstance(X, xgboost.DMatrix)) and self._sparse_threads < self._threads
        model = self._twin if is_narrowed or self._is_linear else model
        options = options if base_margin is None else options | {"base_margin": base_margin}
        if self._is_native:
            return self._natively(model, X, options)
        if self.needs_matrix(X):
            model = copy.copy(model)
            model.__dict__.update(_can_use_inplace_predict=lambda: False)
            options = options | ({"validate_features": False} if self.names and not library_of(X) else {})
        call = self._call or getattr(type(model), "predict" if method == "margin" else method)
        return np.asarray(call(model, X, **options | ({"output_margin": True} if method == "margin" else {})))

    def prepared(self, X: Any) -> Any:
        """Build the chunk's DMatrix, if it needs one. The heap of the thread that predicts would keep its memory."""
        if isinstance(X, xgboost.DMatrix) or not (self._is_native and self.needs_matrix(X)):
            return X
        given = {
            name: getattr(self.model, name) for name in ("missing", "feature_types") if isinstance(self.model, XGBModel)
        }
        return xgboost.DMatrix(X, enable_categorical=True, nthread=self._threads, **given)

    def empty(self) -> np.ndarray:
        """Make the result for no rows, which XGBoost would give in another shape."""
        return self(np.zeros((1, self.columns), np.float32))[:0]

    @property
    def is_customised(self) -> bool:
        """Whether a subclass predicts in a way of its own, for which it may need the frame as it was given."""
        methods = [getattr(type(self.model), name, xgboost.Booster.predict) for name in ("predict", "predict_proba")]
        return self._call is None and any(not each.__module__.startswith("xgboost.") for each in methods)

    @property
    def result_bytes(self) -> int:
        """What the result for one row takes on its way out."""
        return 16 + self._outputs * (_PROBABILITY_BYTES if self._method == "predict_proba" else _OUTPUT_BYTES)

    def cost(self, X: Any) -> Cost:
        """Size the work for chunks of a table like this one."""
        row = self.result_bytes
        matrix, most = (
            _MATRIX_BYTES * self.needs_matrix(X),
            max(_BLOCK_ROWS * self._threads, _MOST_VALUES // self._outputs),
        )
        if is_sparse(X):  # A matrix that is not very sparse is spread in blocks too.
            spread = 4 * self.columns * self._sparse_threads * (1 if matrix else _BLOCK_ROWS)
            return Cost(row + 24, 2 * (X.dtype.itemsize + 8) + 3 * matrix, spread, most)
        if isinstance(X, xgboost.DMatrix):  # A slice of it is a copy.
            values = X.num_nonmissing() // max(1, X.num_row()) + 1
            return Cost(row + 64 + 3 * matrix * values, 0, 4 * self.columns * self._sparse_threads, most)
        value = _FRAME_BYTES
        if isinstance(X, np.ndarray):
            is_native = X.dtype.isnative and X.dtype.kind in "iuf" and X.dtype != np.float16 and X.flags.aligned
            value = 4 + 8 * (not is_native) + X.itemsize * (mapping_of(X) is not None)
        return Cost(row + self.columns * (value + matrix), most_rows=most)

    @functools.cached_property
    def _twin(self) -> XGBModel | xgboost.Booster:
        """A copy with fewer threads, if need be. A linear model needs one since it keeps its last result for good."""
        twin = with_own_booster(self.model) if isinstance(self.model, XGBModel) else self.model.copy()
        booster_of(twin).set_param({"nthread": self._sparse_threads})
        return twin

    def _has_probabilities(self) -> bool:
        if isinstance(self.model, XGBModel):
            return hasattr(self.model, "predict_proba")
        return self._objective in ("binary:logistic", "reg:logistic", "multi:softprob", "multi:softmax")

    def needs_matrix(self, X: Any) -> bool:
        is_wide = is_sparse(X) and 4 * self.columns * _BLOCK_ROWS * self._threads > _NEGLIGIBLE_BLOCKS
        return (
            is_wide or isinstance(X, xgboost.DMatrix) or self._is_linear or self._method in ("contributions", "apply")
        )

    def _natively(self, model: XGBModel | xgboost.Booster, X: Any, options: Keywords) -> np.ndarray:
        booster, method = booster_of(model), self._method
        is_softmax = method == "predict_proba" and self._objective == "multi:softmax"
        margin = method == "margin" or is_softmax
        if self.needs_matrix(X):
            matrix = self.prepared(X)
            asked: Keywords = {"pred_contribs": method == "contributions", "pred_leaf": method == "apply"}
            if isinstance(model, XGBModel):  # It stops at the best round, as its `predict` does.
                asked["iteration_range"] = model._get_iteration_range(options.get("iteration_range"))
            is_named = matrix.feature_names is not None
            values = booster.predict(matrix, output_margin=margin, validate_features=is_named, **asked)
        else:
            values = on_host(booster.inplace_predict(X, predict_type="margin" if margin else "value"))
        if is_softmax:
            return scipy.special.softmax(values, axis=1)
        return np.column_stack([1 - values, values]) if method == "predict_proba" and values.ndim == 1 else values
