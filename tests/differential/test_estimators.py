import copy
import inspect
import random

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xgboost
from xgboost.callback import EarlyStopping, LearningRateScheduler

import safefit
from tests.differential.calls import compare, drawn, seeds_for

NAMES = ["XGBClassifier", "XGBRegressor", "XGBRanker", "XGBRFClassifier", "XGBRFRegressor"]
_random = np.random.default_rng(0)
X = _random.normal(size=(60, 4))
y = (X[:, 0] + _random.normal(size=60) > 0).astype(int)
FRAME = pd.DataFrame(X, columns=list("abcd"))


def squared(labels, margins):
    return margins - labels.reshape(margins.shape), np.ones_like(margins)


def mean_gap(labels, predictions):
    return float(abs(labels.mean() - predictions.mean()))


PARAMETERS = {
    "max_depth": [0, 1, 3, np.int64(2), "2"],
    "max_leaves": [0, 3],
    "max_bin": [2, 16],
    "grow_policy": ["depthwise", "lossguide"],
    "learning_rate": [0.1, 1],
    "n_estimators": [0, 1, np.int32(2)],
    "verbosity": [0, 1],
    "objective": ["binary:logitraw", "reg:absoluteerror", "rank:pairwise", squared],
    "booster": ["gbtree", "dart", "gblinear"],
    "tree_method": ["hist", "approx", "exact"],
    "n_jobs": [1],
    "gamma": [0.5],
    "min_child_weight": [0, 2.5],
    "max_delta_step": [0.2],
    "subsample": [0.6],
    "sampling_method": ["uniform"],
    "colsample_bytree": [0.6],
    "colsample_bylevel": [0.6],
    "colsample_bynode": [0.6],
    "reg_alpha": [0.3],
    "reg_lambda": [0, 4],
    "scale_pos_weight": [2],
    "base_score": [0.4],
    "random_state": [3, np.random.RandomState(1), np.random.default_rng(1)],
    "missing": [0, X[0, 0]],
    "num_parallel_tree": [2],
    "monotone_constraints": ["(1,0,0,-1)", (1, 0, 0, 0)],
    "interaction_constraints": ["[[0, 1], [2, 3]]"],
    "importance_type": ["weight"],
    "device": ["cpu"],
    "validate_parameters": [True, False],
    "enable_categorical": [True],
    "feature_types": [["q"] * 4],
    "feature_weights": [np.arange(1.0, 5)],
    "max_cat_to_onehot": [2],
    "max_cat_threshold": [4],
    "multi_strategy": ["one_output_per_tree", "multi_output_tree"],
    "eval_metric": ["mae", ["rmse", "auc"], mean_gap],
    "early_stopping_rounds": [1],
    "callbacks": [[], [LearningRateScheduler([0.5, 0.1, 0.9])], (EarlyStopping(rounds=1),)],
}
ARGUMENTS = {
    "X": [X.tolist(), FRAME, np.asfortranarray(X), X[::-1], X > 0, X.astype(object), scipy.sparse.csc_matrix(X)],
    "y": [y.tolist(), pd.Series(y), y[:, None], y > 0, np.arange(60) % 3, np.c_[y, 1 - y]],
    "sample_weight": [1 + abs(X[:, 0]), [2] * 60],
    "base_margin": [X[:, 1]],
    "eval_set": [[], [(X, y)], [(-X, y), [X, y]], ((-X, y),)],
    "verbose": [False, 2, None],
    "xgb_model": [xgboost.XGBRegressor(n_estimators=2, n_jobs=1, base_score=0.5).fit(X, y)],
    "sample_weight_eval_set": [[1 + y]],
    "base_margin_eval_set": [[X[:, 1]]],
    "feature_weights": [np.arange(1.0, 5)],
}
QUERIES = [{"qid": np.arange(60) // 10}, {"group": [20, 40]}]
BAD_PARAMETERS = {
    "max_depth": [-1, "deep", 2.5],
    "max_bin": [0, 1, -4, "many"],
    "max_leaves": [-1],
    "n_estimators": [-1, 2.0, "3"],
    "n_jobs": ["all"],
    "objective": ["reg:nothing", 3],
    "booster": ["oak"],
    "tree_method": ["guess"],
    "device": ["abacus", 0],
    "missing": [None, "NA"],
    "subsample": [2],
    "num_parallel_tree": [0, -1],
    "num_class": [-1],
    "eval_metric": [3, "nothing"],
    "callbacks": [[print], [None], 3, EarlyStopping(rounds=1)],
    "early_stopping_rounds": ["soon"],
    "random_state": ["seed"],
    "feature_types": [["q"]],
}
BAD_ARGUMENTS = {
    "X": [None, 3, "no.file", {"a": X[:, 0]}, X[:, 0], X[:9], X[:0], X[:, :0], X[..., None], X.astype(str), X * np.inf],
    "y": [None, 1, y[:9], y[:0], y + 5, y * np.nan, np.where(y, "a", "b"), {"a": 1}],
    "sample_weight": [-np.ones(60), np.ones(7), "balanced"],
    "base_margin": [np.ones(7)],
    "eval_set": [(X, y), [X], [(X,)], [(X, y, y)], [(X[:, :2], y)], [(X, y[:9])], [(X, None)], 3],
    "xgb_model": ["no.file", 3],
    "early_stopping_rounds": [3],
}
BAD_ARGUMENTS["X"] += [X + 1j, FRAME.assign(a="word"), FRAME.assign(a=pd.Timestamp(0)), [[1, 2], [3]]]
BAD = {("parameter", name): bad for name, bad in BAD_PARAMETERS.items()}
BAD |= {("argument", name): bad for name, bad in BAD_ARGUMENTS.items()}


def fit_of(library, seed):
    name, generator = NAMES[seed // 2 % 5], random.Random(seed)
    valid = {("parameter", key): values for key, values in PARAMETERS.items()}
    valid |= {("argument", key): values for key, values in ARGUMENTS.items()}
    call = copy.deepcopy(drawn(seed, valid, BAD, share=0 if seed % 2 else 0.15))
    parameters = {"n_estimators": 3, "n_jobs": 1, "random_state": 1}  # XGBoost does not reseed for 0.
    parameters |= {key: call[kind, key] for kind, key in call if kind == "parameter"}
    arguments = {"X": X, "y": y} | {key: call[kind, key] for kind, key in call if kind == "argument"}
    if name == "XGBRanker":
        arguments |= (queries := generator.choice(QUERIES))
        if isinstance(sets := arguments.get("eval_set"), list):
            arguments |= {f"eval_{key}": [value] * len(sets) for key, value in queries.items()}
    _, *order = inspect.signature(getattr(xgboost, name).fit).parameters.values()
    by_position = [arguments.pop(each.name, each.default) for each in order[: generator.choice([0, 2, 2, 3, 6])]]
    return lambda: getattr(library, name)(**parameters).fit(*by_position, **arguments)


def assert_same_model(ours, theirs):
    assert ours.get_booster().save_raw("json") == theirs.get_booster().save_raw("json")
    assert getattr(ours, "evals_result_", None) == getattr(theirs, "evals_result_", None)
    assert vars(ours).keys() >= vars(theirs).keys()
    for method in ("predict", "predict_proba", "apply"):
        compare(*(lambda m=m: getattr(m, method)(X) for m in (ours, theirs)), np.testing.assert_array_equal)  # noqa: B023


def test_the_tables_cover_the_signatures():
    assert set(inspect.signature(xgboost.XGBModel).parameters) - set(PARAMETERS) == {"kwargs"}
    assert set(inspect.signature(xgboost.XGBModel.fit).parameters) - set(ARGUMENTS) == {"self"}


@pytest.mark.parametrize("seed", seeds_for(BAD, rounds=2))
def test_a_generated_call_ends_as_upstreams(seed):
    compare(fit_of(safefit, seed), fit_of(xgboost, seed), assert_same_model)
