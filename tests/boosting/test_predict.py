"""Predictions in chunks: every method, kind of model and kind of input, against upstream's values."""

import threading

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
import xgboost
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, PolynomialFeatures, StandardScaler

import safefit
from safefit._boosting.predict.predictor import Predictor
from tests.boosting.problems import SMALL, batches_of, table
from tests.support.tools import python
from tests.support.versions import has, needs
from tests.tables.files import SETTINGS, customers, in_pandas, parquet

X, y = table(1000, 4)
CLASSES = np.digitize(y, [-1, 1])
FRAME = pd.DataFrame(X, columns=list("abcd"))
METHODS = [None, "predict_proba", "margin", "contributions", "apply"]
MODELS = {
    "binary": ("XGBClassifier", {}, y > 0),
    "classes": ("XGBClassifier", {"missing": X[0, 0].item()}, CLASSES),
    "softmax": ("XGBClassifier", {"objective": "multi:softmax"}, CLASSES),
    "labels": ("XGBClassifier", {}, X[:, :3] > 0),
    "one tree": ("XGBClassifier", {"n_estimators": 1}, y > 0),
    "dart": ("XGBClassifier", {"booster": "dart"}, y > 0),
    "linear": ("XGBClassifier", {"booster": "gblinear"}, CLASSES),
    "stopped early": ("XGBClassifier", {"early_stopping_rounds": 1}, y > 0),
    "quantiles": ("XGBRegressor", {"objective": "reg:quantileerror", "quantile_alpha": [0.1, 0.9]}, y),
}


@pytest.fixture
def chunks(monkeypatch):
    """Make chunks of 333 rows at the most, so that the last has one, and list those that are predicted."""
    seen, prepared = [], Predictor.prepared

    def noted(self, X):
        seen.extend([X] * (threading.current_thread() is threading.main_thread()))
        return prepared(self, X)

    monkeypatch.setattr(Predictor, "prepared", noted)
    cost = Predictor.cost
    monkeypatch.setattr(Predictor, "cost", lambda self, X: cost(self, X)._replace(most_rows=333))
    monkeypatch.setattr("safefit._boosting.predict.methods._PLAINLY_FREE", 0)
    return seen


def upstreams(model, X, method):
    if method == "contributions":
        matrix = xgboost.DMatrix(X, missing=model.missing, enable_categorical=True)
        rounds = getattr(model, "best_iteration", -1) + 1
        return model.get_booster().predict(matrix, pred_contribs=True, iteration_range=(0, rounds))
    return model.predict(X, output_margin=True) if method == "margin" else getattr(model, method or "predict")(X)


def assert_same(ours, theirs):
    np.testing.assert_array_equal(ours, theirs, strict=True)


@pytest.mark.parametrize("kind", MODELS)
def test_every_method_gives_upstreams_values(kind, chunks, tmp_path):
    name, settings, labels = MODELS[kind]
    watched = {"eval_set": [(FRAME, y < 0)], "verbose": False} if kind == "stopped early" else {}
    theirs, ours = (
        getattr(each, name)(**SMALL | settings).fit(FRAME, labels, **watched) for each in (xgboost, safefit)
    )
    path = parquet(FRAME.iloc[:, ::-1].assign(day=pd.Timestamp("2020")), tmp_path)
    for method in METHODS:
        if (kind, method) in [("linear", "apply"), ("quantiles", "predict_proba")]:
            continue
        expected = upstreams(theirs, FRAME, method)
        for source in (X, path):
            chunks.clear()
            assert_same(safefit.predict(theirs, source, method=method).mean, expected)
            assert [len(chunk) for chunk in chunks] == [333, 333, 333, 1]
        assert_same(safefit.predict(ours, X[:0], method=method).mean, expected[:0])
        if method != "contributions":
            assert_same(upstreams(ours, FRAME, method), expected)


