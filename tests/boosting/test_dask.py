import os
import pickle
import time

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import xgboost
from distributed import Client, LocalCluster, get_worker, wait
from sklearn.metrics import r2_score

import safefit
from tests.boosting.problems import table
from tests.support.versions import has, needs

X, y = table(2000, 4)
X = X.round(1)  # With fewer values than bins, the cuts do not depend on the partitions.
FEW = {"n_estimators": 8, "max_depth": 3}
FRAME = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "c": pd.cut(X[:, 2], 4, labels=list("wxyz")), "y": y})
pytestmark = [pytest.mark.xdist_group("dask"), needs(xgboost="3.0")]


def test_without_a_client_it_says_how_to_start_one():
    with pytest.raises(RuntimeError, match=r"Client\(\)"):
        safefit.XGBRegressor().fit(da.from_array(X), da.from_array(y))


@pytest.fixture(scope="module")
def client():
    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(n_workers=2, **options) as cluster, Client(cluster) as client:
        yield client


@pytest.fixture
def data(client):
    """Half on each worker."""
    client.wait_for_workers(2)
    halves = [slice(0, 1000), slice(1000, 2000)]

    def spread(values):
        parts = [
            client.scatter(values[half], [at], hash=False) for half, at in zip(halves, client.nthreads(), strict=True)
        ]
        return da.concatenate([da.from_delayed(part, (1000, *values.shape[1:]), values.dtype) for part in parts])

    wait(both := client.persist([spread(X), spread(y)]))
    return both


def monitors_left(client):
    from safefit._boosting.dask.worker import Monitor

    def count(dask_worker):
        return sum(isinstance(plugin, Monitor) for plugin in dask_worker.plugins.values())

    return sum(client.run(count).values())


@pytest.mark.parametrize("name", ["XGBRegressor", "XGBClassifier"])
def test_it_ends_as_an_ordinary_estimator(name, client, data):
    target = (lambda y: y) if name == "XGBRegressor" else (lambda y: (y > 0) * 1 + (y > 1))
    model = getattr(safefit, name)(**FEW).fit(data[0], target(data[1]), sample_weight=abs(y))
    expected = getattr(xgboost, name)(**FEW).fit(X, target(y), sample_weight=abs(y))
    loaded = pickle.loads(pickle.dumps(model))
    np.testing.assert_allclose(
        loaded.predict(X, output_margin=True), expected.predict(X, output_margin=True), atol=1e-4
    )
    report = safefit.report(loaded)
    assert (type(loaded), report.strategy, report.steps) == (getattr(safefit, name), "XGBoost, on 2 Dask worker(s)", 8)
    assert monitors_left(client) == 0


def test_predictions_stay_lazy():
    model, calls = safefit.XGBClassifier(**FEW).fit(X, np.digitize(y, [0, 1])), []
    lazy = da.from_array(X, ((0, 1, 1999), 2)).map_blocks(lambda block: calls.append(1) or block, meta=X[:0])
    results = model.predict(lazy), model.predict_proba(lazy), model.apply(lazy), safefit.predict(model, lazy).mean
    assert not calls
    model, refitted = pickle.loads(pickle.dumps(model)), model
    refitted.fit(X, np.digitize(-y, [0, 1]))
    for result, method in zip(results, (model.predict, model.predict_proba, model.apply, model.predict), strict=True):
        np.testing.assert_array_equal(result.compute(scheduler="synchronous"), method(X))


def test_frames_with_categories_and_early_stopping(client):
    frame = dd.from_pandas(FRAME.sort_values("c").reset_index(drop=True).astype({"c": str}), 4).astype(
        {"c": "category"}
    )
    inputs, held_out = frame[["a", "b", "c"]], dd.from_pandas(FRAME.assign(y=table(2000, seed=1)[1] + y), 2)
    model = safefit.XGBRegressor(enable_categorical=True, early_stopping_rounds=2, learning_rate=0.8, max_depth=3)
    model.fit(inputs, frame.y, eval_set=[(inputs, frame.y), (held_out[["a", "b", "c"]], held_out.y)], verbose=False)
    assert len(model.evals_result()["validation_1"]["rmse"]) == model.best_iteration + 3 < 100
    assert r2_score(y, model.predict(FRAME[["a", "b", "c"]])) > 0.5
    assert r2_score(frame.y.compute(), model.predict(inputs).compute()) > 0.5


