"""Fitting from files, datasets and lazy frames."""

import pytest

pytest.importorskip("xgboost")

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import xgboost
from hypothesis import given
from hypothesis import strategies as st

import safefit
from safefit._tables.scans import numbers, spill
from safefit._tables.scans.opening import open_scan
from tests.boosting.problems import assert_same_trees, force
from tests.tables.files import ROWS, SETTINGS, WRITERS, arrow, csv, customers, feather, in_pandas, parquet

FRAME = customers()
X, y = in_pandas(FRAME), FRAME.label
EXPECTED = xgboost.XGBClassifier(**SETTINGS).fit(X, y)


def fit(source, label="label", **arguments):
    return safefit.XGBClassifier(**SETTINGS).fit(source, label, verbose=False, **arguments)


@pytest.fixture(params=["direct", "by columns"])
def _either_way(request, monkeypatch):
    """Real budgets make a copy column by column only of far larger files."""
    monkeypatch.setattr("safefit._tables.scans.base._MAX_BATCH", 20_000)
    monkeypatch.setattr("safefit._tables.scans.base._MIN_BATCH", 20_000)
    if request.param == "by columns":
        monkeypatch.setattr(spill, "_DIRECT_SHARE", 0)
        monkeypatch.setattr(spill, "_GROUP_SHARE", 0)


@pytest.mark.usefixtures("_either_way")
@pytest.mark.parametrize("writer", WRITERS)
def test_the_trees_and_predictions_are_those_of_pandas(writer, tmp_path, monkeypatch):
    force(monkeypatch, "chunks", 12_000)
    model = fit(source := WRITERS[writer](FRAME, tmp_path))
    assert_same_trees(model, EXPECTED)
    for probabilities in (model.predict_proba(source), model.predict_proba(X)):
        np.testing.assert_array_equal(probabilities, EXPECTED.predict_proba(X))


@pytest.mark.parametrize("opened", [str, lambda folder: ds.dataset(folder, partitioning="hive")])
def test_hive_partitions_are_columns(opened, tmp_path):
    frame = FRAME.astype({"plan": object}).assign(year=2020 + FRAME.age % 2)
    ds.write_dataset(
        arrow(frame), tmp_path, format="parquet", partitioning=["year", "city"], partitioning_flavor="hive"
    )
    read = ds.dataset(tmp_path, partitioning="hive").to_table().to_pandas()
    assert {*read.city.dropna()} == {"Zürich", "Oslo", "Łódź", "NA"}
    assert_same_trees(fit(opened(tmp_path)), xgboost.XGBClassifier(**SETTINGS).fit(in_pandas(read), read.label))


def test_partitions_as_polars_writes_them_and_as_dictionaries(tmp_path):
    frame = FRAME.astype({"plan": object})
    pl.from_pandas(frame).write_parquet(tmp_path / "polars", partition_by="member")
    read = frame.sort_values("member", kind="stable")
    assert_same_trees(fit(tmp_path / "polars"), xgboost.XGBClassifier(**SETTINGS).fit(in_pandas(read), read.label))
    frame.assign(year=2020 + frame.age % 2).to_parquet(folder := tmp_path / "pandas", partition_cols=["year", "plan"])
    dataset = ds.dataset(folder, partitioning=ds.HivePartitioning.discover(infer_dictionary=True))
    read = dataset.to_table().to_pandas()
    assert_same_trees(fit(dataset), xgboost.XGBClassifier(**SETTINGS).fit(in_pandas(read), read.label))


@pytest.mark.parametrize("settings", [{"tree_method": "approx"}, {"booster": "dart"}, {"missing": 0}])
def test_other_ways_of_training(settings, tmp_path):
    model = safefit.XGBRegressor(**SETTINGS | settings).fit(path := parquet(FRAME, tmp_path), "label")
    assert_same_trees(model, expected := xgboost.XGBRegressor(**SETTINGS | settings).fit(X, y))
    np.testing.assert_array_equal(model.predict(path), expected.predict(X))


