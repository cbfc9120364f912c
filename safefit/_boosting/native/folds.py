"""The folds of a cross-validation: the rows that XGBoost's `cv` would choose, sliced only when they are needed."""

from typing import Any

import numpy as np
from xgboost import DMatrix

from safefit._core.memory.host import HOST


class Folds:
    """The arguments are those of `xgboost.cv`. Like that, it seeds NumPy's global generator, and shuffles with it.

    Attributes:
        shares: The largest training set and the largest test set, as shares of the matrix's rows.
    """

    def __init__(self, matrix: DMatrix, nfold: int, stratified: bool, folds: Any, seed: int, shuffle: bool) -> None:
        self._matrix, self._queries = matrix, None
        self._train: list[Any] | None = None  # Unless they are given, the others' test rows, in their order.
        np.random.seed(seed)
        self._is_sorted = folds is None and stratified is not False
        if folds is not None:
            labels = matrix.get_label()
            pairs = list(folds.split(X=labels, y=labels) if hasattr(folds, "split") else folds)
            self._train, self._test = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
        elif self._is_sorted:
            from sklearn.model_selection import StratifiedKFold

            labels, splitter = matrix.get_label(), StratifiedKFold(nfold, shuffle=True, random_state=seed)
            self._test = [test.astype(np.int32) for _, test in splitter.split(labels, labels)]
        else:
            if len(starts := matrix.get_uint_info("group_ptr")) > 1:
                self._queries = starts.astype(np.int64)
            count = matrix.num_row() if self._queries is None else len(starts) - 1
            order = np.random.permutation(count) if shuffle is True else np.arange(count)
            self._test = np.array_split(order.astype(np.int32), nfold)
        if len(self) < 2 - (folds is not None):
            raise ValueError("There are too few folds. Pass nfold=2 or more, or `folds` with a (train, test) pair.")
        tests = [len(each) if self._queries is None else int(np.diff(self._queries)[each].sum()) for each in self._test]
        most = max(map(len, self._train)) if self._train else sum(tests) - min(tests)
        self.shares = [count / max(1, matrix.num_row()) for count in (most, max(tests))]

    def __len__(self) -> int:
        return len(self._test)

    def matrices(self, fold: int) -> tuple[DMatrix, DMatrix]:
        """Slice the training set and the test set of one fold."""
        train = self._train[fold] if self._train else np.concatenate([*self._test[:fold], *self._test[fold + 1 :]])
        return self._slice(np.sort(train) if self._is_sorted else train), self._slice(self._test[fold])

    def _slice(self, chosen: Any) -> DMatrix:
        if self._queries is None:
            matrix = self._matrix.slice(chosen)
        else:
            sizes = np.diff(self._queries)[chosen]
            rows = np.arange(sizes.sum()) + np.repeat(self._queries[chosen] - (np.cumsum(sizes) - sizes), sizes)
            matrix = self._matrix.slice(rows, allow_groups=True)
            matrix.set_group(sizes)
        HOST.trim()  # It grew by doubling, and left holes as large as itself.
        return matrix