@pytest.mark.parametrize("kind", ["binary", "softmax", "linear"])
@pytest.mark.usefixtures("chunks")
def test_a_booster(kind):
    _, settings, labels = MODELS[kind]
    model = xgboost.XGBClassifier(**SMALL | settings).fit(FRAME, labels)
    booster = model.get_booster()
    assert_same(safefit.predict(booster, FRAME.iloc[:, ::-1]).mean, booster.predict(xgboost.DMatrix(FRAME)))
    for method in METHODS[1 : 4 if kind == "linear" else 5]:
        assert_same(safefit.predict(booster, X, method=method).mean, upstreams(model, FRAME, method))


@pytest.mark.parametrize("method", ["margin", "contributions"])
@pytest.mark.usefixtures("chunks")
def test_every_kind_of_input(method):
    model = xgboost.XGBRegressor(**SMALL).fit(FRAME, y)
    mixed = FRAME.assign(label=y).iloc[:, ::-1]
    sparse = [getattr(scipy.sparse, f"{form}_array")(X) for form in ("csr", "csc", "coo", "lil")]
    frames = [mixed, pl.from_pandas(mixed), pa.table(mixed), pl.from_pandas(mixed).lazy(), batches_of(mixed, y)]
    for source in [X.tolist(), X.astype(">f8"), *sparse, *frames]:
        assert_same(safefit.predict(model, source, method=method).mean, upstreams(model, FRAME, method))


@needs(xgboost="3.1")
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.usefixtures("chunks")
def test_categories_and_text_are_matched_by_name(method, tmp_path):
    frame = customers()
    frame["size"] = frame.age // 20 * 10  # Parquet stores integer categories as plain integers.
    train = in_pandas(frame).astype({"size": "category"})
    model = xgboost.XGBClassifier(**SETTINGS).fit(train, frame.label)
    as_text = frame.astype({"size": "category"})
    for source in (parquet(frame, tmp_path), as_text):
        assert_same(safefit.predict(model, source, method=method).mean, upstreams(model, train, method))


@needs(xgboost="3.1")
def test_a_booster_takes_its_own_matrices(chunks):
    frame = customers()
    train = in_pandas(frame).drop(columns="city")
    booster = xgboost.train({"nthread": 1}, xgboost.DMatrix(train, frame.label, enable_categorical=True), 4)
    other = train.assign(plan=train.plan.cat.reorder_categories(["pro", "basic", "free"]))
    for kind, count in [(xgboost.DMatrix, 3), (xgboost.QuantileDMatrix, 1)]:
        chunks.clear()
        matrix = kind(other, base_margin=frame.age, enable_categorical=True)
        assert_same(safefit.predict(booster, matrix).mean, booster.predict(matrix))
        assert len(chunks) == count


def test_dask_collections_are_lazy_unless_there_is_an_out():
    dd = pytest.importorskip("dask.dataframe")
    pipeline = make_pipeline(StandardScaler(), xgboost.XGBClassifier(**SMALL)).fit(FRAME, CLASSES)
    parts, expected = dd.from_pandas(FRAME, npartitions=3), pipeline.predict_proba(FRAME)
    assert_same(safefit.predict(pipeline, parts, method="predict_proba").mean.compute(scheduler="sync"), expected)
    assert_same(safefit.predict(pipeline, parts, method="predict_proba", out=np.empty_like(expected)).mean, expected)


def test_very_wide_rows_take_fewer_threads_rather_than_a_refusal():
    wide = scipy.sparse.csr_matrix((np.ones(50), (np.arange(50), np.arange(50) % 2)), (50, 2**15))
    model = xgboost.XGBRegressor(**SMALL, max_depth=1).fit(wide, np.arange(50) % 2)
    expected = model.predict(wide)
    assert_same(safefit.predict(model.set_params(n_jobs=16), wide, memory_limit="512KiB").mean, expected)


def test_a_file_that_is_unlike_the_training_set(tmp_path):
    frame = customers()
    model = safefit.XGBClassifier(**SETTINGS).fit(parquet(frame, tmp_path), "label")
    for other, pattern in [
        (frame.assign(city="Rome"), "'city' of .*table.parquet holds 'Rome'"),
        (frame.assign(city=1), "'city' of .*table.parquet .* knows it as text"),
        (frame.assign(age="old"), "'age' of .*table.parquet .* knows it as numbers"),
        (frame.drop(columns="age"), r"table.parquet lacks the column\(s\) 'age'"),
    ]:
        with pytest.raises(ValueError, match=pattern):
            safefit.predict(model, parquet(other, tmp_path))
    with pytest.raises(ValueError, match="takes 4 columns and has no names for them"):
        safefit.predict(safefit.XGBRegressor(**SMALL).fit(X, y), parquet(frame, tmp_path))


