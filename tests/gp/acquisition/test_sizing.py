"""A search stays inside its limit or refuses in time, whatever grows: rows, columns, q, samples or the baseline."""

import botorch.optim
import pytest
import torch
from botorch import acquisition
from botorch.acquisition.multi_objective.logei import qLogNoisyExpectedHypervolumeImprovement
from botorch.utils.sampling import draw_sobol_normal_samples, draw_sobol_samples
from gpytorch import kernels
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

import safefit
from safefit._core.memory.sizes import MIB
from safefit._gp.acquisition.sizing import Sizer
from safefit._gp.upstream.sobol import lean_sobol
from safefit._torch.peaks import Tracker, peak_of
from tests.differential.test_optimize_acqf import Bowl
from tests.gp.acquisition import cases
from tests.gp.acquisition.cases import BOUNDS, build, data, function_of, in_a_search, value_and_gradient

pytestmark = pytest.mark.filterwarnings("ignore")
QUICK = {"maxiter": 1}


def peak_and_result(search, *args, **kwargs):
    """The counted bytes of tensors, and what it returned or the refusal."""
    with Tracker() as tracker:
        try:
            result = search(*args, **kwargs)
        except safefit.MemoryBudgetError as error:
            result = error
    return tracker.peak, result


@pytest.mark.parametrize("options", [{}, {"sample_around_best": True}])
def test_many_rows_take_one_triangle(options):
    def search(optimize, **limit):
        function = acquisition.qLogExpectedImprovement(build("default", rows=700), 9.0, cases.sampler())
        return peak_and_result(optimize, function, BOUNDS, 1, 2, 64, QUICK | options, **limit)

    their_peak, expected = search(botorch.optim.optimize_acqf)
    peak, found = search(safefit.optimize_acqf, memory_limit="10MiB")
    assert peak < 10 * MIB < their_peak
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-6)


def hypervolume():
    return qLogNoisyExpectedHypervolumeImprovement(build("batched"), [0, 0], data()[0][:4], cases.sampler(128))


def many_samples():
    objective = acquisition.GenericMCObjective(lambda Y, X=None: (Y * torch.linspace(1, 2, 600)).mean(-1))
    return acquisition.qLogExpectedImprovement(build("sum of kernels"), 9.0, objective=objective)


def large_baseline():
    return acquisition.qLogNoisyExpectedImprovement(
        build("default"), data(350)[0], cases.sampler(), prune_baseline=False
    )


@pytest.mark.parametrize(
    ("make", "q", "options"), [(hypervolume, 5, {}), (many_samples, 3, {}), (large_baseline, 2, {"sequential": True})]
)
def test_a_refusal_comes_in_time_and_its_figure_is_enough(make, q, options):
    def search(function, limit):
        torch.manual_seed(0)
        return peak_and_result(safefit.optimize_acqf, function, BOUNDS, q, 1, 1, QUICK, memory_limit=limit, **options)

    peak, refusal = search(function := make(), 4 * MIB)
    assert peak < refusal.allowed == 4 * MIB < refusal.needed
    peak, found = search(function, refusal.needed)
    assert peak < refusal.needed
    torch.testing.assert_close(found, search(make(), None)[1], rtol=1e-5, atol=1e-6)


def test_the_subsets_of_a_large_q_are_never_listed():
    peak, refusal = peak_and_result(safefit.optimize_acqf, hypervolume(), BOUNDS, 40, 1, 2, memory_limit="8MiB")
    assert peak < 8 * MIB < 2**40 < refusal.needed
    assert "sequential=True" in refusal.remedy


