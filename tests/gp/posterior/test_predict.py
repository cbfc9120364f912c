import copy
import pickle

import gpytorch
import numpy as np
import pandas as pd
import pytest
import torch
from botorch.models import SingleTaskGP
from botorch.models.transforms import Log
from botorch.models.transforms.input import AppendFeatures, InputPerturbation

import safefit
from safefit._gp.posterior.chunks import ChunkedPrediction
from safefit._gp.solvers import cholesky
from tests.support import exact, zoo
from tests.support.versions import needs

pytestmark = pytest.mark.filterwarnings("ignore::gpytorch.utils.warnings.GPInputWarning")


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(ChunkedPrediction, "_chunk_size", lambda *_: (7, 1))


def points(*shape):
    X = zoo.data(int(np.prod(shape)), seed=3)[0]
    return torch.cat([X[:, :1], X[:, 1:].round()], -1).view(*shape, 2)


@torch.no_grad()
def upstream(model, *X, noise=False, likelihood=None):
    safefit.release(model)
    if hasattr(model, "posterior"):
        output = model.posterior(*X, observation_noise=noise)
    else:
        output = (likelihood or model.likelihood)(model.eval()(*X)) if noise else model.eval()(*X)
    return output.mean.cpu(), output.variance.cpu()


def assert_predicts(result, expected, tolerance=1e-8):
    torch.testing.assert_close((result.mean, result.variance), expected, rtol=tolerance, atol=tolerance)


MODELS = zoo.EVERY | {name: exact.TILED[name] for name in ("sum", "keops sum", "independent tasks")}
MODELS |= {
    "log outcome": lambda X, Y: (SingleTaskGP(X, Y.exp(), outcome_transform=Log()), None),
    "perturbed": lambda X, Y: (SingleTaskGP(X, Y, input_transform=InputPerturbation(0.1 * X[:3])), None),
    "appended": lambda X, Y: (SingleTaskGP(X.repeat(1, 2), Y, input_transform=AppendFeatures(X[:3])), None),
    "two variational outputs": lambda X, Y: zoo.botorch_variational(X, Y.repeat(1, 2)),
}


@pytest.mark.parametrize("noise", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_it_equals_the_models_own_prediction(name, noise, small_chunks):
    model, mll = MODELS[name](*zoo.data(30))
    X = points(17)
    expected = upstream(model, X, noise=noise, likelihood=mll and mll.likelihood)
    given = mll if name == "plain variational" else model

    assert_predicts(safefit.predict(given, X, observation_noise=noise), expected)

    alone, empty = safefit.predict(given, X, noise, variance=False), safefit.predict(given, X[:0], noise)
    assert alone.variance is None
    torch.testing.assert_close(alone.mean, expected[0])
    assert (empty.mean.numel(), empty.variance.dim()) == (0, expected[1].dim())


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("two outputs", (9, 2)),
        ("plain", (2, 3, 4)),
        pytest.param("ensemble saas", (3, 5), marks=needs(botorch="0.16")),
        ("batched", (3, 2, 9)),
        ("list", (9, 1)),
    ],
)
def test_batches_of_points(name, shape, small_chunks):
    model = zoo.build(name)[0]
    assert_predicts(safefit.predict(model, points(*shape)), upstream(model, points(*shape)))


def test_several_inputs_and_plain_lists(small_chunks):
    model, X = exact.build("hadamard", 30).model, (points(17), points(17)[:, 1:].long())
    assert_predicts(safefit.predict(model, X), upstream(model, *X))
    members = [zoo.build("plain")[0], zoo.build("priors")[0]]
    expected = [torch.stack(moments, -1) for moments in zip(*(upstream(m, X[0]) for m in members), strict=True)]
    assert_predicts(safefit.predict(gpytorch.models.IndependentModelList(*members), X[0]), tuple(expected))


