import collections
import os
import shutil
import signal
import tempfile

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
import xgboost
from hypothesis import given, settings
from hypothesis import strategies as st

import safefit
from tests.boosting.problems import SMALL, assert_same_trees, batches_of, force, strategy, table
from tests.support.versions import has, needs

X, y = table()
WEIGHTS = np.random.default_rng(1).uniform(size=len(y))
FRAME = pd.DataFrame({"a": X[:, 0], "n": (9 * X[:, 1]).astype(int), "c": pd.cut(X[:, 2], 5, labels=list("vwxyz"))})
TABLES = {
    "array": X,
    "fortran float32": np.asfortranarray(X, np.float32),
    "missing": np.where(np.linspace(-1, 2, 6) < X, np.nan, X),
    "bool": X > 0,
    "list": X.tolist(),
    "csr": scipy.sparse.csr_array(X * (X > 0)),
    "coo": scipy.sparse.coo_matrix(X * (X > 0)),
    "pandas": FRAME.assign(n=FRAME.n.astype("Int64").mask(X[:, 3] > 1)),
    "polars": pl.from_pandas(FRAME).cast({"c": pl.Enum(list("vwxyz"))}),
    "arrow": pa.Table.from_pandas(FRAME.mask(X[:, 3:] > 1)),
}


@pytest.fixture(autouse=True)
def temporary(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", None)
    yield tmp_path
    assert list(tmp_path.glob("safefit*")) == []


@pytest.fixture(params=["chunks", "pages"])
def matrix(request, monkeypatch):
    force(monkeypatch, request.param)
    return request.param


@pytest.mark.parametrize("kind", [kind for kind in TABLES if kind not in ("polars", "arrow") or has(xgboost="3.1")])
@pytest.mark.parametrize("route", ["whole", "chunks", "pages"])
def test_every_route_grows_upstreams_trees(kind, route, monkeypatch):
    force(monkeypatch, route)
    inputs, parameters = TABLES[kind], SMALL | {"enable_categorical": True, "subsample": 0.8, "max_bin": 32}
    options = {"sample_weight": WEIGHTS, "base_margin": X[:, 4], "eval_set": [(inputs, -y)], "verbose": False}
    ours, theirs = (library.XGBRegressor(**parameters).fit(inputs, y, **options) for library in (safefit, xgboost))
    assert_same_trees(ours, theirs)
    assert ours.evals_result() == theirs.evals_result()
    np.testing.assert_array_equal(ours.predict(inputs), theirs.predict(inputs))
    assert ("paged" in strategy(ours), "chunks" in strategy(ours)) == (route == "pages", route == "chunks")


@settings(max_examples=10)
@given(st.lists(st.integers(0, 3000), max_size=6), st.sampled_from(["XGBRegressor", "XGBRFRegressor"]))
def test_batches_may_be_cut_anywhere(cuts, name):
    parts = (np.split(column, sorted(cuts)) for column in (X, y, WEIGHTS))
    ours = getattr(safefit, name)(**SMALL).fit(list(zip(*parts, strict=True)))
    assert_same_trees(ours, getattr(xgboost, name)(**SMALL).fit(X, y, sample_weight=WEIGHTS))


def test_classes_early_stopping_and_evaluation_batches(matrix):
    order = np.argsort(y)
    inputs, labels = X[order], np.digitize(y[order], [-1, 0, 1])
    held_out, scores = table(900, seed=1)
    held_out = held_out, np.digitize(scores, [-1, 0, 1])
    parameters = SMALL | {"n_estimators": 50, "learning_rate": 0.8, "early_stopping_rounds": 2}
    theirs = xgboost.XGBClassifier(**parameters).fit(inputs, labels, eval_set=[(inputs, labels), held_out], verbose=0)
    train = batches_of(inputs, labels)
    ours = safefit.XGBClassifier(**parameters).fit(train, eval_set=[train, batches_of(*held_out)], verbose=0)
    assert ours.best_iteration == theirs.best_iteration < 40
    np.testing.assert_array_equal(ours.predict_proba(X), theirs.predict_proba(X))
    assert ours.evals_result() == theirs.evals_result()


@pytest.mark.parametrize("convert", [pd.DataFrame, pytest.param(pl.from_pandas, marks=needs(xgboost="3.1"))])
def test_batches_may_each_know_only_their_own_categories(matrix, convert):
    frame = FRAME.sort_values("c", ascending=False)
    targets = y[frame.index]
    batches = [(convert(a.assign(c=a.c.astype(str).astype("category"))), b) for a, b in batches_of(frame, targets)]
    ours = safefit.XGBRegressor(enable_categorical=True, **SMALL).fit(batches, eval_set=[batches[::-1]], verbose=0)
    theirs = xgboost.XGBRegressor(enable_categorical=True, **SMALL).fit(
        frame, targets, eval_set=[(FRAME, y)], verbose=0
    )
    np.testing.assert_array_equal(ours.predict(convert(FRAME)), theirs.predict(FRAME))
    assert ours.evals_result()["validation_0"]["rmse"] == pytest.approx(theirs.evals_result()["validation_0"]["rmse"])


@pytest.mark.parametrize("way", ["column", "qid", "group", "table"])
def test_queries_may_span_batches(matrix, way):
    frame, labels, qid = FRAME[["a", "n"]], np.digitize(y, [0, 1]), np.arange(3000) // 30
    theirs = xgboost.XGBRanker(**SMALL).fit(frame, labels, qid=qid, sample_weight=WEIGHTS[:100])
    ours = safefit.XGBRanker(**SMALL)
    if way == "column":
        ours.fit([(a, b, WEIGHTS[a.qid.unique()]) for a, b in batches_of(frame.assign(qid=qid), labels)])
    elif way == "table":
        ours.fit(frame.assign(qid=qid), labels, sample_weight=WEIGHTS[:100])
    else:
        ours.fit(batches_of(frame, labels), sample_weight=WEIGHTS[:100], **{way: qid if way == "qid" else [30] * 100})
    assert_same_trees(ours, theirs)


def test_a_reader_may_reuse_its_buffer(matrix):
    class Reader:
        def __iter__(self):
            inputs, targets = np.empty((100, 6)), np.empty(100)
            for inputs[:], targets[:] in batches_of(X, y, size=100):
                yield inputs, targets

    assert_same_trees(safefit.XGBRegressor(**SMALL).fit(Reader()), xgboost.XGBRegressor(**SMALL).fit(X, y))


@pytest.mark.parametrize("mode", ["r", "r+", "c"])
def test_a_memmap_keeps_its_changes(matrix, mode, tmp_path):
    np.save(tmp_path / "X.npy", X)
    mapped = np.load(tmp_path / "X.npy", mode)
    if mode != "r":
        mapped[:, 0] = y
    expected = xgboost.XGBRegressor(**SMALL).fit(np.array(mapped), y)
    assert_same_trees(safefit.XGBRegressor(**SMALL).fit(mapped, y), expected)


class Shuffled:
    def __iter__(self):
        order = np.random.permutation(len(y))
        return iter(batches_of(X[order], y[order]))


class Spent:
    def __init__(self):
        self.batches = iter(batches_of(X, y))

    def __iter__(self):
        return self.batches


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        (iter(batches_of(X, y)), "only once"),
        (Spent(), "ended early"),
        (Shuffled(), "turn shuffling off"),
        ([], "no rows"),
        ([(X, y), (X[:, 1:], y)], r"Batch 1 of X differs from the first in its columns: \[5\] against \[6\]"),
        ([(FRAME, y), (FRAME[["a", "c"]], y)], r"Batch 1 of X: its X lacks the column\(s\) 'n'"),
        ([(FRAME[["a", "c"]], y), (FRAME, y)], r"Batch 1 of X: its X has the column\(s\) 'n'"),
        ([(FRAME, y), (FRAME.assign(c=1.0), y)], "in its columns"),
        ([(y, X)], "Batch 0 of X .* swap them"),
        ([(X, y), (X, np.where(y > 0, "yes", "no"))], "Batch 1 of X: its y must hold only numbers"),
        ([(X, None)], "Batch 0 of X: its y is None"),
        ([(X, y), (X, y, WEIGHTS)], "in its weights"),
        ([(X, y), (X, y[1:])], "3000 rows, but its y has"),
        ([(X, y), X], "Batch 1 of X is not"),
        (X, "requires y"),
    ],
)
def test_bad_batches(batches, message):
    model = safefit.XGBRegressor(enable_categorical=True)
    with pytest.raises((TypeError, ValueError), match=message):
        model.fit(batches)
    assert not model.__sklearn_is_fitted__()


