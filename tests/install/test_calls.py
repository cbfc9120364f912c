"""What callers get from the names that are served, and what is recorded."""

import io
import pickle

import numpy as np
import pytest
import torch
import xgboost
from botorch import fit_gpytorch_mll, optim
from botorch.acquisition import LogExpectedImprovement
from botorch.generation import MaxPosteriorSampling
from botorch.generation.sampling import ConstrainedMaxPosteriorSampling
from botorch.models import GenericDeterministicModel
from botorch.optim.core import torch_minimize
from sklearn.model_selection import GridSearchCV

import safefit
from safefit._core.serving import Call
from safefit._install.ledger import Tally
from tests.support import zoo

X, Y = zoo.data()
BOUNDS = torch.tensor([[0.0, 0.0], [1.0, 1.0]], dtype=X.dtype)
TABLE = np.random.default_rng(0).normal(size=(60, 3))
LABELS = (TABLE[:, 0] > 0).astype(int)


def counts(installed):
    return {name: (each.served, each.unserved, each.failed) for name, each in installed.calls.items()}


def needs_safefit(stored):
    modules = []

    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            modules.append(module)
            return super().find_class(module, name)

    Recorder(io.BytesIO(stored)).load()
    return any(module.startswith("safefit") for module in modules)


def test_a_fit_returns_the_same_object_on_its_device(device):
    model, mll = zoo.build("single task", device)
    with safefit.install():
        assert fit_gpytorch_mll(mll) is mll
    assert next(model.parameters()).device == device
    assert safefit.report(model).steps > 0


def test_a_round_is_served_once_a_call_and_leaves_pickles_of_upstreams_classes():
    model, mll = zoo.build("single task")
    x = torch.zeros(1, requires_grad=True)
    search = {"bounds": BOUNDS, "num_restarts": 1, "raw_samples": 4, "options": {"maxiter": 1}}
    with safefit.install("1G") as installed:
        fit_gpytorch_mll(mll=mll)
        function = LogExpectedImprovement(model, Y.max())
        optim.optimize_acqf(function, q=1, **search)
        optim.optimize_acqf_mixed(function, q=1, fixed_features_list=[{1: 0.0}, {1: 1.0}], **search)
        optim.optimize_acqf_discrete(function, 1, X / 2)
        (strategy := MaxPosteriorSampling(model))(zoo.data(1600, seed=1)[0])
        ConstrainedMaxPosteriorSampling(model, model)(X=X / 2, num_samples=2)
        torch_minimize(lambda: (x.sum(), [torch.ones(1)]), {"x": x}, step_limit=1)
        stored = pickle.dumps((mll, strategy))
    assert list(counts(installed).values()) == [(1, 0, 0)] * 7
    assert not needs_safefit(stored)
    assert needs_safefit(pickle.dumps(safefit.report(model)))


@pytest.mark.parametrize("name", ["XGBRegressor", "XGBClassifier", "XGBRFClassifier", "XGBRanker"])
def test_xgboosts_estimators_grow_the_same_trees_and_stay_its_own(name):
    arguments = {"qid": np.arange(60) // 10} if name == "XGBRanker" else {}
    expected = getattr(xgboost, name)(n_estimators=3, n_jobs=1).fit(TABLE, LABELS, **arguments)
    model = getattr(xgboost, name)(n_estimators=3, n_jobs=1)
    with safefit.install("100M") as installed:
        assert model.fit(TABLE, LABELS, **arguments) is model
    assert list(counts(installed).values()) == [(1, 0, 0)]
    assert type(model) is type(expected)
    assert safefit.report(model).limit_bytes == 100 * 2**20
    assert not needs_safefit(pickle.dumps(model))
    np.testing.assert_array_equal(model.predict(TABLE), expected.predict(TABLE))


def test_a_search_routes_weights_and_safefits_own_estimators_keep_their_limit():
    with safefit.install("100M") as installed:
        search = GridSearchCV(xgboost.XGBClassifier(n_estimators=2, n_jobs=1), {"max_depth": [2]}, cv=2)
        search.fit(TABLE, LABELS, sample_weight=np.ones(60))
        own = safefit.XGBRFClassifier(n_estimators=2, memory_limit="50M").fit(TABLE, LABELS)
    assert counts(installed) == {"XGBClassifier.fit": (3, 0, 0)}
    assert [safefit.report(each).limit_bytes >> 20 for each in (search, own)] == [100, 50]


def test_the_native_functions_give_upstreams_results():
    def results():
        matrix = xgboost.DMatrix(TABLE, LABELS)
        booster = xgboost.train({"nthread": 1}, matrix, 3)
        return type(booster), booster.predict(matrix).tolist(), xgboost.cv({"nthread": 1}, matrix, 2).to_dict()

    expected = results()
    with safefit.install() as installed:
        assert results() == expected
    assert counts(installed) == {"train": (1, 0, 0), "cv": (1, 0, 0)}


def test_a_call_that_safefit_refuses_goes_to_upstream_and_is_recorded():
    model, mll = zoo.build("single task")
    with safefit.install("1G") as installed:
        with pytest.warns(safefit.FallbackWarning, match="went to upstream"):
            assert fit_gpytorch_mll(mll, maxiter=3) is mll  # BoTorch ignores the misplaced argument.
        MaxPosteriorSampling(GenericDeterministicModel(lambda x: x[..., :1]))(X)
    assert counts(installed) == {"fit_gpytorch_mll": (0, 1, 0), "MaxPosteriorSampling.forward": (0, 1, 0)}
    assert not mll.training
    assert "maxiter" in safefit.report(model).fallbacks[0]
    assert "1 went to upstream: a GenericDeterministicModel is no GP" in str(installed)


def test_a_call_that_does_not_fit_raises_and_a_bad_one_gets_upstreams_error():
    with pytest.raises(AttributeError) as expected:
        fit_gpytorch_mll("mll")
    with safefit.install("1K") as installed:
        with pytest.raises(safefit.MemoryBudgetError):
            fit_gpytorch_mll(zoo.build("single task")[1])
        with pytest.raises(AttributeError) as raised:
            fit_gpytorch_mll("mll")
    assert (str(raised.value), raised.value.__context__) == (str(expected.value), None)
    assert counts(installed) == {"fit_gpytorch_mll": (0, 0, 2)}


def test_an_error_of_the_callers_own_code_does_not_start_the_work_again():
    calls = []

    def objective(labels, margins):
        calls.append(1)
        raise KeyError("mine")

    with safefit.install(), pytest.raises(KeyError, match="mine"):
        xgboost.XGBRegressor(objective=objective).fit(TABLE, LABELS)
    assert calls == [1]


def test_the_record_does_not_grow_with_the_calls():
    tally = Tally()
    for index in range(100):
        tally.add(Call(unserved=f"{index * 99:,} rows need {index} MiB"), 0.5, None)
        tally.add(Call(unserved="x" * index), 0.5, None)
    assert (tally.unserved, tally.seconds, len(tally.reasons)) == (200, 100, 6)
    assert tally.reasons["went to upstream: 0 rows need 0 MiB"] == 100
