"""`safefit.xgboost.train` and `cv`, against upstream's trees and scores."""

import inspect
import pickle
import weakref

import numpy as np
import pandas as pd
import pytest
import xgboost
from sklearn.model_selection import KFold

import safefit
import safefit.xgboost as xgb
from safefit._boosting.native import cv as cv_module
from safefit._boosting.native import folds as folds_module
from safefit._boosting.native import train as train_module
from safefit._core.memory.sizes import MIB
from tests.boosting import nvml
from tests.boosting.problems import table
from tests.support.versions import has

X, y = table(600, 5)
BASE = {"nthread": 1, "max_depth": 3}


def matrix(kind="real"):
    if kind == "frame":
        frame = pd.DataFrame({"a": X[:, 0], "b": pd.Categorical(np.array(list("pqrstu"))[np.arange(600) % 6])})
        return xgboost.DMatrix(frame, y + np.arange(600) % 3, enable_categorical=True)
    if kind == "queries":
        return xgboost.DMatrix(X, np.digitize(y, [-1, 0, 1]), qid=np.sort(np.arange(600) ** 2 % 41))
    if kind == "quantised":
        return xgboost.QuantileDMatrix(X, y)
    return xgboost.DMatrix(X, y > 0.5 if kind == "classes" else y, weight=1 + np.arange(600) % 3)


def huber(margins, data):
    error = margins - data.get_label()
    return error / np.sqrt(1 + error**2), np.ones_like(error)


def worst(margins, data):
    return "worst", float(np.abs(margins - data.get_label()).max())


def printed(capsys, options):
    """XGBoost 2 runs its callbacks in any order, so the round that stops early may not be printed."""
    output = capsys.readouterr().out
    return output.splitlines()[:2] if "early_stopping_rounds" in options and not has(xgboost="3.2") else output


def dump(booster):
    return booster.get_dump(with_stats=True)


def test_it_has_all_of_xgboosts_names():
    own = {"train", "cv", "XGBClassifier", "XGBRegressor", "XGBRanker", "XGBRFClassifier", "XGBRFRegressor"}
    assert set(xgb.__all__) == {*xgboost.__all__, *own}
    for name in {*xgboost.__all__, "callback", "core", "__version__"} - own:
        assert getattr(xgb, name) is getattr(xgboost, name)
    assert xgb.XGBRanker is safefit.XGBRanker
    assert not hasattr(xgb, "nothing")
    assert b"_boosting" not in pickle.dumps(xgb.train)
    for name in ("train", "cv"):
        ours, theirs = (inspect.signature(getattr(each, name)).parameters for each in (xgb, xgboost))
        shared = {name: each.default for name, each in theirs.items() if name != "feval"}
        assert {name: ours[name].default for name in shared} == shared


@pytest.mark.parametrize(
    ("kind", "params", "options"),
    [
        ("real", {"subsample": 0.5, "colsample_bynode": 0.5, "seed": 3}, {}),
        ("real", {"eval_metric": ["mae", "rmse"], "eta": 1}, {"early_stopping_rounds": 2}),
        ("real", {}, {"obj": huber, "custom_metric": worst, "maximize": True, "early_stopping_rounds": 2}),
        ("real", {"booster": "gblinear", "max_depth": None}, {"verbose_eval": 4}),
        ("real", {"booster": "dart", "rate_drop": 0.3, "tree_method": "exact"}, {"verbose_eval": False}),
        ("classes", {"objective": "multi:softprob", "num_class": 2, "tree_method": "approx"}, {}),
        ("queries", {"objective": "rank:ndcg"}, {}),
        ("frame", {"max_depth": 11}, {}),
        ("quantised", {"max_depth": 11}, {}),
    ],
)
def test_train_gives_upstreams_trees_scores_and_output(kind, params, options, capsys):
    def run(library):
        data, history = matrix(kind), {"earlier": {}}
        evals = [(data, "train"), (matrix(kind).slice(range(99)), "test")] if kind == "real" else [(data, "train")]
        booster = library.train(BASE | params, data, 7, evals=evals, evals_result=history, **options)
        assert type(booster) is xgboost.Booster
        return booster.save_raw(), history, printed(capsys, options)

    assert run(xgb) == run(xgboost)