@pytest.mark.parametrize("as_frame", [False, True])
def test_ranking(as_frame, client, data, tmp_path):
    labels, qid = (y > 0) * 1, np.arange(2000) // 30
    if as_frame:
        frame = dd.from_pandas(pd.DataFrame(X, columns=list("abcd")).assign(qid=qid, y=labels), 3)
        for _ in range(2):
            model = safefit.XGBRanker(**FEW).fit(frame.drop(columns="y"), frame.y, checkpoint=tmp_path / "fit.ckpt")
        assert safefit.report(model).resumed_at == 8
    else:
        assert safefit.XGBRanker(**FEW).fit(data[0], labels, qid=0 * qid).predict(X).std() > 0
        model = safefit.XGBRanker(**FEW).fit(data[0], labels, qid=qid)
    assert np.corrcoef(model.predict(X), xgboost.XGBRanker(**FEW).fit(X, labels, qid=qid).predict(X))[0, 1] > 0.9


def test_the_limit_is_for_each_worker(client, data):
    wide = da.concatenate([data[0] + da.random.default_rng(0).normal(size=X.shape, chunks=(1000, 4))] * 10, 1)
    model = safefit.XGBRegressor(n_estimators=1, max_depth=8, memory_limit="60MiB").fit(wide, data[1])
    assert safefit.plan(model, wide, data[1]).strategy == safefit.report(model).strategy
    assert "128 cached" in safefit.report(model).strategy
    assert safefit.report(model).peak_bytes < safefit.report(model).limit_bytes == 60 * 2**20
    with pytest.raises(safefit.MemoryBudgetError, match="on the worker"):
        model.set_params(memory_limit="8MiB").fit(wide, data[1])


@pytest.mark.filterwarnings("ignore:.*(GPU|CUDA)")
def test_workers_on_one_card_share_it(client, data):
    from tests.boosting import nvml

    def plan(visible):
        for address, devices in zip(sorted(client.nthreads()), visible, strict=True):
            client.run(nvml.install_in_worker, devices, workers=[address])
        return safefit.plan(safefit.XGBRegressor(device="cuda", **FEW), *data, memory_limit=0.5)

    try:
        shared, apart, none = plan(["0", "0"]), plan(["0", "1"]), plan(["", ""])
    finally:
        client.run(nvml.install_in_worker, None)
    assert (shared.limit_bytes, apart.limit_bytes) == (2 * 2**30, 4 * 2**30)
    assert [each.strategy.split(", ")[-1] for each in (shared, apart, none)] == [
        "on 1 GPU(s)",
        "on 2 GPU(s)",
        "on no GPU(s)",
    ]
    assert none.estimated_bytes < 64 * 2**20 < shared.estimated_bytes


def test_bad_input_leaves_the_cluster_usable(client, data):
    with pytest.raises(ValueError, match="numbered"):
        safefit.XGBClassifier().fit(data[0], (data[1] > 0) + 1)
    with pytest.raises(ValueError, match="2,000 rows, but its label has 1,999"):
        safefit.XGBRegressor().fit(data[0], y[1:])
    with pytest.raises(ZeroDivisionError):
        safefit.XGBRegressor().fit(data[0].map_blocks(lambda _: 1 / 0, meta=X[:0]), y)
    for row in (0, 1999):
        with pytest.raises(ValueError, match="Label contains NaN"):
            safefit.XGBRegressor().fit(data[0], np.where(np.arange(2000) == row, np.nan, y))
    assert monitors_left(client) == 0


def test_independent_fits_share_the_memory_and_keep_none(client):
    def trial(_):
        from benchmarks.harness import settled

        inputs, targets = table(50_000, 3)
        model = safefit.XGBClassifier(n_estimators=1, max_depth=11, n_jobs=1).fit(inputs[:999], targets[:999] > 0)
        model.predict_proba(inputs)
        return safefit.report(model).limit_bytes, settled()

    first = min(client.nthreads())
    limits, sizes = zip(*client.gather(client.map(trial, range(12), workers=[first])), strict=True)
    assert max(limits) < client.scheduler_info()["workers"][first]["memory_limit"]
    assert max(sizes) - sorted(sizes)[2] < 4 * 2**20


