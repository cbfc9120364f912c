import functools

import gpytorch
import pytest
import torch
from botorch.models import SingleTaskVariationalGP
from botorch.models.transforms import Normalize, Standardize
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset

import safefit
from tests.support import zoo
from tests.support.tools import assert_same_parameters

FEW_STEPS = {"optimizer_kwargs": {"step_limit": 6}}


def loader_of(*tensors, batch_size=16, **options):
    return DataLoader(TensorDataset(*tensors), batch_size=batch_size, **options)


def after_a_few_steps(loader, device="cpu", dtype=torch.float64):
    X, Y = (tensor.to(device, dtype) for tensor in zoo.data(49))
    torch.manual_seed(0)
    model, mll = zoo.plain_variational(X, Y)
    model(X)  # q(u) draws its start at the first call, and loaders use up random numbers differently.
    return safefit.fit_gpytorch_mll(mll, data_loader=loader, **FEW_STEPS)


class Stream(IterableDataset):
    def __init__(self, X, y):
        self.X, self.y = X, y

    def __iter__(self):
        return zip(self.X, self.y, strict=True)


SAME_BATCHES = {
    "column of targets": lambda X, Y: loader_of(X, Y),
    "list of tuples": lambda X, Y: list(zip(X.split(16), Y.split(16), strict=True)),
    "arrays": lambda X, Y: [[x.numpy(), y.numpy()] for x, y in loader_of(X, Y)],
    "no length": lambda X, Y: DataLoader(Stream(X, Y), batch_size=16),
    "workers": lambda X, Y: loader_of(X, Y, num_workers=1),
    "sampler": lambda X, Y: loader_of(X.flip(0), Y.flip(0), sampler=range(48, -1, -1)),
    "subset": lambda X, Y: DataLoader(Subset(TensorDataset(X.flip(0), Y.flip(0)), range(48, -1, -1)), batch_size=16),
    "graph": lambda X, Y: loader_of(X * torch.ones(1, requires_grad=True), Y),
}


@pytest.mark.parametrize("form", SAME_BATCHES)
def test_loaders_as_people_write_them(form):
    X, Y = zoo.data(49)  # The last batch has one row.
    expected = after_a_few_steps(loader_of(X, Y[:, 0]))
    assert_same_parameters(after_a_few_steps(SAME_BATCHES[form](X, Y)), expected)


def test_a_tensor_dataset_is_indexed_once_a_batch_and_shuffled_alike(monkeypatch):
    X, Y = zoo.data(49)
    by_row = loader_of(X, Y, shuffle=True, collate_fn=lambda rows: torch.utils.data.default_collate(rows))
    expected = after_a_few_steps(by_row)
    lookups, original = [], TensorDataset.__getitem__
    monkeypatch.setattr(TensorDataset, "__getitem__", lambda self, i: lookups.append(i) or original(self, i))
    assert_same_parameters(after_a_few_steps(loader_of(X, Y, shuffle=True)), expected)
    assert len(lookups) == 4 + 7  # One epoch for the starting values, and then the steps.


def test_batches_go_to_the_models_device_and_dtype(device):
    loader = loader_of(*zoo.data(49))
    fitted = after_a_few_steps(loader, device, torch.float32)
    assert {parameter.dtype for parameter in fitted.parameters()} == {torch.float32}
    assert_same_parameters(fitted, after_a_few_steps(loader, "cpu", torch.float32), tolerance=0.02)


