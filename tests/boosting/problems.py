import numpy as np
import pytest
import xgboost

import safefit
from safefit._boosting.planning import routes
from tests.support.versions import has

SMALL = {"n_estimators": 4, "n_jobs": 1, "random_state": 0}


def table(rows=3000, columns=6, seed=0):
    random = np.random.default_rng(seed)
    X = random.normal(size=(rows, columns))
    return X, X[:, 0] * X[:, 1] + np.sin(X[:, 2]) + random.normal(size=rows)


def batches_of(*columns, size=700):
    return [tuple(column[start : start + size] for column in columns) for start in range(0, len(columns[1]), size)]


def force(monkeypatch, matrix, chunk_bytes=20_000):
    """Take this route, whatever the budget. Real budgets reach it only with far more data."""
    if matrix == "pages" and not has(xgboost="3.0"):
        pytest.skip("paging needs XGBoost 3.0")
    route = routes.Route(matrix, None, chunk_bytes)
    monkeypatch.setattr(routes, "_routes", lambda *_: [route])
    monkeypatch.setattr("safefit._boosting.planning.ladder.Ladder._is_plainly_inside", lambda _: False)


def assert_same_trees(ours, theirs):
    assert ours.get_booster().get_dump(with_stats=True) == theirs.get_booster().get_dump(with_stats=True)


def strategy(model):
    return safefit.report(model).strategy


class Failing(xgboost.callback.TrainingCallback):
    """Runs out of memory in the second round of each attempt on a GPU, or of the first `times`."""

    def __init__(self, monkeypatch, message, times=None):
        self.epochs, attempts = [], []
        self.attempts = lambda: attempts
        self.fail = lambda: len(attempts) <= times if times else attempts[-1]["device"] == "cuda"
        self.message, train = message, xgboost.sklearn.train
        monkeypatch.setattr(xgboost.sklearn, "train", lambda p, *a, **k: attempts.append(p) or train(p, *a, **k))

    def after_iteration(self, model, epoch, evals_log):
        self.epochs.append(epoch)
        if epoch == 1 and self.fail():
            raise xgboost.core.XGBoostError(self.message)
