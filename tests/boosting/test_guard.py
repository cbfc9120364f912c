"""Trees of unknown size: what is counted of them, and the guard under which they grow. No memory is measured here."""

import json
import re
import warnings

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xgboost
from hypothesis import given, settings
from hypothesis import strategies as st

import safefit
from safefit._boosting.data.sources import TableSource
from safefit._boosting.planning import survey
from safefit._core.memory.sizes import MIB, parse_limit
from safefit._core.run import Run
from tests.boosting.problems import SMALL, assert_same_trees, table
from tests.support.versions import has

X, noisy = table(1500, 40)
STEP = (X[:, 0] > 0) + 2.0 * (X[:, 1] > 0)


@pytest.fixture(autouse=True)
def _arithmetic_only(monkeypatch):
    monkeypatch.setattr(Run, "has_room_for", lambda *_: False)


def categories(rows, columns, levels):
    codes = np.random.default_rng(0).integers(levels, size=(columns, rows))
    names = [f"level {level}" for level in range(levels)]
    return pd.DataFrame({f"c{at}": pd.Categorical.from_codes(each, names) for at, each in enumerate(codes)})


def leaves(model):
    return [tree.count("leaf=") for tree in model.get_booster().get_dump()]


@pytest.mark.parametrize(
    "parameters",
    [{}, {"tree_method": "approx"}, {"booster": "dart", "rate_drop": 0.5}, {"subsample": 0.7, "colsample_bynode": 0.9}],
)
def test_small_trees_are_not_refused_because_large_ones_would_not_fit(parameters):
    parameters = SMALL | parameters | {"max_depth": 10}
    ours = safefit.XGBRegressor(memory_limit="32MiB", **parameters)
    assert "under a guard" in safefit.plan(ours, X, STEP).details
    with warnings.catch_warnings(action="error", category=safefit.FallbackWarning):
        ours.fit(X, STEP)
    assert_same_trees(ours, xgboost.XGBRegressor(**parameters).fit(X, STEP))
    assert '"max_leaves":"0"' in ours.get_booster().save_config()


def test_exact_trees_are_held_by_their_depth():
    inputs, targets = table(20_000, 3)
    parameters = SMALL | {"tree_method": "exact", "max_depth": 20, "n_estimators": 2, "gamma": 0.1}
    ours, easy = safefit.XGBRegressor(memory_limit="12MiB", **parameters), np.sign(inputs).sum(1)
    assert_same_trees(ours.fit(inputs, easy), xgboost.XGBRegressor(**parameters).fit(inputs, easy))
    assert '"max_depth":"20"' in ours.get_booster().save_config()
    with pytest.raises(safefit.MemoryBudgetError, match="Lower max_depth"):
        ours.set_params(gamma=1e9).fit(inputs, targets)  # It is pruned only after it has grown.


def test_many_classes_are_charged_for_the_trees_that_they_grow():
    inputs, classes = X[:400, :3], np.arange(400) % 100
    ours = safefit.XGBClassifier(memory_limit="16MiB", **SMALL)
    assert "guard" not in safefit.plan(ours, inputs, classes).details  # The classes share each row's Hessian.
    assert_same_trees(ours.fit(inputs, classes), xgboost.XGBClassifier(**SMALL).fit(inputs, classes))
    assert sum(leaves(ours)) <= 4 * (100 + 2 * 400)
    assert "under a guard" in safefit.plan(ours.set_params(min_child_weight=0), inputs, classes).details


@pytest.mark.parametrize(
    ("kind", "inputs", "parameters"),
    [
        ("XGBRegressor", X, {"max_depth": 10}),
        ("XGBRegressor", X[:, :20], {"max_depth": 9, "tree_method": "approx"}),
        ("XGBRFRegressor", X[:, :3], {"max_depth": 12, "max_bin": 16, "n_estimators": 60}),
        ("XGBRegressor", categories(1500, 3, 3000), {"enable_categorical": True, "num_parallel_tree": 4}),
    ],
)
def test_every_remedy_of_a_refusal_works(kind, inputs, parameters):
    parameters = SMALL | {"n_estimators": 1} | parameters
    model = getattr(safefit, kind)(memory_limit="16MiB", **parameters)
    with pytest.raises(safefit.MemoryBudgetError) as caught:
        model.fit(inputs, noisy)
    assert not model.__sklearn_is_fitted__()
    remedy = caught.value.remedy
    changes = [{name: int(value)} for name, value in re.findall(r"ower (\w+) to (\d+)", remedy)]
    limit = re.search(r"memory_limit to (\d+ MiB)", remedy)[1]
    assert (bool(changes), parse_limit(limit).size) == (True, caught.value.needed)
    assert "max_bin" not in remedy or "enable_categorical" not in parameters
    for change in [*changes, {"memory_limit": limit}]:
        model = getattr(safefit, kind)(**parameters | {"memory_limit": "16MiB"} | change).fit(inputs, noisy)
        assert safefit.report(model).status == "finished"
    assert_same_trees(model, getattr(xgboost, kind)(**parameters).fit(inputs, noisy))