@pytest.mark.parametrize("in_memory", [False, True])
def test_arguments_name_columns(in_memory, tmp_path):
    frame = X.assign(label=y, other=X.age / 9, w=X.age / 50, a=X.age / 99, b=0.5)
    train, valid = frame[:600], frame[600:].iloc[:, ::-1]
    targets, margins = ["label", "other"], ["a", "b"]

    def arguments(train, valid, pick, features):
        return {
            "X": features(train),
            "y": pick(train, targets),
            "sample_weight": pick(train, "w"),
            "base_margin": pick(train, margins),
            "eval_set": [(features(valid), pick(valid, targets))],
            "sample_weight_eval_set": [pick(valid, "w")],
            "base_margin_eval_set": [pick(valid, margins)],
            "verbose": False,
        }

    def stored(part):
        plain = part.astype({"city": object, "plan": object})
        return part if in_memory else parquet(plain, tmp_path, f"{len(part)}.parquet")

    expected = xgboost.XGBRegressor(**SETTINGS).fit(
        **arguments(train, valid, pd.DataFrame.get, lambda part: part[X.columns])
    )
    model = safefit.XGBRegressor(**SETTINGS).fit(**arguments(train, valid, lambda _, names: names, stored))
    assert_same_trees(model, expected)
    assert model.evals_result() == expected.evals_result()
    if not in_memory:
        theirs = expected.predict(valid[X.columns], base_margin=valid[margins])
        np.testing.assert_array_equal(model.predict(stored(valid), base_margin=margins), theirs)
        np.testing.assert_array_equal(model.predict(stored(valid), base_margin=valid[margins]), theirs)


def test_evaluation_sets_of_any_kind(tmp_path):
    path, few = parquet(FRAME, tmp_path), FRAME.city.isna()
    part = parquet(FRAME[few], tmp_path, "no city.parquet")
    model = fit(path, eval_set=[(str(path), "label"), path, (X.iloc[:, ::-1], y), (part, y[few]), [(X[few], y[few])]])
    first, *others = (scores["mlogloss"] for scores in model.evals_result().values())
    assert others[:2] == [first, first]
    assert others[2] == others[3] != first
    assert fit(X, y, eval_set=[(path, "label")]).evals_result()["validation_0"]["mlogloss"] == first


@pytest.mark.parametrize("name", ["query", "qid"])
def test_a_ranker_takes_queries_and_their_weights_from_columns(name, tmp_path):
    qid = np.arange(ROWS) // 30
    path = parquet(FRAME.assign(**{name: qid, "w": 1.0 + qid % 3}), tmp_path)
    given = {} if name == "qid" else {"qid": name}
    model = safefit.XGBRanker(**SETTINGS).fit(path, "label", sample_weight="w", eval_set=[(path, "label")], **given)
    weights = 1.0 + np.arange(30) % 3
    expected = xgboost.XGBRanker(**SETTINGS).fit(
        X, y, qid=qid, sample_weight=weights, eval_set=[(X, y)], eval_qid=[qid]
    )
    assert_same_trees(model, expected)
    assert model.evals_result() == expected.evals_result()
    with pytest.raises(ValueError, match=r"'age' of .*table.parquet varies within a query"):
        model.fit(path, "label", sample_weight="age", **given)
    with pytest.raises(ValueError, match=r"table.parquet must be sorted by the column 'age'"):
        model.fit(path, "label", qid="age")


def test_a_plan_a_checkpoint_and_more_rounds(tmp_path):
    path = parquet(FRAME.assign(w=1.0), tmp_path)
    assert f"{ROWS} rows, 7 columns" in safefit.plan(safefit.XGBClassifier(**SETTINGS), path, "label").details
    begun = safefit.XGBClassifier(**SETTINGS | {"n_estimators": 2})
    begun.fit(path, "label", sample_weight="w", checkpoint=tmp_path / "fit")
    resumed = fit(path, sample_weight="w", checkpoint=tmp_path / "fit")
    assert safefit.report(resumed).resumed_at == 2
    continued = safefit.XGBClassifier(**SETTINGS | {"n_estimators": 2})
    continued.fit(path, "label", sample_weight="w", xgb_model=begun)
    for model in (resumed, continued):
        np.testing.assert_allclose(model.predict_proba(path), EXPECTED.predict_proba(X), atol=1e-6)


