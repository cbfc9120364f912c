import copy
import pickle

import gpytorch
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from botorch.models.transforms import Normalize
from gpytorch import likelihoods
from torch.utils.data import DataLoader, TensorDataset

import safefit
from tests.support import zoo
from tests.support.tools import assert_same_parameters

X, Y = zoo.data(48, 3)
X[:, 1] = X[:, 1].round()
y = Y[:, 0]
FRAME = pd.DataFrame(X.numpy(), columns=["a", "flag", "b"])
SHUFFLED = FRAME[["b", "a", "flag"]]
FORMS = {
    "pandas": SHUFFLED,
    "nullable": SHUFFLED.astype({"a": "Float64", "flag": "boolean"}),
    "bool": SHUFFLED.astype({"flag": bool}),
    "polars": pl.from_pandas(SHUFFLED.astype({"flag": "uint16"})),
    "Arrow": pa.table(SHUFFLED.astype({"flag": bool})),
    "no names": pd.DataFrame(X.numpy()),
    "negative strides": X.flip(0, 1).numpy()[::-1, ::-1],
}


def trained(batches, build=zoo.plain_variational, steps=2, checkpoint=None, **options):
    torch.manual_seed(0)
    _, mll = build(X, Y, **options)
    list(safefit.train_steps(mll, torch.optim.Adam(mll.parameters(), 0.1), steps, batches, checkpoint=checkpoint))
    return mll


@pytest.mark.parametrize("form", FORMS)
def test_batches_and_test_points_in_any_form(form):
    expected = trained([(X[:24], y[:24]), (X[24:], y[24:])])
    mll = trained([(FRAME[:24], pd.Series(y[:24])), (FORMS[form][24:], pd.Series(y[24:], dtype="Float64"))])
    assert_same_parameters(mll, expected)
    torch.testing.assert_close(safefit.predict(mll, FORMS[form]).mean, safefit.predict(expected, X).mean)


@pytest.mark.filterwarnings("ignore:Using an input transform", "ignore:The inducing points were")
def test_the_names_travel_with_the_model(device):
    model, mll = zoo.botorch_variational(X.to(device), Y.to(device), input_transform=Normalize(3))
    keys = list(mll.state_dict())
    fitted = safefit.fit_gpytorch_mll(mll, data_loader=[(FRAME[:24], y[:24]), (SHUFFLED[24:], y[24:])])
    expected = safefit.predict(model, X).mean
    assert (expected - Y).square().mean().sqrt() < 0.3
    assert repr(fitted.model.feature_names_in_) == "['a', 'flag', 'b']"
    assert list(mll.state_dict()) == keys
    for each in (model, fitted, copy.deepcopy(fitted), pickle.loads(pickle.dumps(fitted))):
        torch.testing.assert_close(safefit.predict(each, SHUFFLED.assign(id="x")).mean, expected)
    torch.testing.assert_close(safefit.predict(model, SHUFFLED.iloc[3]).mean, expected[3:4])
    with pytest.raises(ValueError, match=r"X lacks the column\(s\) 'flag'"):
        safefit.predict(model, FRAME.rename(columns={"flag": "Flag"}))


def test_a_later_fit_keeps_the_order_of_the_first():
    fits = [trained([(FRAME, y)]) for _ in range(2)]
    for mll, frame in zip(fits, (FRAME, SHUFFLED), strict=True):
        list(safefit.train_steps(mll, torch.optim.Adam(mll.parameters()), 2, [(frame, y)]))
    assert_same_parameters(*fits)


@pytest.mark.filterwarnings("ignore:The loader does not repeat")
@pytest.mark.parametrize("steps", [2, 4])
def test_a_checkpoint_keeps_the_order(steps, tmp_path):
    trained([(FRAME, y)], checkpoint=tmp_path / "fit")
    resumed = trained([(SHUFFLED, y)], steps=steps, checkpoint=tmp_path / "fit")
    expected = safefit.predict(trained([(X, y)], steps=steps), X).mean
    torch.testing.assert_close(safefit.predict(resumed, SHUFFLED).mean, expected)


def test_columns_of_targets_are_matched_by_name_too():
    def build(X, _):
        return zoo.botorch_variational(X, X[:, ::2], num_outputs=2)

    expected = trained([(X, X[:, ::2])], build)
    assert_same_parameters(trained([(X, FRAME[["a", "b"]]), (X, FRAME[["b", "a"]])], build), expected)


@pytest.mark.parametrize(
    ("batches", "cause"),
    [
        ([(X, y), (X[:, :2], y)], r"Batch 1 .* 2 column\(s\), where 3 were expected"),
        ([(X[:, :1], y)], r"Batch 0 .* 1 column\(s\), where 3 were expected"),
        ([(X, y), (X, y[1:])], r"Batch 1 .* 48 rows of inputs, but its targets have shape \(47,\)"),
        ([(X, y), (X, y[:1])], "Batch 1 .* 48 rows of inputs"),
        ([(X, y), (X, X)], r"Batch 1 .* 3 target\(s\) for each row, where 1"),
        ([(y, X)], "Batch 0 .* swap them"),
        ([(FRAME, y), (FRAME[["a", "b"]], y)], r"Batch 1 .* lacks the column\(s\) 'flag'"),
        ([(FRAME, y), (FRAME.assign(c=0), y)], r"Batch 1 .* has the column\(s\) 'c'"),
        ([(FRAME.assign(b="text"), y)], "Batch 0 .* the column 'b' is not numeric"),
        ([(FRAME.astype("Float64").mask(FRAME > 0.9), y)], "Batch 0 .* NaN"),
        ([(X, None)], "Batch 0 .* is None"),
    ],
)
def test_a_bad_batch_is_named(batches, cause):
    model, mll = zoo.plain_variational(X, Y)
    with pytest.raises((TypeError, ValueError), match=cause):
        safefit.fit_gpytorch_mll(mll, data_loader=batches)
    assert not hasattr(model, "feature_names_in_")


