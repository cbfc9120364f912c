import inspect
import itertools
import json
import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
import sklearn
import xgboost
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import safefit
from tests.support.tools import python
from tests.support.versions import needs

NAMES = ["XGBClassifier", "XGBRegressor", "XGBRanker", "XGBRFClassifier", "XGBRFRegressor"]
SMALL = {"n_estimators": 5, "n_jobs": 1, "random_state": 0}

_rng = np.random.default_rng(0)
X = _rng.normal(size=(300, 5))
y = (X[:, 0] + X[:, 1] ** 2 + _rng.normal(size=300) > 1).astype(int)


def fitted(library, name, inputs=X, fit=None, **parameters):
    groups = {"qid": np.arange(300) // 30} if name == "XGBRanker" else {}
    return getattr(library, name)(**SMALL | parameters).fit(inputs, y, **groups, **fit or {})


def margins(model, inputs=X):
    return model.predict(inputs, output_margin=True)


@pytest.mark.parametrize("name", NAMES)
def test_it_is_upstreams_estimator(name, tmp_path):
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # XGBoost warns of parameters that it does not know.
        warnings.filterwarnings("ignore", "`XGBRF.*` is deprecated")
        ours = fitted(safefit, name, memory_limit="1GiB")
    theirs = fitted(xgboost, name)

    assert isinstance(ours, type(theirs))
    assert set(inspect.signature(ours.fit).parameters) >= set(inspect.signature(theirs.fit).parameters)
    np.testing.assert_equal(clone(ours).get_params(), theirs.get_params() | {"memory_limit": "1GiB", "to_cpu": True})
    ours.save_model(tmp_path / "model.json")
    plain, reloaded = type(theirs)(), type(ours)()
    plain.load_model(tmp_path / "model.json")
    reloaded.load_model(tmp_path / "model.json")
    for model in (ours, plain, reloaded, pickle.loads(pickle.dumps(ours))):
        np.testing.assert_array_equal(margins(model), margins(theirs))
    assert b"safefit._" not in pickle.dumps(ours)
    assert safefit.report(ours).stop_reason == "all rounds were trained"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", NAMES)
def test_it_passes_the_estimator_checks_that_upstream_passes(name):
    def passed(library):
        results = check_estimator(getattr(library, name)(**SMALL), on_fail=None)
        return {result["check_name"] for result in results if result["status"] == "passed"}

    upstream = passed(xgboost)
    assert len(upstream) > 10
    assert upstream - passed(safefit) == set()


def squared_error(y_true, y_pred):
    return y_pred - y_true, np.ones_like(y_true)


FRAME = pd.DataFrame({"a": X[:, 0], "b": pd.Categorical(np.where(X[:, 1] ** 2 > 1, "far", "near"))})


@pytest.mark.parametrize(
    ("inputs", "parameters"),
    [
        (FRAME, {"enable_categorical": True}),
        (X, {"objective": squared_error}),
        (np.where(X > 1, -999, X), {"missing": -999}),
        (X, {"booster": "gblinear"}),
        (X, {"booster": "dart", "rate_drop": 0.3}),
        (X, {"subsample": 0.5, "tree_method": "approx"}),
        (X, {"n_estimators": 0}),
        (X, {"n_estimators": 80, "early_stopping_rounds": 3, "fit": {"eval_set": [(-X, y)], "verbose": False}}),
    ],
    ids=["categorical", "custom objective", "missing", "linear", "dart", "approx", "no trees", "early stopping"],
)
def test_predictions_are_upstreams_also_after_release_and_copying(inputs, parameters):
    expected = margins(fitted(xgboost, "XGBRegressor", inputs, **parameters), inputs)
    ours = fitted(safefit, "XGBRegressor", inputs, **parameters)
    twin = safefit.to_cpu(ours, copy=True)
    safefit.release(ours)
    for model in (ours, twin):
        np.testing.assert_array_equal(margins(model, inputs), expected)
    assert twin.get_booster() is not ours.get_booster()


def test_continued_training():
    ours, theirs = (
        fitted(library, "XGBClassifier", fit={"xgb_model": fitted(library, "XGBClassifier")})
        for library in (safefit, xgboost)
    )
    np.testing.assert_array_equal(margins(ours), margins(theirs))
    assert (ours.get_booster().num_boosted_rounds(), safefit.report(ours).steps) == (10, 5)


def test_a_reused_early_stopping_starts_fresh():
    def rounds_of_two_fits(library):
        model = library.XGBClassifier(
            n_estimators=99, learning_rate=0.1, callbacks=[xgboost.callback.EarlyStopping(rounds=3)]
        )
        arguments = {"eval_set": [(X[200:], y[200:])], "verbose": False}
        return [model.fit(X[:200], y[:200], **arguments).get_booster().num_boosted_rounds() for _ in range(2)]

    first, second = rounds_of_two_fits(xgboost)
    assert second < first
    assert rounds_of_two_fits(safefit) == [first, first]


@needs(**{"scikit-learn": "1.7"})
def test_a_parallel_search_over_a_pipeline_routes_weights():
    def search(library):
        model = (
            library.XGBClassifier(**SMALL).set_fit_request(sample_weight=True).set_score_request(sample_weight=False)
        )
        pipeline = make_pipeline(StandardScaler().set_fit_request(sample_weight=False), model)
        grid = GridSearchCV(pipeline, {"xgbclassifier__max_depth": [1, 3]}, cv=2, n_jobs=2)
        return grid.fit(X, y, sample_weight=1 + 9 * y)

    with sklearn.config_context(enable_metadata_routing=True):
        ours, theirs = search(safefit), search(xgboost)
        for model in (safefit.to_cpu(ours, copy=True), safefit.to_cpu(ours)):
            np.testing.assert_array_equal(model.predict_proba(X), theirs.predict_proba(X))
    assert safefit.report(ours).steps == 5


class Subclass(safefit.XGBRegressor):
    def __init__(self, *, max_depth=2, **kwargs):
        super().__init__(max_depth=max_depth, **kwargs)


def test_a_users_subclass_keeps_every_parameter():
    model = clone(Subclass(memory_limit="1GiB", n_estimators=3)).fit(X, y)
    assert (model.max_depth, model.memory_limit, model.n_estimators) == (2, "1GiB", 3)
    assert type(pickle.loads(pickle.dumps(model))) is Subclass


def booster_device(model):
    return json.loads(model.get_booster().save_config())["learner"]["generic_param"]["device"]


@pytest.mark.filterwarnings("ignore:.*(GPU|CUDA)")
def test_a_booster_asked_to_train_on_cuda_is_told_to_use_the_cpu(monkeypatch):
    """With no GPU, XGBoost resets the device itself, so this watches what the booster is told."""
    told, set_param = [], xgboost.Booster.set_param

    def watching(self, params, value=None):
        if not isinstance(params, str) and "device" in dict(params):
            told.append(dict(params)["device"])
        set_param(self, params, value)

    monkeypatch.setattr(xgboost.Booster, "set_param", watching)
    fitted(safefit, "XGBClassifier", device="cuda", to_cpu=False)
    assert "cpu" not in told
    model = fitted(safefit, "XGBClassifier", device="cuda")
    assert (told[-1], clone(model).get_params()["device"]) == ("cpu", "cuda")
    model.set_params(n_jobs=2)
    assert told[-1] == "cpu"


@pytest.mark.gpu
def test_on_cuda_the_booster_ends_on_the_cpu():
    if not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("no CUDA device")
    stays = fitted(safefit, "XGBClassifier", device="cuda", to_cpu=False)
    moved = fitted(safefit, "XGBClassifier", device="cuda")
    assert (booster_device(stays), booster_device(moved)) == ("cuda:0", "cpu")
    np.testing.assert_allclose(margins(moved), margins(safefit.to_cpu(stays)), rtol=1e-5)


def test_a_bare_booster_and_an_unfitted_estimator_can_be_moved():
    booster = xgboost.train({"nthread": 1}, xgboost.DMatrix(X, y), 3)
    np.testing.assert_array_equal(safefit.to_cpu(booster, copy=True).inplace_predict(X), booster.inplace_predict(X))
    assert safefit.to_cpu(safefit.XGBRanker(max_depth=2), copy=True).max_depth == 2


def test_a_failed_fit_is_reported():
    model = safefit.XGBClassifier()
    with pytest.raises(ValueError, match="Invalid classes"):
        model.fit(X, y + 5)
    assert safefit.report(model).status == "failed"
    with pytest.raises(ValueError, match="memory_limit"):
        model.set_params(memory_limit="plenty").fit(X, y)


class Weighted(safefit.XGBClassifier):
    def fit(self, X, y):
        return super().fit(X, y, 1 + y)


def test_arguments_go_by_position_with_upstreams_warning():
    with pytest.warns(FutureWarning, match="`objective`"), pytest.warns(FutureWarning, match="`sample_weight`"):
        ours = Weighted("binary:logitraw", **SMALL).fit(X, y)
    theirs = fitted(xgboost, "XGBClassifier", objective="binary:logitraw", fit={"sample_weight": 1 + y})
    np.testing.assert_array_equal(margins(ours), margins(theirs))
    with pytest.warns(FutureWarning, match="`learning_rate, subsample`"):
        forest = safefit.XGBRFRegressor(0.5, 0.6, memory_limit="1GiB")
    assert (forest.learning_rate, forest.subsample, forest.memory_limit) == (0.5, 0.6, "1GiB")
    with pytest.raises(TypeError, match="names for only 1: objective"):
        safefit.XGBRegressor("reg:squarederror", "1GiB")


def test_the_classes_are_related_and_documented_as_upstreams():
    for name, base in itertools.product(NAMES, NAMES):
        ours, theirs = (issubclass(getattr(each, name), getattr(each, base)) for each in (safefit, xgboost))
        assert ours == theirs
        assert getattr(safefit, name)()._get_doc_link() == getattr(xgboost, name)()._get_doc_link()
    assert Subclass()._get_doc_link() == ""


def test_they_can_be_assigned_over_upstreams_names(monkeypatch):
    expected = {name: margins(fitted(xgboost, name)) for name in NAMES}
    for name, module in itertools.product(NAMES, (xgboost, xgboost.sklearn)):
        monkeypatch.setattr(module, name, getattr(safefit, name))
    for name in NAMES:
        model = pickle.loads(pickle.dumps(fitted(xgboost, name, memory_limit="1GiB")))
        np.testing.assert_array_equal(margins(model), expected[name])
        assert safefit.report(model).limit_bytes == 2**30


def test_a_call_that_cannot_be_planned_goes_to_xgboost_with_a_warning(monkeypatch):
    monkeypatch.setattr("safefit._boosting.planning.survey.worst_case", lambda *_: 1 / 0)
    with pytest.warns(safefit.FallbackWarning, match="not held to a memory budget. ZeroDivisionError"):
        model = fitted(safefit, "XGBRegressor")
    np.testing.assert_array_equal(margins(model), margins(fitted(xgboost, "XGBRegressor")))


def test_an_estimator_that_xgboost_removes_breaks_no_other():
    code = """
        import numpy as np, xgboost.sklearn
        del xgboost.sklearn.XGBRFClassifier
        from safefit import XGBClassifier, XGBRFClassifier, XGBRFRegressor, report

        for kind in (XGBClassifier, XGBRFRegressor):
            print(report(kind(n_estimators=2).fit(np.eye(4), [0, 1, 0, 1])).steps)
        try:
            XGBRFClassifier()
        except ImportError as error:
            print(error)
    """
    boosted, forest, error = python(code).splitlines()
    assert (boosted, forest) == ("2", "1")
    assert "has removed XGBRFClassifier. Use XGBClassifier" in error


def test_a_forest_takes_no_callbacks():
    with pytest.raises(NotImplementedError, match="callbacks"):
        safefit.XGBRFRegressor().set_params(early_stopping_rounds=2).fit(X, y, eval_set=[(X, y)])


def test_a_plan_says_that_text_is_no_number():
    with pytest.raises(ValueError, match="X must hold only numbers"):
        safefit.plan(safefit.XGBRegressor(), np.full((9, 2), "a"), np.zeros(9))