@pytest.mark.parametrize("place", [(kernels.RQKernel, "forward"), (kernels.RQKernel, "__getstate__")])
def test_a_model_that_was_stopped_inside_a_kernel_or_a_fantasy_is_whole(place, monkeypatch):
    model, X = build("sum of kernels"), data(4)[0]
    model.covar_module = model.covar_module.kernels[0]
    expected, own = model.posterior(X).mean.detach(), getattr(*place)

    def greedy(kernel, *args, **kwargs):
        if Tracker in map(type, _get_current_dispatch_mode_stack()):
            torch.empty(2**23)
        return own(kernel, *args, **kwargs)

    monkeypatch.setattr(*place, greedy)
    with pytest.raises(safefit.MemoryBudgetError):
        safefit.optimize_acqf_discrete(
            acquisition.qNegIntegratedPosteriorVariance(model, X), 1, X, memory_limit="16MiB"
        )
    torch.testing.assert_close(model.posterior(X).mean, expected)


def test_raw_samples_count_against_the_budget():
    def search(optimize, **limit):
        torch.manual_seed(0)
        return peak_and_result(
            optimize, Bowl(), torch.tensor([[0.0], [1.0]]).double().repeat(1, 250), 4, 2, 512, QUICK, **limit
        )

    their_peak, expected = search(botorch.optim.optimize_acqf)
    peak, found = search(safefit.optimize_acqf, memory_limit="8MiB")
    assert peak < 8 * MIB < their_peak
    torch.testing.assert_close(found, expected)
    peak, refusal = search(safefit.optimize_acqf, memory_limit="3MiB")
    assert (peak < MIB, "raw_samples" in refusal.remedy) == (True, True)


def test_so_does_the_workspace_of_the_optimiser():
    sizes = []

    def bowl(X):
        sizes.extend([len(X)] * X.requires_grad)
        return -(X - 0.3).square().sum((-1, -2))

    bounds = torch.tensor([[0.0], [1.0]]).double().repeat(1, 1000)
    candidate, _ = safefit.optimize_acqf(bowl, bounds, 1, 16, 16, memory_limit="4MiB")
    torch.testing.assert_close(candidate, torch.full_like(candidate, 0.3))
    assert 1 < max(sizes) < 8


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("seed", [None, 3])
def test_lean_sobol_points_are_the_very_same(dtype, seed):
    def drawn(draw):
        torch.manual_seed(0)
        bounds = torch.stack([-torch.rand(67), torch.rand(67)]).to(dtype)
        return draw(bounds=bounds, n=301, q=3, seed=seed), draw_sobol_normal_samples(70, 5, seed=seed), torch.rand(1)

    expected = drawn(draw_sobol_samples)
    with lean_sobol():
        lean = botorch.optim.initializers.draw_sobol_samples
        assert lean is not draw_sobol_samples
        torch.testing.assert_close(drawn(lean), expected, rtol=0, atol=0)
        assert peak_of(lambda: torch.quasirandom.SobolEngine(1000, scramble=True)) < MIB
    assert peak_of(lambda: torch.quasirandom.SobolEngine(1000, scramble=True)) > 6 * MIB


@pytest.mark.parametrize(
    ("model", "rows", "function", "q"),
    [
        ("matern 5/2", 200, "qLogNEI, pending", 1),
        ("warped", 25, "qLogNEI", 6),
        ("default", 25, "qLogEI, thin", 30),
        ("default", 25, "qLogEI", 2),
        ("linear mean", 25, "qNEI", 2),
        ("fixed noise", 25, "qUCB", 2),
        ("list", 100, "qLogNEI, scalarized", 2),
        ("batched", 100, "qLogEI, linear", 3),
    ],
)
def test_the_estimate_is_a_bound_and_saves_the_trial(model, rows, function, q, monkeypatch):
    estimates, bounded = [], Sizer._bounded
    monkeypatch.setattr(Sizer, "_bounded", lambda self, X: estimates.append(self._estimate(X)) or bounded(self, X))
    monkeypatch.setattr(Sizer, "_measured", None)
    with in_a_search(function := function_of(function, build(model, rows))):
        peak = peak_of(lambda: value_and_gradient(function, torch.rand(20, q, 3, dtype=torch.float64)))
    ((shared, each),) = estimates
    assert peak < shared + 20 * each