@pytest.mark.usefixtures("_either_way")
def test_a_query_that_gives_another_order_each_time_is_run_once():
    frame = pl.DataFrame({"x": np.arange(2000) % 2, "other": 0.0}).with_columns(label=pl.col("x"))
    query = frame.lazy().sort(pl.int_range(pl.len()).shuffle())
    assert not query.collect().equals(query.collect())
    assert fit(query).score(frame.drop("label").to_pandas(), frame["label"]) == 1


def test_a_query_that_passes_the_limit_is_reported():
    held = []

    def greedy(frame):
        held.append(np.ones(2**24))
        return frame

    model = safefit.XGBRegressor(n_estimators=1, n_jobs=1).fit(pd.DataFrame({"x": [0.0, 1]}), [0, 1])
    with pytest.warns(safefit.FallbackWarning, match="polars took .* and 8.0 MiB is allowed"):
        safefit.predict(model, pl.LazyFrame({"x": [0.0, 1]}).map_batches(greedy), memory_limit="8MiB")


@given(st.lists(st.integers(0, 40), min_size=1, max_size=4), st.integers(1, 50), st.integers(1, 50), st.booleans())
def test_chunks_hold_the_rows_wherever_files_and_batches_end(lengths, batch_rows, rows, is_spilled):
    values = np.arange(sum(lengths))
    parts = [
        pa.table({"x": part, "parity": (part % 2).astype(str)}) for part in np.split(values, np.cumsum(lengths)[:-1])
    ]
    scan = open_scan(ds.dataset(parts))
    scan = spill.Spill(scan, [["x"], ["parity"]], 2**20) if is_spilled else scan
    scan.batch_rows = lambda *_: batch_rows
    chunks = list(numbers.matrices(scan, ["parity", "x"], {"parity": ["1", "0"]}, rows, 2**20))
    assert all(len(chunk) == rows for chunk in chunks[:-1])
    np.testing.assert_array_equal(np.vstack([np.empty((0, 2)), *chunks]), np.c_[1 - values % 2, values])


def test_which_queries_are_read_by_columns(tmp_path):
    query, age = pl.scan_parquet(parquet(FRAME, tmp_path)), pl.col("age")
    orderly = [query, query.drop("age"), query.drop_nulls(), query.filter(age > 30).with_columns(a=age.log() * 2)]
    others = [query.unique(), query.sort("age"), query.with_columns(age.shuffle()), query.join(query, "age")]
    assert [open_scan(each).is_columnar for each in orderly + others] == [True] * 4 + [False] * 4


def test_without_pandas_chunks_are_arrow_tables(tmp_path, monkeypatch):
    pytest.importorskip("xgboost", "3.1")
    monkeypatch.setattr("safefit._boosting.data.scans.find_spec", lambda _: None)
    model = fit(path := parquet(FRAME, tmp_path))
    np.testing.assert_array_equal(model.predict_proba(path), EXPECTED.predict_proba(X))