def test_a_finished_checkpoint_answers_only_its_own_call(client, data, tmp_path):
    def fit(rate, patience=None, **options):
        callbacks = [xgboost.callback.LearningRateScheduler(lambda _: rate)]
        callbacks += [xgboost.callback.EarlyStopping(rounds=patience)] if patience else []
        model = safefit.XGBRegressor(callbacks=callbacks, **FEW)
        return model.fit(*data, eval_set=[(data[0], -data[1])], verbose=False, **options)

    path = tmp_path / "fit.ckpt"
    fit(0.5, checkpoint=path)
    with pytest.raises(ValueError, match="finished, and were grown when callbacks had other code"):
        fit(0.1, checkpoint=path)
    if not has(xgboost="3.5"):  # From then on they are only a parameter of the estimator.
        with pytest.raises(ValueError, match=r"other data.*feature_weights"):
            fit(0.5, checkpoint=path, feature_weights=[1, 2, 3, 4])
    resumed, expected = fit(0.5, 2, checkpoint=path), fit(0.5, 2)
    assert safefit.report(resumed).resumed_at == resumed.get_booster().num_boosted_rounds() == 3
    np.testing.assert_allclose(resumed.predict(X), expected.predict(X), atol=1e-5)
    assert monitors_left(client) == 0


def test_a_resumed_fit_counts_its_saved_trees(client, data, tmp_path):
    def fit(rounds, limit):
        model = safefit.XGBRegressor(n_estimators=rounds, max_depth=9, learning_rate=0.01, memory_limit=limit)
        return model.set_params(max_bin=16, early_stopping_rounds=999).fit(
            *data, eval_set=[data], verbose=False, checkpoint=tmp_path / "fit.ckpt"
        )

    nodes = sum(tree.count("\n") for tree in fit(100, None).get_booster().get_dump())
    assert 320 * nodes > 10 * 2**20  # The saved trees alone outgrow the limit, and five more would not.
    with pytest.raises(safefit.MemoryBudgetError) as refusal:
        fit(105, "10MiB")
    report = safefit.report(fit(105, refusal.value.needed))
    assert (report.status, report.resumed_at, report.steps) == ("finished", 100, 105)


@pytest.mark.slow
def test_every_worker_holds_the_trees_to_the_same_guard(client):
    values = np.random.default_rng(0).normal(size=(2000, 30))
    inputs, parameters = da.from_array(values, (500, 30)), {"n_estimators": 3, "max_depth": 10}
    easy = da.from_array(np.sign(values[:, 0]), 500)
    model = safefit.XGBRegressor(memory_limit="32MiB", **parameters)
    assert "under a guard" in safefit.plan(model, inputs, easy).details
    expected = safefit.XGBRegressor(**parameters).fit(inputs, easy)
    np.testing.assert_allclose(model.fit(inputs, easy).predict(values), expected.predict(values), atol=1e-5)
    with pytest.raises(safefit.MemoryBudgetError, match="Lower max_depth"):
        model.fit(inputs, inputs.sum(1))
    assert monitors_left(client) == 0


def test_a_lost_worker_is_an_error_and_the_fit_resumes(client, data, tmp_path):
    path, victim = tmp_path / "fit.ckpt", min(client.nthreads())

    class Die(xgboost.callback.TrainingCallback):
        def after_iteration(self, model, epoch, evals_log):
            while epoch == 4 and get_worker().address == victim:
                time.sleep(0.5)
                if path.exists():
                    os._exit(1)

    def lazy():
        return da.from_array(X, (500, 4)), da.from_array(y, 500)

    expected = safefit.XGBRegressor(**FEW).fit(*data)
    inputs = client.persist([part.rechunk({0: 500}) for part in data])
    with pytest.raises(RuntimeError, match=f"{victim} was lost"):
        safefit.XGBRegressor(callbacks=[Die()], **FEW).fit(*inputs, checkpoint=path, checkpoint_every=4)
    client.wait_for_workers(2)
    resumed = safefit.XGBRegressor(**FEW).fit(*lazy(), checkpoint=path)
    assert (safefit.report(resumed).resumed_at, monitors_left(client)) == (4, 0)
    np.testing.assert_allclose(resumed.predict(X), expected.predict(X), atol=1e-5)
