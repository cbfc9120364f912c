import json
import warnings

import joblib
import numpy as np
import pytest
import xgboost

import safefit
from safefit._core.memory.siblings import fair_share
from safefit._core.memory.sizes import GIB, MIB
from tests.boosting.problems import SMALL, Failing, assert_same_trees, strategy, table
from tests.support.tools import python
from tests.support.versions import has

X, y = table(4000, 30)
DEEP = SMALL | {"max_depth": 12, "n_estimators": 2}


def cache_of(model):
    updater = json.loads(model.get_booster().save_config())["learner"]["gradient_booster"]["updater"][0]
    return int(updater["hist_train_param"]["max_cached_hist_node"])


def test_deep_trees_are_capped_by_default_and_stay_the_same():
    ours, theirs = safefit.XGBRegressor(**DEEP).fit(X, y), xgboost.XGBRegressor(**DEEP).fit(X, y)
    assert_same_trees(ours, theirs)
    assert cache_of(ours) == 512
    assert "max_cached_hist_node" not in ours.get_params()
    assert cache_of(safefit.XGBRegressor(max_cached_hist_node=3000, **DEEP).fit(X, y)) == 3000
    assert cache_of(safefit.XGBRegressor(**DEEP).fit(X > 0, y)) == cache_of(theirs)  # With two bins, the cache pays.


def test_a_plan_moves_down_the_ladder():
    inputs = np.broadcast_to(table(1000, 20)[0].astype(np.float16)[:, None], (1000, 500, 20)).reshape(-1, 20)
    model, limit, seen = safefit.XGBRegressor(n_estimators=10), GIB, []
    while True:
        try:
            plan = safefit.plan(model, inputs, inputs[:, 0], limit)
        except safefit.MemoryBudgetError:
            break
        assert plan.estimated_bytes <= plan.limit_bytes == limit
        seen.append(plan.strategy.split(", ")[1:3])
        limit = min(int(0.85 * limit), plan.estimated_bytes - 1)
    assert seen[:2] == [["in memory", "on the CPU"], ["in memory", "built from chunks"]]
    assert not model.__sklearn_is_fitted__()


@pytest.mark.parametrize(
    ("parameters", "remedy"),
    [
        ({"max_depth": 12, "max_bin": 128}, r"Lower max_depth to \d, or lower max_bin to "),
        (
            {"max_depth": 12, "max_bin": 16, "n_estimators": 1, "max_cached_hist_node": 4000},
            "Leave max_cached_hist_node unset",
        ),
        ({"n_estimators": 10_000}, "Lower n_estimators to "),
    ],
)
def test_when_nothing_fits_the_error_names_a_parameter(parameters, remedy):
    model = safefit.XGBRegressor(**SMALL).fit(X, y)
    before = model.predict(X)
    with pytest.raises(safefit.MemoryBudgetError, match=remedy):
        model.set_params(memory_limit="24MiB", **parameters).fit(X, y)
    np.testing.assert_array_equal(model.predict(X), before)


def test_trees_that_outgrow_the_budget_are_kept_with_a_warning():
    code = """
        import safefit
        from tests.boosting.problems import table

        model = safefit.XGBRegressor(max_depth=9, n_estimators=2, learning_rate=0.01, max_bin=16, n_jobs=1)
        model.fit(*table(4000, 3)).set_params(memory_limit="24MiB", n_estimators=300).fit(*table(4000, 3))
        report = safefit.report(model)
        print(model.get_booster().num_boosted_rounds(), report.peak_bytes, *report.fallbacks)
    """
    rounds, peak, warning = python(code).split(maxsplit=2)
    assert warning.startswith(f"Training stopped after {rounds} of 300")
    assert int(rounds) > 30
    assert int(peak) < 24 * MIB


def test_measured_peaks_stay_inside_the_least_limit():
    code = """
        from benchmarks.boosting_budgets import run_case
        for form, columns, depth in [("memmap", 100, 4), ("dense", 20, 11), ("missing", 20, 4)]:
            case = form, 1_200_000 // depth, columns, "Regressor", {"max_depth": depth, "max_bin": 32}
            share, strategy, *_ = run_case(case, 0.0)
            print(share, strategy)
    """
    lines = python(code).splitlines()
    least = 0.3 if has(xgboost="3.3") else 0.4  # The estimates are those of 3.2, and later versions take less.
    assert all(least < float(line.split()[0]) <= 1 for line in lines), lines
    assert ("paged" in lines[0]) == has(xgboost="3.0")


def test_on_the_host_it_is_retried_until_nothing_is_leaner(monkeypatch):
    failing = Failing(monkeypatch, "std::bad_alloc", times=1)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model = safefit.XGBRegressor(callbacks=[failing], max_depth=9, **SMALL).fit(X, y)
    assert "256 cached" in strategy(model)
    assert len(safefit.report(model).fallbacks) == 1
    with pytest.raises(safefit.MemoryBudgetError, match="ran out"):
        safefit.XGBRegressor(callbacks=[Failing(monkeypatch, "std::bad_alloc", times=99)], **SMALL).fit(X, y)


def test_a_poisoned_context_is_not_retried(monkeypatch):
    failing = Failing(monkeypatch, "cudaErrorIllegalAddress: an illegal memory access was encountered", times=9)
    with pytest.raises(xgboost.core.XGBoostError, match="illegal"):
        safefit.XGBRegressor(callbacks=[failing], **SMALL).fit(X, y)
    assert len(failing.attempts()) == 1


def test_predicting_keeps_no_buffer():
    code = """
        import numpy as np, safefit, xgboost
        from benchmarks.harness import settled

        X = np.random.default_rng(0).normal(size=(200_000, 3))
        for library in (safefit, xgboost):
            models = [library.XGBClassifier(n_estimators=2, booster=kind) for kind in ["gbtree"] * 9 + ["gblinear"] * 3]
            models = [model.fit(X[:99], X[:99].argmax(1)) for model in models]
            models[0].predict(X), models[-1].predict(X)
            start = settled()
            for model in models:
                model.predict(X), model.predict_proba(X), model.predict_proba(X[:100_000])
            print(settled() - start)
    """
    ours, control = map(int, python(code).split())
    assert ours < 4 * MIB
    assert control > 20 * MIB


@pytest.mark.parametrize("backend", ["threading", "multiprocessing"])
@pytest.mark.filterwarnings("ignore:.*fork")
def test_workers_share_what_is_free(backend):
    assert fair_share(1000 * GIB) == 1000 * GIB
    shares = joblib.Parallel(4, backend)(joblib.delayed(fair_share)(1000 * GIB) for _ in range(4))
    assert all(140 * GIB < share < 252 * GIB for share in shares)
