import pickle

import pytest

pytest.importorskip("xgboost")

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import xgboost
from hypothesis import given, settings
from hypothesis import strategies as st

import safefit
from safefit._boosting.data.encoding import _cut, _stored_in
from safefit._boosting.upstream import CUTS_NAMES
from tests.boosting.problems import SMALL, assert_same_trees, batches_of, force, table
from tests.support.versions import needs

CODES = np.arange(200) % 4
TARGETS = CODES.astype(float)
EXACT = {"n_estimators": 3, "learning_rate": 1, "reg_lambda": 0, "n_jobs": 1, "enable_categorical": True}
ALPHABETS = {
    "ASCII": ["a", "c", "e", "g"],
    "Latin": ["NA", "Zürich", "Łódź", "Köln"],
    "cut alike": ["é", "è", "ê", "ë"],
    "awkward": ["", "東京", '"\\u00e9', "🙂\n"],
}
LIBRARIES = {
    "pandas": lambda frame: frame,
    "polars": pl.from_pandas,
    "Arrow": lambda frame: pa.Table.from_pandas(frame, preserve_index=False),
}
by_name = needs(xgboost="3.1")


def frame_of(levels, order=(0, 1, 2, 3)):
    city = pd.Categorical.from_codes(CODES, levels).reorder_categories([levels[at] for at in order])
    return pd.DataFrame({"x": 0.0, "city": city})


def assert_right(predictions, expected=TARGETS):
    np.testing.assert_allclose(predictions, expected, atol=1e-3)


@by_name
@pytest.mark.parametrize("route", ["whole", "chunks"])
@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("alphabet", ALPHABETS)
def test_categories_keep_their_meaning(alphabet, library, route, monkeypatch):
    force(monkeypatch, route)
    levels = ALPHABETS[alphabet]
    others = [convert(frame_of(levels, (2, 0, 3, 1))) for convert in LIBRARIES.values()]
    train = LIBRARIES[library](frame_of(levels))
    model = safefit.XGBRegressor(**EXACT).fit(train, TARGETS, eval_set=[(X, TARGETS) for X in others], verbose=False)
    assert all(scores["rmse"][-1] < 1e-3 for scores in model.evals_result().values())
    for X in [train, *others]:
        assert_right(model.predict(X))
        assert_right(safefit.predict(model, X[3:]).mean, TARGETS[3:])
        np.testing.assert_array_equal(model.apply(X), model.apply(train))
    assert_right(model.predict(others[1].lazy()))


@by_name
@settings(max_examples=15)
@given(
    st.lists(st.text(st.sampled_from("abé東🙂"), max_size=3), min_size=4, max_size=4, unique=True),
    st.permutations(range(4)),
    st.permutations(list(LIBRARIES.values())),
)
def test_any_names_in_batches_of_any_library(levels, order, converters):
    frame = frame_of(levels).sort_values("city")
    parts = batches_of(frame, TARGETS[frame.index], size=70)
    batches = [
        (convert(X.assign(city=X.city.cat.remove_unused_categories()).iloc[:, :: (-1) ** at]), y)
        for at, (convert, (X, y)) in enumerate(zip(converters, parts, strict=True))
    ]
    model = safefit.XGBRegressor(**EXACT).fit(batches, eval_set=[batches[1:]], verbose=False)
    assert model.evals_result()["validation_0"]["rmse"][-1] < 1e-3
    assert_right(model.predict(converters[2](frame_of(levels, order))))


@by_name
@pytest.mark.parametrize("suffix", ["json", "ubj"])
@pytest.mark.parametrize("alphabet", ALPHABETS)
def test_a_saved_model_works_in_plain_xgboost_and_keeps_its_names(alphabet, suffix, tmp_path):
    frame, path = frame_of(ALPHABETS[alphabet]), tmp_path / f"model.{suffix}"
    model = safefit.XGBRegressor(**EXACT).fit(frame, TARGETS)
    assert_same_trees(model, xgboost.XGBRegressor(**EXACT).fit(frame, TARGETS))
    model.save_model(path)
    plain, ours = xgboost.XGBRegressor(), safefit.XGBRegressor()
    plain.load_model(path)
    ours.load_model(path)
    assert_right(plain.predict(frame))
    other = pl.from_pandas(frame_of(ALPHABETS[alphabet], (3, 2, 1, 0)))[::-1]
    assert_right(ours.predict(other), TARGETS[::-1])
    assert_right(safefit.predict(plain, other).mean, TARGETS[::-1])


