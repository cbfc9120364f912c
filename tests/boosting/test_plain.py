"""`to_cpu(plain=True)`. tests/integrations/test_serving.py opens its pickles in an environment without safefit."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch
import xgboost
from botorch.models import SingleTaskGP, SingleTaskVariationalGP
from botorch.models.transforms import Normalize
from gpytorch.mlls import ExactMarginalLogLikelihood, VariationalELBO

import safefit
import safefit.xgboost
from safefit._boosting.upstream import CUTS_NAMES
from tests.boosting.problems import SMALL, table
from tests.support.served import served_models

X, y = table(200, 3)


def test_the_pickle_does_not_mention_safefit(tmp_path):
    for name, (model, rows) in served_models(tmp_path).items():
        stored = pickle.dumps(safefit.to_cpu(model, plain=True))
        assert b"safefit" not in stored, name
        assert b"safefit" in pickle.dumps(model), name
        np.testing.assert_array_equal(pickle.loads(stored).predict_proba(rows), model.predict_proba(rows), name)


@pytest.mark.parametrize("name", ["XGBRegressor", "XGBRFRegressor", "XGBRanker"])
def test_the_copy_is_upstreams_estimator(name):
    queries = {"qid": np.arange(200) // 10} if name == "XGBRanker" else {}
    model = getattr(safefit, name)(**SMALL, memory_limit="1G").fit(X, y > 0, **queries)
    theirs, plain = getattr(xgboost, name)(**SMALL).fit(X, y > 0, **queries), safefit.to_cpu(model, plain=True)
    assert type(plain) is type(theirs)
    assert vars(plain).keys() == vars(theirs).keys()
    np.testing.assert_array_equal(plain.predict(X), theirs.predict(X))
    assert plain.get_booster() is not model.get_booster()
    assert safefit.report(model).limit_bytes


def test_a_booster_of_the_native_api():
    booster = safefit.xgboost.train({"nthread": 1}, xgboost.DMatrix(X, y), 2)
    stored = pickle.dumps(safefit.to_cpu(booster, plain=True))
    assert b"safefit" not in stored
    np.testing.assert_array_equal(pickle.loads(stored).inplace_predict(X), booster.inplace_predict(X))


def test_what_would_be_lost_is_refused():
    class Tuned(safefit.XGBRegressor):
        pass

    class Doubled(Tuned):
        def predict(self, X):
            return 2 * super().predict(X)

    model = Tuned(**SMALL).fit(X, y)
    assert type(safefit.to_cpu(model, plain=True)) is xgboost.XGBRegressor
    with pytest.raises(TypeError, match="Doubled has a `predict` of its own"):
        safefit.to_cpu(Doubled(**SMALL).fit(X, y), plain=True)
    with pytest.raises(TypeError, match="holds safefit's Report"):
        safefit.to_cpu([model, safefit.report(model)], plain=True)


@pytest.mark.skipif(not CUTS_NAMES, reason="this XGBoost stores any names")
def test_names_that_xgboost_cannot_store_are_warned_of(tmp_path):
    frame = pd.DataFrame({"sign": np.resize(list("éèêë"), 200), "label": np.arange(200) % 4})
    frame.to_parquet(path := tmp_path / "table.parquet")
    model = safefit.XGBRegressor(**SMALL, enable_categorical=True).fit(path, "label")
    with pytest.warns(UserWarning, match=r"categories of \['sign'\]"):
        plain = safefit.to_cpu(model, plain=True)
    np.testing.assert_array_equal(plain.predict(frame[["sign"]].astype("category")), model.predict(path))


def test_gps_lose_their_reports_and_caches():
    inputs, targets = torch.rand(12, 2, dtype=torch.float64), torch.randn(12, 1, dtype=torch.float64)
    model = SingleTaskGP(inputs, targets)
    mll = safefit.fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
    expected = safefit.predict(model, inputs).mean
    stored = pickle.dumps(safefit.to_cpu(mll, plain=True))
    assert b"safefit" not in stored
    torch.testing.assert_close(pickle.loads(stored).model.posterior(inputs).mean, expected)

    wrapper = SingleTaskVariationalGP(inputs, targets, inducing_points=4, input_transform=Normalize(2))
    elbo = VariationalELBO(wrapper.likelihood, wrapper.model, 12)
    list(safefit.train_steps(elbo, torch.optim.Adam(elbo.parameters()), 1))
    with pytest.warns(UserWarning, match="does not hold the module that wraps its GP"):
        safefit.to_cpu(elbo, plain=True)
    assert b"safefit" not in pickle.dumps(safefit.to_cpu(wrapper, plain=True))