@pytest.mark.usefixtures("chunks")
def test_out_is_filled_and_checked(tmp_path):
    model = safefit.XGBClassifier(**SMALL).fit(X, CLASSES)
    out = np.lib.format.open_memmap(tmp_path / "out.npy", "w+", np.float32, (1000, 3))
    assert safefit.predict(model, X, method="predict_proba", out=out).mean is out
    assert_same(np.load(tmp_path / "out.npy"), model.predict_proba(X))
    leaves = safefit.predict(model, X, method="apply", out=np.empty((1000, 12), np.int16)).mean
    np.testing.assert_array_equal(leaves, model.apply(X))
    for bad, error, pattern in [
        (np.empty((999, 3)), ValueError, r"out has shape \(999, 3\), but the result has \(1000, 3\)"),
        (np.empty((1000, 3), int), ValueError, "would change the result"),
        (np.load(tmp_path / "out.npy", "r"), TypeError, "can be written to"),
    ]:
        with pytest.raises(error, match=pattern):
            safefit.predict(model, X, method="predict_proba", out=bad)
    with pytest.raises(ValueError, match="method='shap' is not known"):
        safefit.predict(model, X, method="shap")
    with pytest.raises(ValueError, match="needs a classifier"):
        safefit.predict(safefit.XGBRegressor(**SMALL).fit(X, y).get_booster(), X, method="predict_proba")


def test_pipelines_are_transformed_chunk_by_chunk(chunks, tmp_path):
    frame = customers().astype({"visits": float}).fillna({"city": "none"})
    steps = make_column_transformer((OneHotEncoder(), ["city", "plan"]), (StandardScaler(), ["spend", "age"]))
    pipeline = make_pipeline(steps, "passthrough", make_pipeline(safefit.XGBClassifier(**SMALL)))
    search = GridSearchCV(pipeline, {}, cv=2).fit(frame, frame.label)
    path = parquet(frame.drop(columns="label").iloc[:, ::-1], tmp_path)
    for source in (frame, path, *[pl.scan_parquet(path)] * has(scikit_learn="1.7")):
        expected = search.predict_proba(frame)
        chunks.clear()
        assert_same(safefit.predict(search, source, method="predict_proba").mean, expected)
        assert [chunk.shape[0] for chunk in chunks] == [333, 333, 234]
    texts = [f"{city} {plan}" for city, plan in zip(frame.city, frame.plan, strict=True)]
    words = make_pipeline(TfidfVectorizer(), xgboost.XGBClassifier(**SMALL)).fit(texts, frame.label)
    assert_same(safefit.predict(words, texts).mean, words.predict(texts))


def test_a_step_that_widens_the_table_is_charged(chunks):
    pipeline = make_pipeline(PolynomialFeatures(6), xgboost.XGBRegressor(**SMALL)).fit(X, y)
    assert_same(safefit.predict(pipeline, X, memory_limit="1MiB").mean, pipeline.predict(X))
    assert max(chunk.nbytes for chunk in chunks) < 2**20 / 4


@pytest.mark.usefixtures("chunks")
def test_a_step_whose_rows_depend_on_each_other_gets_them_all():
    pipeline = make_pipeline(FunctionTransformer(lambda X: X - X.mean(0)), xgboost.XGBRegressor(**SMALL)).fit(X, y)
    with pytest.raises(safefit.MemoryBudgetError, match="needs them all at once") as refusal:
        safefit.predict(pipeline, X, memory_limit="64KiB")
    assert_same(safefit.predict(pipeline, X, memory_limit=refusal.value.needed).mean, pipeline.predict(X))