@pytest.mark.parametrize(
    ("bad", "cause"),
    [(None, "X is None"), (FRAME.to_dict(), "X is a dict"), (DataLoader(TensorDataset(X)), "X is a DataLoader")],
)
def test_what_is_no_table(bad, cause):
    with pytest.raises(TypeError, match=cause):
        safefit.predict(zoo.plain_variational(X, Y)[0], bad)


LABELS = (y > y.median()).double()


@pytest.mark.filterwarnings("ignore:BernoulliLikelihood.expected_log_prob")
@pytest.mark.parametrize(
    "labels", [LABELS.byte(), LABELS.bool(), LABELS.numpy().astype("uint32"), LABELS.to(torch.uint64), 2 * LABELS - 1]
)
def test_bernoulli_labels_of_any_type(labels):
    ours, expected = (trained([(X, each)], likelihood=likelihoods.BernoulliLikelihood()) for each in (labels, LABELS))
    assert_same_parameters(ours, expected)


def test_unsigned_labels_that_the_model_holds():
    def build(labels):
        model, mll = zoo.plain_variational(X, Y, likelihood=likelihoods.BernoulliLikelihood())
        model.train_inputs, model.train_targets = (X,), labels
        return model, mll

    assert_same_parameters(*(trained(None, lambda *_, each=each: build(each)) for each in (LABELS.byte(), LABELS)))


@pytest.mark.parametrize(
    ("name", "labels", "cause"),
    [
        ("Bernoulli", LABELS + 1, "include 2.0, .* only 0 and 1"),
        ("Bernoulli", torch.arange(48) % 3 - 1, "include 0, "),
        ("Bernoulli", LABELS * 0.9, "include 0.9, "),
        ("Softmax", torch.arange(48) % 3 + 1, "include 3, .* classes 0 to 2"),
        ("Softmax", LABELS / 2, "include 0.5, "),
        ("Beta", LABELS / 2, "include 0.0, .* strictly between"),
        ("Poisson", LABELS - 1, "include -1.0, .* counts"),
        ("NegativeBinomial", LABELS / 2, "include 0.5, .* counts"),
    ],
)
def test_labels_that_the_likelihood_cannot_mean(name, labels, cause):
    if (kind := getattr(likelihoods, f"{name}Likelihood", None)) is None:
        pytest.skip("This GPyTorch does not have it.")
    likelihood = kind(num_classes=3, mixing_weights=False) if name == "Softmax" else kind()
    with pytest.raises(ValueError, match=f"Batch 0 .* {cause}"):
        trained([(X, labels)], likelihood=likelihood)


def test_a_likelihood_of_ones_own_may_take_soft_labels():
    class Soft(likelihoods.BernoulliLikelihood):
        def expected_log_prob(self, target, function):
            ones, zeros = (super(Soft, self).expected_log_prob(each, function) for each in (target**0, target * 0))
            return target * ones + (1 - target) * zeros

    mll = trained([(X, 0.1 + 0.8 * LABELS)], likelihood=Soft(), steps=10)
    assert np.corrcoef(safefit.predict(mll, X).mean, LABELS)[0, 1] > 0.5


NETWORKS = {
    "images": (
        lambda: [torch.nn.Conv2d(2, 2, 3), torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten()],
        torch.rand(48, 2, 5, 5, dtype=X.dtype, generator=torch.Generator().manual_seed(0)),
    ),
    "tokens": (lambda: [torch.nn.EmbeddingBag(9, 2)], (9 * X * 0.99).to(torch.uint8)),
}


@pytest.mark.parametrize("kind", NETWORKS)
def test_a_network_before_the_gp_gets_its_inputs_as_they_are(kind):
    layers, inputs = NETWORKS[kind]
    model, mll = zoo.deep_kernel(X, Y, torch.nn.Sequential(*layers()))
    given = inputs if inputs.is_floating_point() else inputs.long()
    expected = -mll(model(given), y).item()
    batches = [(inputs, y), (inputs[..., 1:], y)]
    first, _ = safefit.train_steps(mll, torch.optim.Adam(model.parameters()), 2, batches, model=model)
    assert first.loss == pytest.approx(expected)
    torch.testing.assert_close(safefit.predict(mll, inputs.numpy()).mean, model.eval()(given).mean)
    assert safefit.predict(mll, inputs[:0]).mean.shape == (0,)


def test_a_model_may_be_wider_than_its_inducing_points():
    class Additive(gpytorch.models.ApproximateGP):
        def __init__(self):
            q = gpytorch.variational.CholeskyVariationalDistribution(8, batch_shape=torch.Size([3]))
            super().__init__(
                gpytorch.variational.AdditiveGridInterpolationVariationalStrategy(self, 8, [(-1, 2)], 3, q)
            )
            self.kernel = gpytorch.kernels.RBFKernel()

        def forward(self, x):
            return gpytorch.distributions.MultivariateNormal(x.new_zeros(x.shape[:-1]), self.kernel(x))

    model = Additive().eval()
    torch.testing.assert_close(safefit.predict(model, X.float()).mean, model(X.float()).mean)
