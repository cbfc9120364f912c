"""Budgets of structured, wide and untiled models. Tensors are counted, so no figure depends on the allocator."""

import gpytorch
import pytest
import torch
from botorch.models import HigherOrderGP, KroneckerMultiTaskGP, SingleTaskGP
from gpytorch import kernels, likelihoods, means

import safefit
from safefit._core.memory.sizes import MIB
from safefit._gp.exact import planner
from safefit._gp.exact.growth import GrowthTracker
from safefit._gp.solvers import dense
from safefit._torch.peaks import Tracker
from tests.support import exact, zoo
from tests.support.versions import needs

pytestmark = pytest.mark.filterwarnings("error::safefit.FallbackWarning")

# The oldest releases need more memory for these models, and are refused at these limits.
_LEAN_KERNELS = needs(gpytorch="1.15")


def within(limit, call, *args, **kwargs):
    """Make the call, and check that its tensors stay inside the limit, also if it refuses."""
    try:
        with Tracker() as tracker:
            return call(*args, **kwargs, memory_limit=limit)
    finally:
        assert tracker.peak <= limit


def tasks(rows, count, kernel, columns=2):
    X, Y = zoo.data(rows, columns, count)
    mean = means.MultitaskMean(means.ConstantMean(), count)
    return zoo.plain(X, Y, kernel=kernel, likelihood=likelihoods.MultitaskGaussianLikelihood(count), mean=mean)


def sgpr(rows, inducing):
    likelihood = likelihoods.GaussianLikelihood()
    kernel = kernels.InducingPointKernel(kernels.MaternKernel(0.5), zoo.data(inducing, seed=1)[0], likelihood)
    return zoo.plain(*zoo.data(rows), kernel=kernel, likelihood=likelihood)


def on_a_grid(side, base, wrap=lambda kernel: kernel):
    kernel = kernels.GridKernel(base, [torch.linspace(0, 1, side + more, dtype=torch.float64) for more in (0, 1)])
    X = kernel.full_grid.clone()
    return zoo.plain(X, (5 * X[:, :1] + X[:, 1:]).sin(), kernel=wrap(kernel))


@pytest.mark.parametrize(("rows", "count"), [(300, 4), (100, 20)])
def test_botorchs_kronecker_model_never_makes_the_whole_matrix(rows, count):
    model = KroneckerMultiTaskGP(*zoo.data(rows, outputs=count))
    assert (rows * count) ** 2 * 8 > 10 * MIB
    result = within(10 * MIB, safefit.predict, model, zoo.data(20, seed=1)[0])
    assert result.variance.shape == (20, count)
    within(10 * MIB, exact.by_safefit, zoo.exact_mll(model))


def test_many_tasks_stay_exact():
    model, mll = tasks(150, 24, kernels.MultitaskKernel(kernels.RBFKernel(), 24))
    assert within(8 * MIB, safefit.predict, model, zoo.data(2, seed=1)[0]).mean.shape == (2, 24)
    assert "eigendecomposition" in safefit.plan(mll, memory_limit=8 * MIB).details


def test_a_kronecker_model_goes_task_by_task_before_it_iterates():
    _, mll = tasks(2000, 8, kernels.MultitaskKernel(kernels.RBFKernel(), 8))
    eigen, by_task = (safefit.plan(mll, memory_limit=limit * MIB) for limit in (400, 40))
    assert "eigendecomposition" in eigen.details
    assert "task by task with lean Cholesky" in by_task.details
    assert not by_task.fallbacks


def test_tasks_whose_factors_do_not_fit_together_predict_in_turns():
    model, X = tasks(700, 5, kernels.MultitaskKernel(kernels.RBFKernel(), 5))[0], zoo.data(30, seed=1)[0]
    results = [within(limit * MIB, safefit.predict, model, X) for limit in (12, 12, 100)]
    for result in results[:2]:
        torch.testing.assert_close(result.variance, results[2].variance)


def test_several_inputs_predict_in_the_budget_of_their_fit():
    mll, X = exact.build("hadamard", 800), zoo.data(30, seed=1)[0]
    limit, inputs = 12 * MIB, (X, X[:, 1:].round().long())
    assert safefit.plan(mll, memory_limit=limit).strategy == "lean Cholesky"
    result = within(limit, safefit.predict, mll.model, inputs)
    with torch.no_grad(), Tracker() as upstream:
        torch.testing.assert_close(result.variance, mll.model.eval()(*inputs).variance)
    assert upstream.peak > limit


def test_sgpr_does_not_hold_rows_times_inducing_points():
    (model, mll), limit = sgpr(16_000, 100), 10 * MIB
    assert limit < 16_000 * 100 * 8
    within(limit, exact.by_safefit, mll)
    within(limit, safefit.predict, model, zoo.data(200, seed=2)[0])


def test_sgpr_plans_a_million_rows_inside_256_mib():
    plan = safefit.plan(sgpr(1_000_000, 500)[1], memory_limit="256MiB")
    assert plan.details == "1,000,000 rows of rank 500, 1,024 at a time"