@pytest.mark.parametrize("parameters", [{}, {"booster": "dart", "rate_drop": 0.01}])
@pytest.mark.parametrize("saves", [False, True])
def test_a_later_tree_that_reaches_the_guard_is_not_kept(parameters, saves, tmp_path):
    parameters = SMALL | parameters | {"max_depth": 10, "learning_rate": 1, "reg_lambda": 0}

    smooth = X.sum(1)

    class Deepen(xgboost.callback.TrainingCallback):
        def after_iteration(self, model, epoch, evals_log):
            model.set_param({"gamma": 0 if epoch else 1e4})

    options = {"checkpoint": tmp_path / "fit.ckpt", "checkpoint_every": 1} if saves else {}
    ours = safefit.XGBRegressor(memory_limit="24MiB", gamma=1e4, callbacks=[Deepen()], **parameters)
    with pytest.warns(safefit.FallbackWarning, match="stopped after 2 of 4"):
        ours.fit(X, smooth, eval_set=[(X, smooth)], verbose=False, **options)
    theirs = xgboost.XGBRegressor(gamma=1e4, **parameters | {"n_estimators": 2}).fit(X, smooth)
    assert_same_trees(ours, theirs)
    assert len(ours.evals_result()["validation_0"]["rmse"]) == safefit.report(ours).steps == 2


def test_trees_that_need_the_room_of_the_cache_get_it():
    inputs, parameters = X[:, :5], SMALL | {"max_depth": 9, "n_estimators": 30, "learning_rate": 0.01}
    ours, limit = safefit.XGBRegressor(**parameters), 24 * MIB
    while "cached" in safefit.plan(ours, inputs, X[:, 0], limit).strategy:
        limit += MIB // 2
    report = safefit.report(ours.set_params(memory_limit=limit, reg_lambda=0).fit(inputs, X[:, 0]))
    assert ("256 cached" in report.strategy, report.status, len(report.fallbacks)) == (True, "finished", 1)
    assert_same_trees(ours, xgboost.XGBRegressor(reg_lambda=0, **parameters).fit(inputs, X[:, 0]))


def test_a_continued_model_brings_its_trees_and_its_depth(tmp_path):
    inputs = X[:, :3]
    base = xgboost.XGBRegressor(**SMALL | {"max_depth": 12, "n_estimators": 60, "learning_rate": 0.01, "max_bin": 32})
    base.fit(inputs, noisy).get_booster().save_model(path := tmp_path / "base.ubj")
    model = safefit.XGBRegressor(memory_limit="12MiB", max_bin=32, **SMALL)
    assert 600 * sum(leaves(base)) > 12 * MIB
    assert survey.tree_params(model, noisy, 1, False, base).max_depth == 12
    for form in (base, base.get_booster(), path):
        with pytest.raises(safefit.MemoryBudgetError):
            model.fit(inputs, noisy, xgb_model=form)
    assert safefit.report(model.fit(inputs, noisy)).status == "finished"


def test_saved_trees_are_read_as_xgboost_describes_them():
    """The guard knows a tree's size only from the layout of UBJSON."""
    model = xgboost.XGBRegressor(enable_categorical=True, **SMALL).fit(categories(1500, 2, 300), noisy)
    saved = json.loads(model.get_booster().save_raw("json"))["learner"]["gradient_booster"]["model"]["trees"]
    nodes, splits, listed = (
        sum(len(tree[name]) for tree in saved) for name in ("parents", "categories_nodes", "categories")
    )
    trees = survey.tree_params(model, noisy, 1, False)
    size, most = trees.measured(model.get_booster().save_raw("ubj"), 300)
    assert (size, most) == (trees.bytes_of(4, nodes, 300 * splits, listed), max(leaves(model)))
    assert listed > 0
    assert 2 * trees.cost_of_measuring(model.get_booster(), {0: 300, 1: 300}) > size.total


def test_plans_count_parallel_trees_and_columns_of_few_values():
    inputs = np.broadcast_to(X[:1000, None, :2], (1000, 300, 2)).reshape(-1, 2)
    one, hundred = (safefit.XGBRFRegressor(n_estimators=count, max_depth=1) for count in (1, 100))
    extra = (
        safefit.plan(hundred, inputs, inputs[:, 0]).estimated_bytes
        - safefit.plan(one, inputs, inputs[:, 0]).estimated_bytes
    )
    assert 1 < extra / (99 * 4 * 300_000) < 1.2
    limit = "32MiB" if has(xgboost="3.0") else "36MiB"  # Before, it copies the rows so far for each chunk.
    one_hot = np.eye(21, dtype=np.float32)[np.random.default_rng(0).integers(21, size=(40_000, 6))].reshape(40_000, -1)
    assert "in memory" in safefit.plan(safefit.XGBRegressor(**SMALL), one_hot, one_hot[:, 0], limit).strategy


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(0, 99), st.integers(2, 9), st.sampled_from([200, 10**4]), st.booleans())
def test_the_survey_counts_the_bins_that_xgboost_makes(seed, max_bin, chunk_bytes, is_sparse):
    random = np.random.default_rng(seed)
    values = random.integers(1, 2 + np.arange(12), size=(200, 12)).astype(np.float32)
    values[random.random(values.shape) < random.random()] = np.nan
    values[0] = 1
    given = scipy.sparse.csr_array(np.nan_to_num(values)) if is_sparse else values
    shape = survey.counted(TableSource(given, values[:, 0], False), max_bin, None, 4 * chunk_bytes, "q" * 11 + "c")
    distinct = [min(max_bin, len(np.unique(column[~np.isnan(column)]))) for column in values.T[:11]]
    found = np.repeat(np.column_stack([shape.counts, shape.distinct]), shape.repeats, 0)
    assert sorted(map(tuple, found)) == sorted(zip((~np.isnan(values)).sum(0), [*distinct, 0], strict=True))
    assert shape.levels == {11: np.nanmax(values[:, 11]) + 1}
    assert len(xgboost.QuantileDMatrix(values[:, :11], max_bin=max_bin).get_quantile_cut()[1]) - 11 <= sum(distinct)