def test_train_takes_pairs_positions_callbacks_and_any_form_of_a_model(tmp_path):
    pairs = [*BASE.items(), ("eval_metric", "mae"), ("eval_metric", "rmse")]
    first = xgboost.train(BASE | {"max_depth": 2}, matrix(), 2)
    first.save_model(path := tmp_path / "first.json")
    for base in (first, path, str(path), first.save_raw()):
        results = []
        for library in (xgb, xgboost):
            schedule, history = xgboost.callback.LearningRateScheduler(lambda epoch: 1 / (2 + epoch)), {}
            options = {"xgb_model": base, "callbacks": [schedule], "evals_result": history, "verbose_eval": False}
            with pytest.warns(FutureWarning, match="`evals` as keyword"):
                results.append((dump(library.train(pairs, matrix(), 3, [(matrix(), "all")], **options)), history))
        assert results[0] == results[1]
    assert first.num_boosted_rounds() == 2


def test_train_caps_reports_and_refuses_with_remedies_that_work():
    data, params = xgboost.DMatrix(*table(3000, 40)), BASE | {"max_depth": 12}
    report = safefit.report(xgb.train(params, data, 1))
    assert (report.strategy, report.steps) == ("XGBoost, in memory, 512 cached histograms, on the CPU", 1)
    assert "max_cached_hist_node" not in params
    with pytest.raises(safefit.MemoryBudgetError, match=r"Lower max_depth to (\d+)") as caught:
        xgb.train(params, data, 1, memory_limit="24MiB")
    booster = xgb.train(params, data, 1, memory_limit=caught.value.needed)
    assert dump(booster) == dump(xgboost.train(params, data, 1))


def test_bad_calls_get_upstreams_errors():
    with pytest.raises(TypeError, match=r"[Ii]nvalid cache item"):
        xgb.train(BASE, X)
    with pytest.raises(xgboost.core.XGBoostError, match="max_depth"):
        xgb.train({"max_depth": -1}, matrix())
    with pytest.raises(TypeError, match="unexpected keyword argument 'rounds'"):
        xgb.train(BASE, matrix(), rounds=2)
    with pytest.raises(ValueError, match="QuantileDMatrix"):
        xgb.cv(BASE, matrix("quantised"))
    with pytest.raises(ValueError, match="too few folds"):
        xgb.cv(BASE, matrix(), nfold=1)


@pytest.mark.parametrize("kind", ["real", "frame", "quantised"])
def test_train_resumes_from_its_checkpoint(kind, tmp_path):
    class Interrupt(xgboost.callback.TrainingCallback):
        def after_iteration(self, model, epoch, evals_log):
            if epoch == 3:
                raise KeyboardInterrupt

    def run(library, params=BASE, data=None, **options):
        data, history = data or matrix(kind), {}
        options = {"obj": huber, "verbose_eval": False, "early_stopping_rounds": 9} | options
        return library.train(params, data, 6, evals=[(data, "all")], evals_result=history, **options), history

    path = tmp_path / "train.ckpt"
    with pytest.raises(KeyboardInterrupt):
        run(xgb, checkpoint=path, callbacks=[Interrupt()])
    (ours, our_history), (theirs, their_history) = run(xgb, checkpoint=path), run(xgboost)
    assert (safefit.report(ours).resumed_at, ours.best_iteration) == (3, theirs.best_iteration)
    assert (dump(ours), our_history) == (dump(theirs), their_history)
    with pytest.raises(ValueError, match="eta"):
        run(xgb, BASE | {"eta": 0.1}, checkpoint=path)
    with pytest.raises(ValueError, match="objective"):
        run(xgb, obj=lambda *args: huber(*args), checkpoint=path)
    (other := matrix(kind)).set_label(-y)
    with pytest.raises(ValueError, match="other data"):
        run(xgb, data=other, checkpoint=path)


