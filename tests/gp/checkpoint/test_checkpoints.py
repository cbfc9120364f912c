import functools
import itertools
import random

import gpytorch
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler

import safefit
from tests.support import zoo
from tests.support.tools import assert_same_parameters

X, Y = zoo.data(50)
DATASET = TensorDataset(X, Y)


class Shuffling:
    """Each epoch's order depends on the one before."""

    def __init__(self, seed=0, shift=0.0):
        self.order, self.random, self.shift = np.arange(50), np.random.default_rng(seed), shift

    def __iter__(self):
        self.random.shuffle(self.order)
        return ((X[rows].numpy(), Y[rows].numpy() + self.shift) for rows in np.array_split(self.order, 4))


class Augmented(TensorDataset):
    def __getitem__(self, row):
        return X[row] + 0.01 * torch.randn(2), Y[row] + 0.01 * np.random.randn()


LOADERS = {
    "augmented": lambda: DataLoader(Augmented(X, Y), 16, shuffle=True),
    "shuffled": lambda: DataLoader(DATASET, 16, shuffle=True),
    "own generator": lambda: DataLoader(DATASET, 16, True, drop_last=True, generator=torch.Generator().manual_seed(3)),
    "weighted": lambda: DataLoader(DATASET, 10, sampler=WeightedRandomSampler(torch.ones(50), 30)),
    "stateful": Shuffling,
    "generator": lambda: ((X[i : i + 9], Y[i : i + 9]) for i in range(40)),
    "list": lambda: [(X[:20], Y[:20]), (X[20:], Y[20:])],
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "fit.ckpt"


def train(build, loader=lambda: None, until=None, seed=0, steps=11, optimizer=torch.optim.Adam, **options):
    torch.manual_seed(seed), np.random.seed(seed), random.seed(seed)
    _, mll = build()
    seen = []
    for step in safefit.train_steps(mll, optimizer(mll.parameters(), lr=0.02), steps, loader(), **options):
        seen.append((step, float(torch.rand(())), np.random.rand(), random.random()))
        if len(seen) == until:
            break
    return mll, seen


def variational(device="cpu"):
    return zoo.plain_variational(torch.rand_like(X).to(device), Y)


@pytest.mark.parametrize("loader", LOADERS)
def test_a_resumed_loop_ends_on_the_same_numbers(loader, path):
    expected, losses = train(variational, LOADERS[loader])
    parts = [
        train(variational, LOADERS[loader], until, seed, checkpoint=path) for seed, until in enumerate([2, 2, 5, None])
    ]
    assert [item for _, seen in parts for item in seen] == losses
    assert_same_parameters(parts[-1][0], expected, 0)
    assert (safefit.report(parts[-1][0]).steps, safefit.report(parts[-1][0]).resumed_at) == (11, 9)


@pytest.mark.parametrize("name", sorted(set(zoo.EVERY) - {"custom fit", "plain variational"}))
def test_every_model_resumes(name, path):
    build = functools.partial(zoo.build, name)
    expected, _ = train(build, steps=3)
    train(build, until=2, steps=3, checkpoint=path)
    resumed, seen = train(build, steps=3, checkpoint=path)
    assert [step.index for step, *_ in seen] == [2]
    assert_same_parameters(resumed, expected, 1e-5 if name == "pairwise" else 0)


def test_it_moves_between_devices_with_the_state_of_lbfgs(device, path):
    optimizer = functools.partial(torch.optim.LBFGS, max_iter=2)
    expected, _ = train(lambda: zoo.plain(X, Y), steps=3, optimizer=optimizer)
    train(lambda: zoo.plain(X.to(device), Y.to(device)), steps=2, optimizer=optimizer, checkpoint=path)
    assert_same_parameters(train(lambda: zoo.plain(X, Y), steps=3, optimizer=optimizer, checkpoint=path)[0], expected)


def test_checkpoint_every_counts_steps(path):
    _, mll = zoo.plain(X, Y)
    steps = safefit.train_steps(mll, torch.optim.Adam(mll.parameters()), 8, checkpoint=path, checkpoint_every=3)
    contents = [path.exists() and path.read_bytes() for _ in steps]
    assert [len(list(same)) for _, same in itertools.groupby(contents)] == [3, 3, 2]


def frozen_noise(value):
    model, mll = zoo.plain(X, Y)
    model.likelihood.noise = value
    model.likelihood.requires_grad_(False)
    return model, mll


def with_prior(scale):
    return zoo.plain(X, Y, kernel=gpytorch.kernels.RBFKernel(lengthscale_prior=gpytorch.priors.GammaPrior(2.0, scale)))


def with_kernel(name, *args, **kwargs):
    return zoo.plain(X, Y, kernel=getattr(gpytorch.kernels, f"{name}Kernel")(*args, **kwargs))


def with_uniform_prior(high):
    return with_kernel("RBF", lengthscale_prior=gpytorch.priors.UniformPrior(0.0, high))


def matern(nu):
    return zoo.plain(X, Y, kernel=gpytorch.kernels.MaternKernel(nu))


single_task = zoo.BOTORCH["single task"]
OTHERS = {
    "one target": (lambda: zoo.plain(X, Y), lambda: zoo.plain(X, Y + 1e-6 * (Y.max() == Y)), "other data"),
    "row order": (lambda: zoo.plain(X, Y), lambda: zoo.plain(X, Y.flip(0)), "other data"),
    "offset": (lambda: single_task(X, Y), lambda: single_task(X, Y + 5), "other data"),
    "dtype": (
        lambda: zoo.plain(X.round(), Y.round()),
        lambda: zoo.plain(X.round().float(), Y.round().float()),
        "float",
    ),
    "kernel": (lambda: zoo.plain(X, Y), lambda: matern(2.5), "ScaleKernel.* against .*MaternKernel"),
    "smoothness": (lambda: matern(1.5), lambda: matern(2.5), "nu: 1.5 against 2.5"),
    "prior": (lambda: with_prior(1.0), lambda: with_prior(2.0), "another model"),
    "power": (lambda: with_kernel("Polynomial", 2), lambda: with_kernel("Polynomial", 3), "power: 2 against 3"),
    "uniform prior": (lambda: with_uniform_prior(5.0), lambda: with_uniform_prior(6.0), "high"),
    "beside large values": (lambda: zoo.plain(1e9 * X, Y), lambda: zoo.plain(1e9 * X, Y + 1e-6), "other data"),
    "frozen": (lambda: frozen_noise(0.1), lambda: frozen_noise(0.2), "raw_noise"),
}


@pytest.mark.parametrize("change", OTHERS)
def test_another_fit_is_refused(change, path):
    first, second, cause = OTHERS[change]
    train(first, steps=1, checkpoint=path)
    saved = path.read_bytes()
    with pytest.raises(ValueError, match=cause):
        train(second, checkpoint=path)
    assert path.read_bytes() == saved


def test_another_call_is_refused_but_rounding_is_not(path):
    train(lambda: zoo.plain(X, Y), steps=3, checkpoint=path)
    with pytest.raises(ValueError, match="more than steps=2"):
        train(lambda: zoo.plain(X, Y), steps=2, checkpoint=path)
    with pytest.raises(ValueError, match="'Adam' against 'SGD'"):
        train(lambda: zoo.plain(X, Y), optimizer=torch.optim.SGD, checkpoint=path)
    with pytest.raises(ValueError, match="train_steps against fit_gpytorch_mll"):
        safefit.fit_gpytorch_mll(zoo.plain(X, Y)[1], checkpoint=path)
    assert len(train(lambda: zoo.plain(X, Y.nextafter(Y + 1)), checkpoint=path)[1]) == 8


def test_a_stream_is_known_by_its_first_epoch(path):
    train(variational, Shuffling, until=6, checkpoint=path)
    _, mll = variational()
    before = [parameter.clone() for parameter in mll.parameters()]
    with pytest.raises(ValueError, match="other data"):
        train(lambda: (None, mll), lambda: Shuffling(shift=1.0), checkpoint=path)
    assert all(map(torch.equal, before, mll.parameters()))
    with pytest.warns(safefit.FallbackWarning, match="does not repeat the order"):
        assert len(train(variational, lambda: Shuffling(seed=1), checkpoint=path)[1]) == 5


@pytest.mark.parametrize("kind", [list, torch.utils.data.SubsetRandomSampler])
def test_another_fold_of_the_same_dataset_is_refused(kind, path):
    train(variational, lambda: DataLoader(DATASET, 10, sampler=kind(range(25))), until=4, checkpoint=path)
    with pytest.raises(ValueError, match="other data"):
        train(variational, lambda: DataLoader(DATASET, 10, sampler=kind(range(25, 50))), checkpoint=path)


def test_a_scheduled_rate_goes_on_and_a_new_one_is_taken(path):
    def rate_after(steps, lr):
        optimizer = torch.optim.Adam((mll := zoo.plain(X, Y)[1]).parameters(), lr)
        for _ in safefit.train_steps(mll, optimizer, steps, checkpoint=path):
            optimizer.param_groups[0]["lr"] /= 2
        return optimizer.param_groups[0]["lr"]

    assert [rate_after(1, 0.5), rate_after(2, 0.5), rate_after(3, 0.01)] == [0.25, 0.125, 0.005]


def interrupt(*_):
    raise KeyboardInterrupt


BY_LBFGS = {"optimizer_kwargs": {"method": "L-BFGS-B"}}
FITS = {
    "L-BFGS": (lambda: single_task(X, Y), BY_LBFGS),
    "plain": (lambda: zoo.plain(X, Y), BY_LBFGS),
    "list": (lambda: zoo.BOTORCH["list"](X, Y), BY_LBFGS),
    "batched": (lambda: zoo.BOTORCH["two outputs"](X, Y), BY_LBFGS),
    "closed form": (lambda: zoo.botorch_variational(X, Y), {"data_loader": LOADERS["list"]()}),
}


@pytest.mark.parametrize("name", FITS)
def test_an_interrupted_fit_resumes_and_a_finished_one_is_not_repeated(name, path):
    build, options = FITS[name]
    expected, stopped, resumed, again = (build()[1] for _ in range(4))
    safefit.fit_gpytorch_mll(expected, **options)
    zoo.sabotage(
        getattr(stopped.model, "models", [stopped.model])[-1], 70 if "data_loader" in options else 6, interrupt
    )
    with pytest.raises(KeyboardInterrupt):
        safefit.fit_gpytorch_mll(stopped, checkpoint=path, **options)
    safefit.fit_gpytorch_mll(resumed, checkpoint=path, **options)
    assert safefit.report(resumed).resumed_at > 2
    assert safefit.report(resumed).loss == pytest.approx(safefit.report(expected).loss, abs=5e-3)
    assert not safefit.fit_gpytorch_mll(again, checkpoint=path, **options).training
    assert_same_parameters(again, resumed, 0)
    assert safefit.report(again).resumed_at == safefit.report(again).steps == safefit.report(resumed).steps


def test_a_fit_by_steps_keeps_its_optimiser_scheduler_and_place(path):
    def fit(step_limit, **options):
        torch.manual_seed(0)
        settings = {
            "step_limit": step_limit,
            "optimizer": functools.partial(torch.optim.Adam, lr=0.05),
            "scheduler": functools.partial(torch.optim.lr_scheduler.MultiStepLR, milestones=[3, 8]),
            "callback": options.pop("callback", None),
        }
        return safefit.fit_gpytorch_mll(
            variational()[1], data_loader=LOADERS["shuffled"](), optimizer_kwargs=settings, **options
        )

    with pytest.raises(ZeroDivisionError):
        fit(12, checkpoint=path, checkpoint_every=5, callback=lambda _, result: 1 / (result.step - 8))
    resumed = fit(12, checkpoint=path)
    assert_same_parameters(resumed, fit(12), 0)
    assert (safefit.report(resumed).resumed_at, safefit.report(resumed).steps) == (5, 12)
    assert safefit.report(fit(15, checkpoint=path)).steps == 15


def test_botorchs_stopping_rule_resumes_on_a_device(device, path):
    def fit(step_limit, **options):
        mll = zoo.build("single task", device)[1]
        return safefit.fit_gpytorch_mll(mll, optimizer_kwargs={"step_limit": step_limit}, **options)

    fit(2, checkpoint=path)
    assert_same_parameters(fit(4, checkpoint=path), fit(4))


def test_a_model_that_went_on_in_float64_resumes_there(path):
    x = torch.linspace(0, 1, 300).unsqueeze(-1)

    def build():
        likelihood = gpytorch.likelihoods.FixedNoiseGaussianLikelihood(torch.full((300,), 2e-4))
        return zoo.plain(x, 300 * x**2, likelihood=likelihood)[1]

    with pytest.warns(safefit.FallbackWarning, match="float64"):
        first, second = (safefit.fit_gpytorch_mll(build(), checkpoint=path) for _ in range(2))
    assert_same_parameters(second, first, 0)


def test_a_custom_fit_cannot_be_saved(path):
    with pytest.raises(ValueError, match="custom_fit"):
        safefit.fit_gpytorch_mll(zoo.build("custom fit")[1], checkpoint=path)


NOISE = "likelihood.noise_covar.raw_noise"


def pulled_to(mll, captured=0.0):
    """A closure whose optimum has the raw noise at `captured + given`."""
    noise = dict(mll.named_parameters())[NOISE]

    def closure(given=0.0):
        mll.zero_grad()
        (loss := (noise - captured - given).square().sum()).backward()
        return loss, [parameter.grad for parameter in mll.parameters()]

    return closure


def bounded(low, **settings):
    return lambda _: {"optimizer_kwargs": {"bounds": {NOISE: (torch.tensor([low], dtype=X.dtype), None)}, **settings}}


def pinned_at(value):
    return lambda _: {"optimizer_kwargs": {"step_limit": 4, "callback": lambda p, _: p[NOISE].data.fill_(value)}}


def until(loss):
    return lambda _: {"optimizer_kwargs": {"stopping_criterion": lambda now: now < loss}}


def raw_noise(mll):
    return mll.likelihood.raw_noise.item()


# Two calls, and what shows that the second was answered.
QUESTIONS = {
    "bounds": (bounded(-3.0), bounded(-1.0), lambda mll: raw_noise(mll) == -1),
    "bounds, by steps": (bounded(-3.0, step_limit=4), bounded(1.0, step_limit=4), lambda mll: raw_noise(mll) == 1),
    "stopping rule": (until(0.8), until(0.3), lambda mll: safefit.report(mll).loss < 0.3),
    "closure": (
        lambda mll: {"closure": pulled_to(mll, 1.0)},
        lambda mll: {"closure": pulled_to(mll, 2.0)},
        lambda mll: raw_noise(mll) == pytest.approx(2),
    ),
    "closure_kwargs": (
        lambda mll: {"closure": pulled_to(mll), "closure_kwargs": {"given": torch.tensor(1.0)}},
        lambda mll: {"closure": pulled_to(mll), "closure_kwargs": {"given": torch.tensor(2.0)}},
        lambda mll: raw_noise(mll) == pytest.approx(2),
    ),
    "callback": (pinned_at(1.0), pinned_at(5.0), lambda mll: raw_noise(mll) > 4),
}


@pytest.mark.parametrize("change", QUESTIONS)
def test_a_finished_fit_answers_only_its_own_question(change, path):
    def fit(arguments):
        _, mll = zoo.plain(X, Y)
        return safefit.fit_gpytorch_mll(mll, checkpoint=path, **arguments(mll))

    first, second, is_answered = QUESTIONS[change]
    old, same, new, new_again = map(fit, (first, first, second, second))
    assert not is_answered(old)
    assert is_answered(new)
    assert safefit.report(new).resumed_at == safefit.report(old).steps
    for earlier, later in ((old, same), (new, new_again)):
        assert_same_parameters(later, earlier, 0)
        assert safefit.report(later).steps == safefit.report(earlier).steps


def test_a_new_stopping_rule_keeps_its_own_settings_and_the_optimisers_state(path):
    class Countdown:
        def __init__(self, left):
            self.left = left

        def __call__(self, loss):
            self.left -= 1
            return self.left < 0

    def fit(steps, **options):
        settings = {"stopping_criterion": Countdown(steps), "optimizer": torch.optim.Adam}
        return safefit.fit_gpytorch_mll(zoo.plain(X, Y)[1], optimizer_kwargs=settings, **options)

    fit(3, checkpoint=path)
    assert_same_parameters(fit(5, checkpoint=path), fit(8), 0)


def test_an_attribute_of_the_users_own_module_counts(path):
    class Stretched(torch.nn.Module):
        def forward(self, x):
            return self.factor * x

    def lengthscale(factor):
        (features := Stretched()).factor = factor
        mll = safefit.fit_gpytorch_mll(zoo.plain(X, Y, features=features)[1], checkpoint=path)
        return mll.model.covar_module.base_kernel.lengthscale.item()

    assert lengthscale(1.0) == pytest.approx(lengthscale(2.0) / 2, rel=0.02)


def test_a_loop_with_no_steps_left_refuses_another_rate(path):
    def steps(lr):
        _, mll = zoo.plain(X, Y)
        return len(list(safefit.train_steps(mll, torch.optim.Adam(mll.parameters(), lr), 2, checkpoint=path)))

    assert [steps(0.1), steps(0.1)] == [2, 0]
    with pytest.raises(ValueError, match="another lr; raise steps"):
        steps(0.01)