def test_errors_name_the_file_and_the_column(tmp_path):
    def refused(source, pattern, label="label", error=ValueError):
        with pytest.raises(error, match=pattern):
            fit(source, label)

    def changed(**columns):
        return parquet(FRAME.assign(**columns), tmp_path, "odd.parquet")

    refused(tmp_path / "absent.parquet", "absent.parquet", error=FileNotFoundError)
    refused(tmp_path, "no Parquet or Arrow file", error=FileNotFoundError)
    refused(changed(), r"odd.parquet lacks the column\(s\) 'target'", "target")
    refused(changed(), r"odd.parquet has 900 rows, but y has shape \(5,\)", y[:5])
    refused(changed(), r"'city' of .*odd.parquet has the type .*y must be numbers", "city")
    refused(changed(), r"'visits' of .*odd.parquet has nulls", "visits")
    refused(changed(day=pd.Timestamp("2020")), r"'day' of .*odd.parquet has the type timestamp")
    refused(changed(tags=[[1]] * ROWS), r"'tags' of .*odd.parquet has the type list")
    refused(changed(**{"a<b": 1}), r"Rename the column 'a<b' of .*odd.parquet")
    refused(parquet(FRAME[:0], tmp_path), "table.parquet has no rows")
    refused(csv(FRAME, tmp_path), r"table.csv is a CSV file.*scan_csv\(.*table.csv'\).*dataset\(")
    with pytest.raises(ValueError, match=r"'city' of .*odd.parquet .* needs enable_categorical=True"):
        safefit.XGBClassifier(enable_categorical=False).fit(changed(), "label")


@pytest.mark.parametrize("opened", [str, ds.dataset])
def test_files_that_disagree(opened, tmp_path):
    parquet(FRAME, tmp_path, "a.parquet")
    for other, pattern in [
        (FRAME.drop(columns="age"), r"b.parquet lacks the column\(s\) 'age', unlike .*a.parquet"),
        (FRAME.astype({"age": str}), r"'age' is \w*string in .*b.parquet, but int64 in .*a.parquet"),
    ]:
        parquet(other, tmp_path, "b.parquet")
        with pytest.raises(ValueError, match=pattern):
            fit(opened(tmp_path))


@pytest.mark.parametrize("writer", [parquet, feather])
@pytest.mark.parametrize("damage", ["emptied", "cut", "overwritten"])
def test_a_damaged_file_is_named(writer, damage, tmp_path):
    data = (path := writer(FRAME, tmp_path)).read_bytes()
    middle = len(data) // 4
    overwritten = data[:middle] + b"\xff" * middle + data[2 * middle :]
    path.write_bytes({"emptied": b"", "cut": data[:-100], "overwritten": overwritten}[damage])
    with pytest.raises(ValueError, match=f"{path.name} .*damaged"):
        fit(tmp_path)


def test_a_column_that_names_the_rows_is_refused_before_it_fills_the_budget(tmp_path):
    pq.write_table(pa.table({"id": np.arange(200_000).astype(str), "label": np.zeros(200_000)}), tmp_path / "ids")
    with pytest.raises(safefit.MemoryBudgetError, match=r"'id' of .*ids has [\d,]+ categories or more"):
        safefit.XGBRegressor(**SETTINGS, memory_limit="48MiB").fit(tmp_path / "ids", "label")


@pytest.mark.parametrize("budget", [16 * 2**20, 2**30])
def test_what_arrow_holds_does_not_grow_with_the_row_group(budget, tmp_path):
    values = np.random.default_rng(0).normal(size=1_500_000)
    pq.write_table(pa.table({"a": values, "b": values}), tmp_path / "one", row_group_size=len(values))
    before, scan = pa.total_allocated_bytes(), spill.within(open_scan(tmp_path / "one"), ["a", "b"], budget)
    assert isinstance(scan, spill.Spill) == (budget < 2**30)
    held = [pa.total_allocated_bytes() - before for _ in scan.batches(["a", "b"], 10_000)]
    assert max(held) < min(scan.reading_bytes(["a", "b"], budget), values.nbytes)


def test_the_limit_that_a_refusal_names_allows_for_larger_batches(tmp_path):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(5000, 200))).add_prefix("x")
    frame.assign(label=frame.x0).to_parquet(path := tmp_path / "wide.parquet")
    with pytest.raises(safefit.MemoryBudgetError) as refusal:
        safefit.XGBRegressor(n_estimators=1, max_depth=1, n_jobs=1, memory_limit="20MiB").fit(path, "label")
    model = safefit.XGBRegressor(n_estimators=1, max_depth=1, n_jobs=1, memory_limit=refusal.value.needed)
    assert safefit.report(model.fit(path, "label")).status == "finished"