@pytest.mark.parametrize("function", ["train", "cv"])
def test_out_of_gpu_memory_ends_on_the_cpu(function, monkeypatch):
    module, devices = {"train": train_module, "cv": cv_module}[function], []

    def failing(params, *args, **kwargs):
        devices.append(params["device"])
        if params["device"] == "cuda":
            raise xgboost.core.XGBoostError("std::bad_alloc: cudaErrorMemoryAllocation")
        return getattr(xgboost, function)(params, *args, **kwargs)

    nvml.install(monkeypatch, nvml.Device("GPU-a"))
    monkeypatch.setattr(module, f"_upstream_{function}", failing)
    with pytest.warns(safefit.FallbackWarning, match="on the CPU"):
        ours = getattr(xgb, function)(BASE | {"device": "cuda"}, matrix(), 2)
    theirs = getattr(xgboost, function)(BASE, matrix(), 2)
    assert (devices[0], devices[-1]) == ("cuda", "cpu")
    assert dump(ours) == dump(theirs) if function == "train" else ours.equals(theirs)


def weigh(train, test, params):
    return train, test, params | {"scale_pos_weight": 1 + np.random.random() + train.get_label().mean()}


@pytest.mark.parametrize(
    ("kind", "params", "options", "held"),
    [
        ("real", {}, {"nfold": 4, "seed": 5, "metrics": ["mae", "rmse"], "verbose_eval": 2}, 1),
        ("real", {"eval_metric": "mae"}, {"shuffle": False, "obj": huber, "custom_metric": worst}, 1),
        ("real", {}, {"folds": KFold(2), "verbose_eval": True, "show_stdv": False}, 1),
        ("real", {}, {"folds": [(range(300), [400, 401]), ([5, 3, 1, 9], range(50))]}, 1),
        ("real", {"subsample": 0.5, "seed_per_iteration": True}, {}, 1),
        ("real", {"booster": "gblinear", "max_depth": None}, {}, 1),
        ("frame", {"max_depth": 11}, {}, 1),
        ("classes", {"objective": "binary:logistic"}, {"stratified": True, "fpreproc": weigh}, 1),
        ("queries", {"objective": "rank:ndcg"}, {}, 1),
        ("queries", {"objective": "rank:pairwise", "lambdarank_pair_method": "mean"}, {}, 3),
        ("real", {"eta": 1, "max_depth": 6}, {"early_stopping_rounds": 1, "verbose_eval": True}, 3),
        ("real", {}, {"callbacks": [xgboost.callback.LearningRateScheduler([0.5, 0.1, 0.3, 1, 1])]}, 3),
        ("real", {"subsample": 0.5}, {}, 3),
        ("real", {"colsample_bylevel": "0.5"}, {}, 3),
        ("real", {"booster": "dart", "rate_drop": 0.5}, {}, 3),
        ("real", {}, {"fpreproc": lambda train, test, params: (train, test, params | {"subsample": 0.5})}, 3),
    ],
)
def test_cv_gives_upstreams_table_and_holds_few_folds(kind, params, options, held, monkeypatch, capsys):
    alive, counts, slices = weakref.WeakSet(), [], folds_module.Folds.matrices

    def counting(self, fold):
        alive.add((pair := slices(self, fold))[0])
        counts.append(len(alive))
        return pair

    monkeypatch.setattr(folds_module.Folds, "matrices", counting)
    ours = xgb.cv(BASE | params, matrix(kind), 5, **options)
    output, draw = printed(capsys, options), np.random.random()
    pd.testing.assert_frame_equal(ours, xgboost.cv(BASE | params, matrix(kind), 5, **options), check_exact=True)
    assert (output, draw, max(counts)) == (printed(capsys, options), np.random.random(), held)
    assert safefit.report(ours).status == "finished"


def test_cv_is_charged_for_the_folds_that_it_holds():
    data, options = xgboost.DMatrix(*table(40_000, 8)), {"nfold": 10, "as_pandas": False, "memory_limit": 32 * MIB}
    params = BASE | {"max_bin": 16, "max_depth": 1}
    assert len(xgb.cv(params, data, 1, **options)["test-rmse-std"]) == 1
    with pytest.raises(safefit.MemoryBudgetError, match="one fold is held at a time"):
        xgb.cv(params, data, 1, early_stopping_rounds=5, **options)


def test_folds_that_cannot_be_planned_go_to_xgboost_with_a_warning(monkeypatch):
    monkeypatch.setattr("safefit._boosting.planning.survey.worst_case", lambda *_: 1 / 0)
    with pytest.warns(safefit.FallbackWarning, match="not held to a memory budget. ZeroDivisionError"):
        scores = xgb.cv(BASE, matrix(), 3)
    pd.testing.assert_frame_equal(scores, xgboost.cv(BASE, matrix(), 3))