@pytest.mark.parametrize("form", ["csr", "csc", "coo"])
def test_sparse_rows_are_costed_by_their_values(form, chunks):
    random = np.random.default_rng(0)
    rows = np.r_[np.arange(300), random.integers(0, 30, 30_000)]
    wide = scipy.sparse.csr_matrix((np.ones(len(rows)), (rows, random.integers(0, 2**14, len(rows)))), (300, 2**14))
    model = xgboost.XGBRegressor(**SMALL, max_depth=2).fit(wide, np.arange(300))
    assert_same(safefit.predict(model, wide.asformat(form), memory_limit="1MiB").mean, model.predict(wide))
    assert 2 < len(chunks) < 30
    assert max(chunk.nnz for chunk in chunks) < wide.nnz / 2


def test_an_estimators_own_methods_keep_its_limit_and_never_refuse(chunks, tmp_path):
    model, theirs = (each.XGBClassifier(**SMALL).fit(FRAME, CLASSES) for each in (safefit, xgboost))
    options = {"base_margin": X[:, :3], "iteration_range": (1, 3)}
    model.set_params(memory_limit=1)
    assert_same(model.predict_proba(FRAME, **options), theirs.predict_proba(FRAME, **options))
    assert len(chunks) > 1
    assert_same(model.apply(FRAME, (0, 2)), theirs.apply(FRAME, (0, 2)))
    for source in (parquet(FRAME, tmp_path), pa.table(FRAME.iloc[:, ::-1]), batches_of(FRAME, y)):
        assert_same(model.predict(source), theirs.predict(FRAME))
    with pytest.raises(ValueError, match="feature_names mismatch"):
        model.predict(FRAME.iloc[:, ::-1])
    with pytest.raises(safefit.MemoryBudgetError, match="One row does not fit"):
        safefit.predict(model, X, memory_limit=1)


@pytest.mark.usefixtures("chunks")
def test_a_subclass_keeps_its_own_predict():
    class Doubled(safefit.XGBRegressor):
        def predict(self, X):
            return 2 * super().predict(X.fillna(0))

    model = Doubled(**SMALL).fit(FRAME, y)
    assert_same(safefit.predict(model, FRAME).mean, model.predict(FRAME))
    assert_same(model.predict(FRAME), 2 * xgboost.XGBRegressor(**SMALL).fit(X, y).predict(X))


def test_a_chunk_that_runs_out_of_memory_is_halved(monkeypatch):
    model, sizes, call = xgboost.XGBRegressor(**SMALL).fit(X, y), [], Predictor.__call__

    def short_of_memory(self, X, margin):
        if len(X) > 300:
            raise MemoryError
        return sizes.append(len(X)) or call(self, X, margin)

    monkeypatch.setattr(Predictor, "__call__", short_of_memory)
    assert_same(safefit.predict(model, X).mean, model.predict(X))
    assert sizes == [250] * 4


@pytest.mark.slow
def test_measured_peaks_from_a_file_to_predictions(tmp_path):
    code = f"""
        import numpy as np, pandas as pd, pyarrow as pa, safefit, xgboost
        from benchmarks.harness import measured

        path = {str(tmp_path / "table.parquet")!r}
        X = pd.DataFrame(np.random.default_rng(0).normal(size=(1_000_000, 24))).add_prefix("x")
        X.assign(label=X.x0).to_parquet(path, row_group_size=len(X))
        model = safefit.XGBRegressor(n_estimators=1, max_depth=2, n_jobs=1, memory_limit="320MiB")
        out = np.lib.format.open_memmap(path + ".npy", "w+", np.float32, (len(X), 25))
        for call in (
            lambda: model.fit(path, "label"),
            lambda: safefit.predict(model, path, method="contributions", out=out, memory_limit="96MiB"),
            lambda: model.set_params(memory_limit="96MiB").apply(X),
            lambda: model.get_booster().predict(xgboost.DMatrix(X), pred_contribs=True),
        ):
            pa.default_memory_pool().release_unused()
            with measured() as cost:
                call()
            print(cost.peak >> 20)
    """
    fit, contributions, leaves, control = map(int, python(code).split())
    assert fit < 320 < control
    assert contributions < 96
    assert leaves < 96