def test_batches_need_the_histogram_method():
    with pytest.raises(ValueError, match="tree_method='hist'"):
        safefit.XGBRegressor(tree_method="exact").fit(batches_of(X, y))


@pytest.mark.parametrize("full_from", [0, 3])
def test_a_full_disk(full_from, monkeypatch):
    force(monkeypatch, "pages")
    free = iter([2**40] * full_from)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: collections.namedtuple("Usage", "free")(next(free, 0)))
    with pytest.raises(OSError, match="TMPDIR"):
        safefit.XGBRegressor(**SMALL).fit(X, y)


@pytest.mark.parametrize("when", [7, 14, 22, "training"])
def test_ctrl_c_is_heard_and_leaves_no_pages(when, monkeypatch, temporary):
    force(monkeypatch, "pages")
    reads = iter(range(10**6))

    class Reader:
        def __iter__(self):
            for batch in batches_of(X, y):
                if next(reads) == when:
                    os.kill(os.getpid(), signal.SIGINT)
                yield batch

    class Interrupt(xgboost.callback.TrainingCallback):
        def after_iteration(self, *_):
            assert list(temporary.glob("safefit*/*.page"))
            raise KeyboardInterrupt if when == "training" else AssertionError

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        safefit.XGBRegressor(callbacks=[Interrupt()]).fit(Reader())
    assert signal.signal(signal.SIGINT, previous) is signal.default_int_handler


def test_the_pages_of_a_killed_fit_are_removed_and_those_of_a_live_one_are_not(monkeypatch, temporary):
    force(monkeypatch, "pages")
    (temporary / "safefit-pages-dead").mkdir()
    (temporary / "safefit-pages-dead/matrix.page").touch()

    class Nested(xgboost.callback.TrainingCallback):
        def after_iteration(self, *_):
            safefit.XGBRegressor(**SMALL).fit(X, y)

    assert_same_trees(
        safefit.XGBRegressor(callbacks=[Nested()], **SMALL).fit(X, y), xgboost.XGBRegressor(**SMALL).fit(X, y)
    )


def test_categories_keep_their_dtype():
    frame = pd.DataFrame({"k": pd.Categorical((X[:, 0] > 0).astype("int32"))})
    ours = safefit.XGBRegressor(enable_categorical=True, **SMALL).fit(batches_of(frame, y))
    expected = xgboost.XGBRegressor(enable_categorical=True, **SMALL).fit(frame, y).predict(frame)
    np.testing.assert_array_equal(ours.predict(frame), expected)