@by_name
@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("alphabet", ALPHABETS)
def test_training_goes_on_with_the_same_meaning(alphabet, library, tmp_path):
    levels, slow = ALPHABETS[alphabet], EXACT | {"learning_rate": 0.3}
    first, later = LIBRARIES[library](frame_of(levels)), frame_of(levels, (3, 1, 0, 2))
    expected = safefit.XGBRegressor(**slow | {"n_estimators": 6}).fit(first, TARGETS).predict(first)
    begun = safefit.XGBRegressor(**slow).fit(first, TARGETS, checkpoint=tmp_path / "fit")
    resumed = safefit.XGBRegressor(**slow | {"n_estimators": 6}).fit(first, TARGETS, checkpoint=tmp_path / "fit")
    assert_right(resumed.predict(later), expected)
    for X in (later, pl.from_pandas(later)):
        assert_right(safefit.XGBRegressor(**slow).fit(X, TARGETS, xgb_model=begun).predict(later), expected)


def as_released(frame):
    """An estimator with no record of its names, as 0.1.0 pickled them."""
    model = safefit.XGBRegressor(**EXACT)
    vars(model).update(vars(xgboost.XGBRegressor(**EXACT).fit(frame, TARGETS)))
    return pickle.loads(pickle.dumps(model))


@by_name
def test_how_xgboost_cuts_names():
    levels = ALPHABETS["Latin"]
    assert _stored_in(as_released(frame_of(levels)).get_booster()) == {
        1: _cut(levels) if CUTS_NAMES else [name.encode() for name in levels]
    }


@by_name
@pytest.mark.parametrize("library", LIBRARIES)
def test_names_are_recovered_from_a_model_with_no_record(library):
    levels = ALPHABETS["Latin"]
    train = LIBRARIES[library](frame_of(levels))
    model = as_released(train.cast({"city": pl.Enum(levels)}) if library == "polars" else train)
    for convert in LIBRARIES.values():
        assert_right(model.predict(convert(frame_of(levels, (3, 2, 1, 0)))))
    for row in (0, 1):
        assert_right(
            model.predict(
                pl.from_pandas(frame_of(levels)[row : row + 1].astype({"city": str}).astype({"city": "category"}))
            ),
            [row],
        )


@by_name
@pytest.mark.skipif(not CUTS_NAMES, reason="this XGBoost stores names whole")
def test_names_that_cannot_be_recovered_are_refused():
    levels = ALPHABETS["cut alike"]
    model = as_released(frame_of(levels))
    assert_right(model.predict(frame_of(levels)))
    with pytest.raises(ValueError, match="categories of training, in the same order"):
        model.predict(frame_of(levels, (3, 2, 1, 0)))
    with pytest.raises(ValueError, match="cannot be continued"):
        safefit.XGBRegressor(**EXACT).fit(frame_of(levels), TARGETS, xgb_model=model)


@by_name
@pytest.mark.parametrize("levels", [ALPHABETS["ASCII"], ALPHABETS["Latin"], [1, 3, 5, 7]])
def test_an_unseen_category_is_not_taken_for_its_neighbour(levels):
    frame, unseen = frame_of(levels), "B" if isinstance(levels[0], str) else 2
    model = safefit.XGBRegressor(**EXACT).fit(frame, TARGETS)
    assert_right(model.predict(frame.assign(city=frame.city.cat.add_categories([unseen]))))
    other = frame_of([unseen, *levels[1:]])
    for call in (
        model.predict,
        lambda X: safefit.predict(model, X),
        lambda X: model.fit(frame, TARGETS, eval_set=[(X, TARGETS)]),
    ):
        with pytest.raises(xgboost.core.XGBoostError, match=f"'city' holds {unseen!r}"):
            call(other)