def test_any_kind_of_table(device, tmp_path, small_chunks):
    model, X = zoo.build("normalized", device)[0], points(17)
    np.save(tmp_path / "X.npy", X.numpy())
    memmap = np.load(tmp_path / "X.npy", mmap_mode="r")
    for table in (X, X.to(device), X.numpy(), memmap, pd.DataFrame(X.numpy()), X.tolist()):
        assert_predicts(safefit.predict(model, table), upstream(model, X.to(device)))
    assert not safefit.predict(model, X.clone().requires_grad_()).mean.requires_grad


@pytest.mark.parametrize("name", ["normalized", "list", "variational", "plain variational"])
def test_bad_points_are_explained(name):
    model, X = zoo.build(name)[0], points(9)
    with pytest.raises(ValueError, match=r"X has 3 column.*takes 2"):
        safefit.predict(model, torch.rand(5, 3))
    with pytest.raises(TypeError, match="only numbers"):
        safefit.predict(model, pd.DataFrame({"a": [1.0], "b": ["red"]}))
    X[5, 0] = torch.nan
    with pytest.raises(ValueError, match="1 NaN"):
        safefit.predict(model, X)


def test_the_factorisation_is_kept_until_something_changes(monkeypatch):
    made, factorised = [], cholesky.CholeskyFactor
    monkeypatch.setattr(cholesky, "CholeskyFactor", lambda system: made.append(1) or factorised(system))
    model, X = zoo.build("plain")[0], points(9)
    changes = [
        lambda: safefit.release(model),
        lambda: setattr(model.likelihood, "noise", 0.01),
        lambda: model.train_targets.data.mul_(2),
        lambda: model.set_train_data(*(tensor.squeeze(-1) for tensor in zoo.data(25)), strict=False),
    ]
    for count, change in enumerate(changes, start=1):
        change()
        expected = upstream(copy.deepcopy(model), X)
        for _ in range(2):
            assert_predicts(safefit.predict(model, X), expected)
        assert len(made) == count
    assert model.training
    assert b"safefit." not in pickle.dumps(model)


def test_a_variational_model_sees_a_change_too():
    model, X = zoo.build("variational")[0].eval(), points(9)
    model.model.variational_strategy.variational_params_initialized.fill_(1)
    model.model.variational_strategy._variational_distribution.variational_mean.data.fill_(1)
    safefit.predict(model, X)
    model.model.covar_module.lengthscale = 0.2
    assert_predicts(safefit.predict(model, X), upstream(model, X))


@pytest.mark.parametrize(
    ("name", "limit"), [("single task", "9MiB"), ("two outputs", "12MiB"), ("deep kernel", "9MiB")]
)
def test_matrix_free_predictions_are_accurate(name, limit):
    model, X = exact.build(name, 1400).model, points(13)
    with pytest.warns(safefit.FallbackWarning, match="tolerance"):
        result = safefit.predict(model, X, memory_limit=limit)
    assert_predicts(result, upstream(model, X), 1e-7)


@pytest.mark.parametrize("name", ["single task", "variational", "plain multi-task"])
def test_the_budget_holds_and_running_out_halves_the_chunks(name, simulated):
    model, X = zoo.EVERY[name](*(tensor.to("simulated") for tensor in zoo.data(100)))[0], points(1500)
    with safefit.scope() as ample:
        expected = safefit.predict(model, X)
    safefit.release(model)
    limit = ample.report.peak_bytes // 3
    simulated.reset()
    with safefit.scope() as tight:
        assert_predicts(safefit.predict(model, X, memory_limit=limit), (expected.mean, expected.variance))
    assert tight.report.peak_bytes <= limit
    simulated.limit = simulated.live + limit
    assert_predicts(safefit.predict(model, X), (expected.mean, expected.variance))


@pytest.mark.parametrize("kind", ["XGBRegressor", "XGBClassifier"])
def test_xgboost(kind):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(500, 3)), columns=list("abc"))
    model = getattr(safefit, kind)(n_estimators=3, n_jobs=1).fit(frame, frame["a"] > 0)
    np.testing.assert_array_equal(safefit.predict(model, frame, memory_limit="8KiB").mean, model.predict(frame))
    assert safefit.predict(model, frame[:0]).mean.shape == (0,)
    with pytest.raises(ValueError, match="takes 3 columns"):
        safefit.predict(model, frame[["a"]])
