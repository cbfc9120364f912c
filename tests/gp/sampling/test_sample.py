import copy
import re
import warnings

import gpytorch
import numpy as np
import pandas as pd
import pytest
import torch
from botorch.models import HigherOrderGP, ModelListGP, SingleTaskGP
from botorch.models.transforms import Log, Standardize
from botorch.models.transforms.input import InputPerturbation
from botorch.models.transforms.outcome import ChainedOutcomeTransform
from gpytorch import kernels
from linear_operator.utils.warnings import NumericalWarning

import safefit
from benchmarks.budgets.variational_models import Deep
from safefit._gp.sampling import anchors, exact, pathwise, sampler
from safefit._gp.sampling.job import Job
from tests.support import zoo
from tests.support.versions import has

pytestmark = pytest.mark.filterwarnings("ignore::linear_operator.utils.warnings.NumericalWarning")

DRAWS = 3000
# Two sets of draws differ by 0.026 a covariance, and a test compares some hundreds of those.
TOLERANCE = 0.15


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def points(*shape):
    X = zoo.data(int(np.prod(shape)), seed=3)[0]
    return torch.cat([X[:, :1], X[:, 1:].round()], -1).view(*shape, 2)


def in_tiles(monkeypatch, width=4):
    for name in ("_WHOLE_ROWS", "_TINY_ROWS"):
        monkeypatch.setattr(sampler, name, 0)
    monkeypatch.setattr(exact, "_WIDEST_ON_HOST", width)
    monkeypatch.setattr(exact, "_WIDEST_ON_ACCELERATOR", width)
    monkeypatch.setattr(exact, "_NARROWEST", min(width, 16))
    monkeypatch.setattr("safefit._gp.sampling.job._PASS_POINTS", max(7, width))


def in_linear_time(monkeypatch, route):
    in_tiles(monkeypatch, 64)
    monkeypatch.setattr(exact.Exact, "planned", lambda job: None)
    monkeypatch.setattr(pathwise, "_MOST_FREQUENCIES", 512)
    if route == "blocks":
        monkeypatch.setattr(pathwise.Pathwise, "planned", lambda job, samples: None)
    for name in ("_MOST_ROWS_ON_HOST", "_MOST_ROWS_ON_ACCELERATOR"):
        monkeypatch.setattr(anchors, name, 64 if route == "blocks" else 8)


@torch.no_grad()
def upstream(model, mll, X, noise=False):
    if hasattr(model, "posterior"):
        return model.posterior(X, observation_noise=noise)
    return mll.likelihood.eval()(model.eval()(X)) if noise else model.eval()(X)


def distance(draws, expected):
    """The largest difference of means or covariances between two sets of draws, in standard deviations."""
    assert draws.shape == expected.shape
    ours, theirs = draws.flatten(1).T, expected.flatten(1).T
    deviations = theirs.std(1)
    means = (ours.mean(1) - theirs.mean(1)) / deviations
    return float(max(means.abs().max(), ((ours.cov() - theirs.cov()) / deviations.outer(deviations)).abs().max()))


def _log(X, Y):
    return SingleTaskGP(X, Y.exp(), outcome_transform=ChainedOutcomeTransform(log=Log(), standard=Standardize(1)))


MODELS = zoo.EVERY | {
    "log outcome": lambda X, Y: (_log(X, Y), None),
    "mixed list": lambda X, Y: (ModelListGP(_log(X, Y), SingleTaskGP(X, -Y)), None),
    "perturbed": lambda X, Y: (SingleTaskGP(X, Y, input_transform=InputPerturbation(0.1 * X[:2])), None),
    "all tasks": lambda X, Y: zoo.EVERY["multi-task"](torch.cat([X[:, :1], X], -1), Y),
    "two variational outputs": lambda X, Y: zoo.botorch_variational(X, Y.repeat(1, 2)),
}
NOISY = [
    "single task",
    "fixed noise",
    "two outputs",
    "kronecker",
    "log outcome",
    "plain multi-task",
    "plain variational",
]