@by_name
@pytest.mark.parametrize("alphabet", ["Latin", "cut alike"])
def test_classifiers_and_rankers(alphabet):
    frame, other = (frame_of(ALPHABETS[alphabet], order) for order in [(0, 1, 2, 3), (3, 2, 1, 0)])
    classifier = safefit.XGBRFClassifier(n_estimators=3, colsample_bynode=1, enable_categorical=True).fit(frame, CODES)
    assert classifier.score(pl.from_pandas(other), CODES) == 1
    np.testing.assert_array_equal(classifier.predict_proba(other), classifier.predict_proba(frame))
    frame, other = (X.assign(qid=np.arange(200) // 20)[["qid", "x", "city"]] for X in (frame, other))
    ranker = safefit.XGBRanker(enable_categorical=True, **SMALL).fit(frame, CODES, eval_set=[(other, CODES)], verbose=0)
    assert ranker.score(other, CODES) == ranker.evals_result()["validation_0"]["ndcg@32"][-1] == 1
    np.testing.assert_array_equal(safefit.predict(ranker, other).mean, ranker.predict(frame))


X, y = table(600, 3)
FRAME = pd.DataFrame(X, columns=["a", "b", "c"])


@pytest.mark.parametrize("library", LIBRARIES)
def test_columns_are_matched_by_name(library):
    convert, expected = LIBRARIES[library], xgboost.XGBRegressor(**SMALL).fit(FRAME, y)
    shuffled = FRAME[["c", "a", "b"]]
    batches = [(convert(FRAME[:250]), y[:250]), (convert(shuffled[250:]), pd.Series(y[250:], dtype="Float64"))]
    model = safefit.XGBRegressor(**SMALL).fit(batches, eval_set=[batches[::-1], (shuffled, y), batches], verbose=0)
    assert_same_trees(model, expected)
    assert len({round(scores["rmse"][-1], 6) for scores in model.evals_result().values()}) == 1
    np.testing.assert_array_equal(
        safefit.predict(model, convert(shuffled.assign(id="x"))).mean, expected.predict(FRAME)
    )
    with pytest.raises(ValueError, match=r"X lacks the column\(s\) 'b'"):
        safefit.predict(model, convert(FRAME.rename(columns={"b": "B"})))
    with pytest.raises(ValueError, match="feature_names mismatch"):
        model.predict(shuffled)


def test_series_and_other_byte_orders():
    model = safefit.XGBRegressor(**SMALL).fit(FRAME[["a"]], y)
    for vector in (FRAME.a, FRAME.a.rename(None), pl.Series(X[:, 0]), X[:, 0], X[:, :1].astype(">f8")):
        np.testing.assert_array_equal(safefit.predict(model, vector).mean, model.predict(FRAME[["a"]]))
    model = safefit.XGBRegressor(**SMALL).fit(FRAME, y)
    assert safefit.predict(model, FRAME.iloc[5, ::-1]).mean == model.predict(FRAME)[5]
    swapped = safefit.XGBRegressor(**SMALL).fit(X.astype(">f8"), y)
    np.testing.assert_array_equal(swapped.predict(X.astype(">f8")), model.predict(FRAME))


def test_what_is_no_table():
    model = safefit.XGBClassifier(**SMALL).fit(X, y > 0)
    for bad, cause in [
        (None, "X is None"),
        ({"a": y}, "X is a dict"),
        (iter([X]), "each batch"),
    ]:
        with pytest.raises(TypeError, match=cause):
            safefit.predict(model, bad)
    with pytest.raises(TypeError, match="Batch 0 of X: its y must hold only numbers"):
        model.fit([(X, pd.Series(np.where(y > 0, "yes", "no")))])
    with pytest.raises(ValueError, match=r"eval_set\[0\] has 2 columns, but X has 3"):
        model.fit([(X, y > 0)], eval_set=[[(X[:, 1:], y > 0)]])