@pytest.mark.parametrize(
    ("limit", "tiles"), [(40, "tuned tiles"), pytest.param(16, "tiles of the kernel", marks=_LEAN_KERNELS)]
)
def test_two_thousand_columns_stay_exact(limit, tiles):
    X, Y = zoo.data(200, 2000)
    mll = zoo.exact_mll(SingleTaskGP(X, Y))
    assert tiles in safefit.plan(mll, memory_limit=limit * MIB).details
    torch.testing.assert_close(within(limit * MIB, exact.by_safefit, mll), exact.by_upstream(mll))
    result = within(limit * MIB, safefit.predict, mll.model, X[:9].flip(-1))
    torch.testing.assert_close(result.variance, mll.model.posterior(X[:9].flip(-1)).variance.detach())


def test_coregionalised_kernels_with_many_columns_stay_exact():
    bases = [kernels.RBFKernel(ard_num_dims=60), kernels.RQKernel(ard_num_dims=60)]
    _, mll = tasks(100, 4, kernels.LCMKernel(bases, 4), columns=60)
    torch.testing.assert_close(within(12 * MIB, exact.by_safefit, mll), exact.by_upstream(mll))


@pytest.mark.parametrize(
    "build",
    [
        lambda: tasks(30, 300, kernels.LCMKernel([kernels.RBFKernel(), kernels.RQKernel()], 300)),
        lambda: sgpr(100, 3000),
        lambda: zoo.plain(*zoo.data(50, 4), kernel=kernels.GridInterpolationKernel(kernels.RBFKernel(), 40, 4)),
    ],
    ids=["tasks", "inducing points", "grid points"],
)
def test_a_survey_refuses_before_it_passes_the_limit(build):
    with pytest.raises(safefit.MemoryBudgetError):
        within(16 * MIB, safefit.plan, build()[1])


@_LEAN_KERNELS
def test_a_small_model_with_a_costly_kernel_is_surveyed():
    _, mll = zoo.plain(*zoo.data(100, 50), kernel=kernels.SpectralMixtureKernel(2, ard_num_dims=50))
    with Tracker() as upstream:
        expected = exact.by_upstream(mll)
    assert upstream.peak > 32 * MIB
    torch.testing.assert_close(within(32 * MIB, exact.by_safefit, mll), expected)


def _kiss():
    return zoo.PLAIN["kiss"](*zoo.data(200))[1]


def _leave_one_out():
    model, _ = zoo.plain(*zoo.data(300))
    return gpytorch.mlls.LeaveOneOutPseudoLikelihood(model.likelihood, model)


@pytest.mark.parametrize("build", [_kiss, _leave_one_out])
def test_the_figure_in_a_refusal_is_enough_and_not_far_more(build):
    with Tracker() as upstream:
        expected = exact.by_upstream(build())
    with pytest.raises(safefit.MemoryBudgetError) as caught:
        within(6 * MIB, exact.by_safefit, build())
    assert caught.value.needed < 4 * upstream.peak + 4 * MIB
    torch.testing.assert_close(within(caught.value.needed, exact.by_safefit, build()), expected)


def test_an_estimate_that_is_too_high_refuses_nothing():
    X, Y = zoo.data(60, outputs=200)
    mll = zoo.exact_mll(HigherOrderGP(X, Y.view(60, 10, 20)))
    with gpytorch.settings.fast_computations(log_prob=True):
        assert planner.Dense(planner.outline(planner.ModelView(mll))).bytes > 16 * MIB
        within(16 * MIB, exact.by_safefit, mll)


def test_an_estimate_that_is_too_low_is_stopped_in_the_first_evaluation(monkeypatch):
    monkeypatch.setattr(dense, "HOST_TILE_SLACK", 0.5)
    mll = _leave_one_out()
    assert safefit.plan(mll, memory_limit=6 * MIB).estimated_bytes < 6 * MIB
    with pytest.raises(safefit.MemoryBudgetError, match="This needs about"):
        within(6 * MIB, exact.by_safefit, mll)


def test_a_peak_that_is_hidden_at_few_rows_is_foreseen():
    def work(rows):
        torch.ones(rows, 1000).sum()
        torch.ones(rows, rows).exp().exp().exp().sum()

    with GrowthTracker(2, MIB) as tracker:
        at_once, in_all = tracker.at_once(work), tracker.in_all(work)
    assert (at_once.linear, at_once.quadratic) == (4000, 8)
    assert in_all.quadratic == 16


@pytest.mark.parametrize(
    ("base", "wrap"),
    [(kernels.RBFKernel, kernels.ScaleKernel), (kernels.MaternKernel, lambda kernel: kernel)],
    ids=["scaled", "not separable"],
)
def test_a_grid_kernel_is_exact_in_a_small_budget(base, wrap):
    _, mll = on_a_grid(29, base(), wrap)
    with gpytorch.settings.use_toeplitz(False):
        expected = exact.by_upstream(mll)
    torch.testing.assert_close(within(12 * MIB, exact.by_safefit, mll), expected)