@pytest.mark.parametrize(("name", "noise"), [*((name, False) for name in MODELS), *((name, True) for name in NOISY)])
def test_draws_have_the_models_own_distribution_whole_and_on_the_triangle(name, noise, monkeypatch):
    model, mll = MODELS[name](*zoo.data())
    X = points(10)
    expected = upstream(model, mll, X, noise).rsample(torch.Size([DRAWS]))
    whole = safefit.sample(mll or model, X, DRAWS, observation_noise=noise, generator=seeded())
    assert distance(whole, expected) < TOLERANCE
    if name == "sgpr" and not has(gpytorch="1.15"):
        pytest.skip("GPyTorch 1.14 has other covariances between the test points.")
    in_tiles(monkeypatch)
    tiled = safefit.sample(mll or model, X, DRAWS, observation_noise=noise, generator=seeded())
    assert tiled.is_contiguous()
    torch.testing.assert_close(tiled, whole, rtol=0, atol=1e-3)


def test_the_comparison_rejects_right_marginals_that_are_independent():
    posterior = upstream(*zoo.build("single task"), points(10))
    independent = posterior.mean + posterior.variance.sqrt() * torch.randn(DRAWS, 10, 1)
    assert distance(independent, posterior.rsample(torch.Size([DRAWS]))) > 4 * TOLERANCE


@pytest.mark.parametrize("name", ["single task", "two outputs", "mixed", "deep kernel"])
def test_a_kernel_is_tiled_without_the_models_posterior(name, monkeypatch):
    in_tiles(monkeypatch)
    monkeypatch.setattr(exact, "_own_panel", None)
    assert safefit.sample(zoo.build(name)[0], points(10), observation_noise=True).isfinite().all()


def test_a_posterior_that_is_not_its_kernels_leaves_the_fast_path(monkeypatch):
    class Mirrored(SingleTaskGP):
        def posterior(self, X, **kwargs):
            return super().posterior(1 - X, **kwargs)

    model, X = Mirrored(*zoo.data()), points(10)
    in_tiles(monkeypatch)
    assert distance(safefit.sample(model, X, DRAWS), upstream(model, None, X).rsample(torch.Size([DRAWS]))) < TOLERANCE


