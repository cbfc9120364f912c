"""Fitted models that hold safefit's estimators in each place where scikit-learn keeps one."""

from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import StackingClassifier
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler

import safefit
from tests.tables.files import SETTINGS, customers, in_pandas, parquet


def served_models(folder):
    """Map a name to a model, and to a table that it predicts from."""
    frame = customers(300)
    X, y = in_pandas(frame), frame.label
    numbers = X[["spend", "age"]]

    def trees(kind=safefit.XGBClassifier):
        return kind(**SETTINGS | {"n_estimators": 2, "memory_limit": "1G"})

    holders = {
        "Pipeline": make_pipeline(StandardScaler(), trees()),
        "search": GridSearchCV(
            Pipeline([("model", trees())]), {"model": [trees(), trees(safefit.XGBRFClassifier)]}, cv=2
        ),
        "calibrated": CalibratedClassifierCV(trees(), cv=2),
        "stacked": StackingClassifier([("trees", trees())], trees(), cv=2),
    }
    return {name: (model.fit(numbers, y), numbers) for name, model in holders.items()} | {
        "from a file": (trees().fit(parquet(frame, folder), "label"), X)
    }