@pytest.mark.parametrize(
    ("make", "error", "cause"),
    [
        (lambda X, Y: [], ValueError, "empty"),
        (lambda X, Y: loader_of(X, Y, batch_size=100, drop_last=True), ValueError, "drop_last"),
        (lambda X, Y: iter([(X, Y)]), ValueError, "exhausted"),
        (lambda X, Y: TensorDataset(X, Y), TypeError, "is a Dataset"),
        (lambda X, Y: [X], TypeError, "tuple or list"),
        (lambda X, Y: [(X, Y, Y)], TypeError, "takes only"),
        (lambda X, Y: [(X, Y.expand(-1, 2))], ValueError, "targets have shape"),
        (lambda X, Y: [(X, Y), (X / 0, Y)], ValueError, r"Batch 1 .*inputs.* NaN or infinite"),
        (lambda X, Y: [(X, Y), (X, Y), (X, Y * torch.nan)], ValueError, r"Batch 2 .*targets.* NaN or infinite"),
    ],
)
@pytest.mark.parametrize("options", [{}, FEW_STEPS], ids=["default", "steps"])
def test_a_bad_loader_is_explained_and_the_model_untouched(make, error, cause, options):
    _, mll = zoo.build("variational")
    with pytest.raises(error, match=cause):
        safefit.fit_gpytorch_mll(mll, data_loader=make(*zoo.data()), **options)
    assert_same_parameters(mll, zoo.build("variational")[1], tolerance=0)


def test_a_plain_variational_model_needs_a_loader():
    with pytest.raises(ValueError, match="Pass data_loader"):
        safefit.fit_gpytorch_mll(zoo.build("plain variational")[1])


@pytest.mark.filterwarnings("ignore:Using an? (input|outcome) transform")
def test_transforms_reach_the_batches_and_do_not_drift():
    X, Y = zoo.data(600)
    X, Y = 500 + 100 * X, 40 * Y - 300
    model = SingleTaskVariationalGP(
        X[:100], Y[:100], inducing_points=16, input_transform=Normalize(2), outcome_transform=Standardize(1)
    )
    statistics = [model.input_transform.bounds.clone(), model.outcome_transform.means.clone()]
    mll = gpytorch.mlls.VariationalELBO(model.likelihood, model.model, 600)

    safefit.fit_gpytorch_mll(mll, data_loader=loader_of(X, Y, batch_size=100, shuffle=True))

    assert (model.posterior(X).mean - Y).square().mean().sqrt() < 40 * 0.07
    torch.testing.assert_close([model.input_transform.bounds, model.outcome_transform.means], statistics)


def test_a_third_tensor_is_the_fixed_noise():
    X, Y = zoo.data(49)
    noise = torch.linspace(0.1, 1, 49, dtype=X.dtype)
    model, mll = zoo.plain_variational(X, Y, likelihood=gpytorch.likelihoods.FixedNoiseGaussianLikelihood(noise))
    expected = -mll(model(X[:16]), Y[:16, 0], noise=noise[:16]).item()
    (step,) = safefit.train_steps(mll, torch.optim.Adam(mll.parameters()), 1, loader_of(X, Y, noise))
    assert step.loss == pytest.approx(expected)


def test_the_users_optimiser_limit_and_callback_are_used_as_given():
    X, Y = zoo.data(48)
    batches, seen = list(zip(X.split(16), Y[:, 0].split(16), strict=True)), []
    settings = {
        "optimizer": functools.partial(torch.optim.SGD, lr=0.01),
        "step_limit": 3,
        "callback": lambda parameters, result: seen.append(result.fval),
    }
    ours = safefit.fit_gpytorch_mll(zoo.build("plain variational")[1], data_loader=batches, optimizer_kwargs=settings)

    model, mll = zoo.build("plain variational")
    optimizer, losses = torch.optim.SGD(mll.parameters(), lr=0.01), []
    for x, y in batches:
        optimizer.zero_grad()
        (loss := -mll(model(x), y)).backward()
        optimizer.step()
        losses.append(loss.item())
    assert seen == pytest.approx(losses)
    assert_same_parameters(ours, mll)


def test_a_likelihood_for_missing_targets_takes_them():
    X, Y = zoo.data()
    Y[::4] = torch.nan
    model, mll = zoo.plain_variational(X, Y, likelihood=gpytorch.likelihoods.GaussianLikelihoodWithMissingObs())
    expected = -mll(model(X), Y[:, 0]).item()
    (step,) = safefit.train_steps(mll, torch.optim.Adam(mll.parameters()), 1, [(X, Y)])
    assert step.loss == pytest.approx(expected)