def test_the_packed_triangle_gives_the_same_draws(monkeypatch):
    model, X = zoo.build("single task")[0], zoo.data(301, seed=3)[0]
    whole = safefit.sample(model, X, 3, generator=seeded())
    in_tiles(monkeypatch, 130)
    torch.testing.assert_close(safefit.sample(model, X, 3, generator=seeded()), whole, rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", ["single task", "two outputs", "batched", "list", "plain"])
def test_batches_of_points_are_independent_and_keep_their_shape(name, monkeypatch):
    model, mll = zoo.build(name)
    X = points(2, 1, 5)
    expected = upstream(model, mll, X).rsample(torch.Size([DRAWS]))
    in_tiles(monkeypatch)
    assert distance(safefit.sample(model, X, DRAWS), expected) < TOLERANCE


def test_many_small_batches_go_in_chunks(simulated):
    model, X = zoo.build("single task", "simulated")[0], points(600, 4).to("simulated")
    start = simulated.peak = simulated.live
    draws = safefit.sample(model, X, 2, memory_limit="1M")
    assert simulated.peak - start <= 2**20
    posterior = upstream(model, None, X)
    assert 0.9 < ((draws - posterior.mean.cpu()) / posterior.variance.sqrt().cpu()).std() < 1.1


def test_a_plain_list_and_a_network_before_the_gp(monkeypatch):
    X, Y = zoo.data()
    in_tiles(monkeypatch)
    members = [zoo.plain(X, Y)[0], zoo.plain(X, -Y)[0]]
    draws = safefit.sample(gpytorch.models.IndependentModelList(*members), points(6), DRAWS)
    expected = torch.stack([upstream(each, None, points(6)).rsample(torch.Size([DRAWS])) for each in members], -1)
    assert distance(draws, expected) < TOLERANCE
    network, _ = zoo.deep_kernel(X, Y)
    expected = upstream(network, None, points(6)).rsample(torch.Size([DRAWS]))
    assert distance(safefit.sample(network, points(6), DRAWS), expected) < TOLERANCE


def test_observations_of_a_classifier_are_labels_with_its_probabilities(monkeypatch):
    X, Y = zoo.data()
    model, mll = zoo.plain_variational(X, Y, likelihood=gpytorch.likelihoods.BernoulliLikelihood())
    model.mean_module.constant = 1.0
    in_tiles(monkeypatch)
    draws = [safefit.sample(mll, X, DRAWS, observation_noise=True, generator=seeded()) for _ in range(2)]
    assert torch.equal(*draws)
    assert draws[0].unique().tolist() == [0, 1]
    torch.testing.assert_close(draws[0].mean(0), upstream(model, mll, X, True).probs, rtol=0, atol=0.05)


def test_a_posterior_that_samples_in_its_own_way_does_so_if_that_fits():
    X, Y = zoo.data(8, outputs=4)
    model = HigherOrderGP(X, Y.view(8, 2, 2))
    draws = [safefit.sample(model, points(3), 2, generator=seeded(seed)) for seed in (0, 0, 1)]
    assert draws[0].shape == (2, 3, 2, 2)
    assert torch.equal(draws[0], draws[1])
    assert not torch.equal(draws[0], draws[2])
    with pytest.raises(safefit.MemoryBudgetError, match="fewer points"):
        safefit.sample(model, points(5000), memory_limit="8M")


def test_a_deep_gp_is_never_drawn_in_parts(monkeypatch):
    """Each call draws its hidden layers anew, so tiles from several calls are no covariance."""
    in_tiles(monkeypatch)
    monkeypatch.setattr(exact.Exact, "planned", None)
    model = Deep([2, 2], 4).double()
    with torch.no_grad():
        shape = model(points(9)).mean.shape  # This draws q(u).
    draws = [safefit.sample(model, points(9), 2, generator=seeded()) for _ in range(2)]
    assert draws[0].shape == (2, *shape)
    assert torch.equal(*draws)


@pytest.mark.parametrize(
    ("route", "kernel", "noise"),
    [
        ("pathwise", kernels.RBFKernel, False),
        ("pathwise", lambda: kernels.ScaleKernel(kernels.MaternKernel(1.5)), True),
        ("blocks", kernels.RQKernel, False),
        ("blocks", kernels.MaternKernel, True),
    ],
)
def test_linear_routes_are_as_close_as_their_one_warning_says(route, kernel, noise, monkeypatch):
    X, Y = zoo.data()
    model, X = SingleTaskGP(X, 50 * Y, covar_module=kernel()), zoo.data(100, seed=3)[0]
    in_linear_time(monkeypatch, route)
    with pytest.warns(safefit.FallbackWarning, match=route) as caught:
        draws = safefit.sample(model, X, 2 * DRAWS, observation_noise=noise, generator=seeded())[..., 0]
    (message,) = [str(each.message) for each in caught if each.category is safefit.FallbackWarning]
    typical, largest = map(float, re.search(r"off by (\S+) .* at most (\S+),", message).groups())
    posterior = upstream(model, None, X, noise)
    deviations = posterior.variance[:, 0].sqrt()
    off = (draws.T.cov() - posterior.covariance_matrix) / deviations.outer(deviations)
    chance = (2 * DRAWS) ** -0.5
    assert ((draws.mean(0) - posterior.mean[:, 0]) / deviations).abs().max() < 5 * chance
    assert off.square().mean().sqrt() < 1.5 * (typical + chance)
    assert off.abs().max() < largest + 6 * chance
    assert typical < 0.05
    with warnings.catch_warnings(action="ignore"):
        assert torch.equal(*(safefit.sample(model, X, 2, generator=seeded()) for _ in range(2)))


@pytest.mark.parametrize(
    ("name", "count", "is_exact"),
    [("single task", 700, True), ("variational", 620, True), ("single task", 3000, False), ("mixed", 1500, False)],
)
def test_it_stays_inside_the_limit_on_a_device(name, count, is_exact, simulated):
    model, X, limit = zoo.build(name, "simulated")[0], points(count).to("simulated"), 5 * 2**20
    start = simulated.peak = simulated.live
    with warnings.catch_warnings(record=True, action="always") as caught:
        draws = safefit.sample(model, X, 2, generator=seeded(), memory_limit=limit)
    assert simulated.peak - start <= limit
    assert (draws.device.type, draws.shape) == ("cpu", (2, count, 1))
    assert sum(each.category is safefit.FallbackWarning for each in caught) == (not is_exact)


def test_it_goes_on_with_less_after_running_out_of_memory(monkeypatch):
    model, X = zoo.build("single task")[0], points(10)
    in_tiles(monkeypatch)
    expected, finish, failures = safefit.sample(model, X, generator=seeded()), Job.finish, [MemoryError]

    def failing_once(*arguments):
        if failures:
            raise failures.pop()
        return finish(*arguments)

    monkeypatch.setattr(Job, "finish", failing_once)
    assert torch.equal(safefit.sample(model, X, generator=seeded()), expected)
    assert not failures


def test_a_generator_is_the_only_source_and_the_model_is_left_as_it_was():
    model, X = zoo.build("single task")[0], points(6)
    state, before, generator = torch.get_rng_state(), copy.deepcopy(model.state_dict()), seeded()
    first, second = (safefit.sample(model, X, generator=generator) for _ in range(2))
    assert not torch.equal(first, second)
    assert torch.equal(safefit.sample(model, pd.DataFrame(X.numpy()), generator=seeded()), first)
    assert torch.equal(torch.get_rng_state(), state)
    assert model.training
    assert not first.requires_grad
    torch.testing.assert_close(model.state_dict(), before)


def test_a_cache_from_before_a_change_of_parameters_is_not_used():
    model, X = zoo.build("single task")[0].eval(), points(6)
    fresh = copy.deepcopy(model)
    model.posterior(X)
    for each in (model, fresh):
        each.covar_module.lengthscale = 0.1
    assert torch.equal(*(safefit.sample(each, X, generator=seeded()) for each in (model, fresh)))


def test_much_jitter_is_not_added_in_silence():
    model, _ = zoo.build("multi-fidelity")  # Its kernel is indefinite between the two fidelities.
    with pytest.warns(NumericalWarning, match="of its variance was added"):
        safefit.sample(model, zoo.data(40, seed=3)[0])


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"model": "model"}, TypeError, "takes a GP"),
        ({"n_samples": 0}, ValueError, "1 or more"),
        ({"n_samples": 2.0}, TypeError, "whole number"),
        ({"generator": 0}, TypeError, "manual_seed"),
        ({"observation_noise": torch.ones(3)}, TypeError, "True or False"),
        ({"X": torch.empty(0, 2)}, ValueError, "no rows"),
        ({"X": torch.ones(3, 5)}, ValueError, "5 column"),
        ({"X": torch.full((3, 2), torch.nan)}, ValueError, "NaN"),
        ({"X": np.ones((10**6, 2)), "memory_limit": "8M"}, safefit.MemoryBudgetError, "needs no copy"),
        ({"memory_limit": "10K"}, safefit.MemoryBudgetError, "memory_limit"),
    ],
)
def test_bad_calls_are_refused_with_the_cause(arguments, error, message):
    with pytest.raises(error, match=message):
        safefit.sample(**{"model": zoo.build("single task")[0], "X": points(3)} | arguments)
