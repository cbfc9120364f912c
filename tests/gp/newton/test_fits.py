"""The default fit of small exact GPs, through the public function."""

import functools
import tracemalloc
import warnings
from unittest import mock

import botorch
import gpytorch
import pytest
import torch
from botorch.cross_validation import gen_loo_cv_folds
from botorch.exceptions import OptimizationWarning
from botorch.models import SingleTaskGP
from botorch.optim.fit import fit_gpytorch_mll_scipy
from gpytorch import constraints, kernels, likelihoods, priors

import safefit
from safefit._gp.optimizers.newton.arrays.surface import ArraySurface
from tests.gp.newton.models import CLOSED, data, loss_of
from tests.gp.newton.test_derivatives import Subclass, space_of, surfaces_of
from tests.support import zoo
from tests.support.tools import assert_same_parameters, live_graphs

pytestmark = pytest.mark.filterwarnings("ignore")

ARRAYS, AUTOGRAD = "closed form on arrays, trust-region Newton", "dense Cholesky with autograd, trust-region Newton"
BY_LBFGS = {"method": "L-BFGS-B"}
X, Y = zoo.data(50)
KINDS = {ARRAYS: kernels.RBFKernel, AUTOGRAD: Subclass}


def single_task(strategy=ARRAYS, X=X, Y=Y):
    return zoo.exact_mll(SingleTaskGP(X, Y, covar_module=kernels.ScaleKernel(KINDS[strategy](ard_num_dims=2))))


def fit(mll, **settings):
    """Fit, and return the report once its loss is seen to be the model's."""
    safefit.fit_gpytorch_mll(mll, optimizer_kwargs=settings)
    assert not mll.training
    report = safefit.report(mll)
    assert report.loss == pytest.approx(loss_of(mll).sum().item(), abs=1e-3)
    return report


@pytest.mark.parametrize("name", ["default", "two outputs", "priors", "other priors", "bounded", "linear mean"])
def test_it_ends_no_worse_than_lbfgs_and_draws_no_random_numbers(name):
    ours, theirs = (CLOSED[name](*data(25)) for _ in range(2))
    state = torch.get_rng_state()
    report = fit(ours)
    assert (report.strategy, report.status) == (ARRAYS, "finished")
    assert torch.equal(state, torch.get_rng_state())
    assert all(parameter.grad is None for parameter in ours.parameters())
    assert report.loss < fit(theirs, options={"maxiter": 60}).loss + 1e-4


def test_autograd_ends_where_the_closed_form_does():
    closed, general = fit(single_task(ARRAYS)), fit(single_task(AUTOGRAD))
    assert (general.strategy, general.loss) == (AUTOGRAD, pytest.approx(closed.loss, abs=1e-4))


@pytest.mark.parametrize("arguments", [{"optimizer_kwargs": BY_LBFGS}, {"optimizer": fit_gpytorch_mll_scipy}])
def test_upstreams_path_is_there_for_the_asking(arguments):
    ours, theirs = (zoo.build("fixed noise")[1] for _ in range(2))
    assert_same_parameters(safefit.fit_gpytorch_mll(ours, **arguments), botorch.fit_gpytorch_mll(theirs))


def test_gpytorch_computes_the_kernel_only_for_the_check():
    with mock.patch.object(kernels.RBFKernel, "forward", autospec=True, side_effect=kernels.RBFKernel.forward) as spy:
        assert safefit.report(safefit.fit_gpytorch_mll(single_task())).steps > 3
    assert spy.call_count == 1


def test_a_closed_form_that_the_model_contradicts_is_undone():
    forward = kernels.RBFKernel.forward
    with mock.patch.object(kernels.RBFKernel, "forward", lambda *args, **kwargs: forward(*args, **kwargs) ** 3):
        ours, theirs = single_task(), single_task(AUTOGRAD)
        assert fit(ours).strategy == fit(theirs).strategy == AUTOGRAD
    assert_same_parameters(ours, theirs, 0)


def test_a_matrix_that_cannot_be_factorised_is_left_to_botorchs_jitter_and_retries():
    def singular():
        with gpytorch.settings.min_fixed_noise(double_value=0.0):
            return zoo.exact_mll(SingleTaskGP(X[:8].repeat(3, 1), Y[:8].repeat(3, 1), torch.zeros(24, 1).double()))

    ours = safefit.fit_gpytorch_mll(singular(), optimizer_kwargs={"timeout_sec": 0})
    assert safefit.report(ours).strategy.endswith("L-BFGS-B")


def test_a_nearly_singular_matrix_and_a_constant_column():
    inputs = torch.cat([X, X]).index_fill(1, torch.tensor([1]), 0.5)
    noise = torch.full((len(inputs),), 1e-6, dtype=X.dtype)
    kernel = kernels.ScaleKernel(kernels.RBFKernel(ard_num_dims=2))
    model, mll = zoo.plain(
        inputs, inputs[:, :1] ** 2, kernel=kernel, likelihood=likelihoods.FixedNoiseGaussianLikelihood(noise)
    )
    before = kernel.base_kernel.lengthscale[0, 1].item()
    assert fit(mll).strategy == ARRAYS
    assert (model.eval()(inputs[:5]).mean - inputs[:5, 0] ** 2).abs().max() < 1e-3
    assert before / 3 < kernel.base_kernel.lengthscale[0, 1].item() < before * 3


@pytest.mark.parametrize(
    "options",
    [
        {"lengthscale_constraint": constraints.Interval(0.01, 0.1)},
        {"lengthscale_constraint": constraints.Interval(0.01, 0.1, transform=None, initial_value=0.05)},
        {
            "lengthscale_constraint": constraints.GreaterThan(0.01, initial_value=0.05),
            "lengthscale_prior": priors.UniformPrior(0.02, 0.1),
        },
    ],
)
def test_an_active_bound_is_reached_and_kept(options):
    held = kernels.RBFKernel().requires_grad_(False)
    held.lengthscale = 0.1
    model, mll = zoo.plain(X, Y, kernel=kernels.RBFKernel(**options))
    fit(mll)
    fit(reference := zoo.plain(X, Y, kernel=held)[1])
    assert 0.1 - 1e-5 < model.covar_module.lengthscale.item() <= torch.tensor(0.1).item()
    assert model.mean_module.constant.item() == pytest.approx(reference.model.mean_module.constant.item(), abs=5e-3)


def test_the_users_bounds_and_parameters():
    mll, untouched = single_task(), single_task()
    name = "model.covar_module.raw_outputscale"
    report = fit(mll, parameters={name: mll.get_parameter(name)}, bounds={name: (None, -0.7)})
    assert (report.strategy, mll.get_parameter(name).item()) == (ARRAYS, -0.7)
    untouched.get_parameter(name).data.fill_(-0.7)
    assert_same_parameters(mll, untouched, 0)


def test_folds_are_fitted_as_each_would_be_alone():
    folds = gen_loo_cv_folds(X[:8], Y[:8])
    report = fit(together := zoo.exact_mll(SingleTaskGP(folds.train_X, folds.train_Y)))
    alone = [fit(zoo.exact_mll(SingleTaskGP(*fold))).loss for fold in zip(folds.train_X, folds.train_Y, strict=True)]
    assert report.strategy == ARRAYS
    assert loss_of(together).tolist() == pytest.approx(alone, abs=1e-5)


def test_a_batch_that_shares_parameters_is_fitted_as_a_whole():
    def shared():
        return zoo.plain(torch.stack([X, X.flip(-1)]), torch.stack([Y, -Y]))[1]

    assert fit(shared()).loss == pytest.approx(fit(shared(), **BY_LBFGS).loss, abs=1e-4)


def test_further_starts_find_a_period_and_the_scale_of_raw_data():
    x = X[:, :1]
    seasonal = zoo.plain(x, torch.sin(2 * torch.pi * x / 0.13), kernel=kernels.ScaleKernel(kernels.PeriodicKernel()))
    raw = zoo.plain(1000 * X, 5000 + 300 * Y)
    for (model, mll), at, expected, error in (
        (seasonal, x + 0.01, torch.sin(2 * torch.pi * (x + 0.01) / 0.13), 0.05),
        (raw, 1000 * X + 5, 5000 + 300 * Y, 60),
    ):
        fit(mll)
        assert (model.eval()(at).mean - expected[:, 0]).abs().max() < error


@pytest.mark.parametrize("strategy", KINDS)
def test_float32_stays_float32(strategy):
    report = fit(mll := single_task(strategy, X.float(), Y.float()))
    assert (report.strategy, report.fallbacks) == (strategy, ())
    assert {parameter.dtype for parameter in mll.parameters()} == {torch.float32}
    assert report.loss == pytest.approx(fit(single_task(strategy)).loss, abs=1e-3)


@pytest.mark.parametrize("strategy", KINDS)
def test_a_model_on_a_device_is_fitted_on_the_host_and_stays_where_it_is(strategy, device):
    mll = single_task(strategy, X.to(device), Y.to(device))
    report = safefit.report(safefit.fit_gpytorch_mll(mll))
    assert report.strategy == strategy
    assert {parameter.device for parameter in mll.parameters()} == {device}
    assert_same_parameters(mll, safefit.fit_gpytorch_mll(single_task(strategy)), 1e-4)


@pytest.mark.parametrize("name", ["single task", "two outputs", "priors"])
def test_a_callback_sees_the_model_at_each_better_point(name):
    def callback(parameters, result):
        assert parameters.keys() == dict(mll.named_parameters()).keys()
        seen.append((result.step, result.fval, loss_of(mll).sum().item()))

    seen, (_, mll) = [], zoo.build(name)
    report = fit(mll, callback=callback)
    steps, given, actual = map(list, zip(*seen, strict=True))
    assert (report.strategy, steps) == (ARRAYS, list(range(1, report.steps + 1)))
    assert given == pytest.approx(actual, abs=1e-6)
    assert given == sorted(given, reverse=True)


def raising_at(step, error):
    def callback(_, result):
        if result.step == step:
            raise error

    return callback


def test_a_time_limit_and_a_callback_stop_it():
    for settings, steps in (({"timeout_sec": 0}, 1), ({"callback": raising_at(2, StopIteration)}, 2)):
        report = fit(single_task(), **settings)
        assert (report.strategy, report.status, report.steps) == (ARRAYS, "stopped", steps)


def test_a_callbacks_warning_restarts_it_from_the_priors():
    def callback(_, result):
        attempts.extend([1] * (result.step == 1))
        if len(attempts) == 1:
            warnings.warn("Try again.", OptimizationWarning, stacklevel=1)

    attempts = []
    assert (fit(zoo.build("single task")[1], callback=callback).strategy, len(attempts)) == (ARRAYS, 2)


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
def test_ctrl_c_keeps_the_progress_and_an_error_undoes_it(error):
    def derivatives(surface):
        if next(calls) == 3:
            raise error
        return original(surface)

    calls, original, mll = iter(range(99)), ArraySurface.derivatives, single_task()
    start = loss_of(mll).item()
    with mock.patch.object(ArraySurface, "derivatives", derivatives), pytest.raises(error):
        safefit.fit_gpytorch_mll(mll)
    assert loss_of(mll).item() < start - 0.1 if error is KeyboardInterrupt else loss_of(mll).item() == start


@pytest.mark.parametrize("strategy", KINDS)
def test_it_resumes_from_a_checkpoint(strategy, tmp_path):
    saving = functools.partial(safefit.fit_gpytorch_mll, checkpoint=tmp_path / "fit", checkpoint_every=1)
    with pytest.raises(ZeroDivisionError):
        saving(single_task(strategy), optimizer_kwargs={"callback": raising_at(3, ZeroDivisionError)})
    report = safefit.report(resumed := saving(single_task(strategy)))
    assert (report.strategy, report.resumed_at) == (strategy, 3)
    assert report.loss == pytest.approx(fit(single_task(strategy)).loss, abs=1e-4)
    assert_same_parameters(saving(single_task(strategy)), resumed, 0)


@pytest.mark.parametrize(
    "name", ["default", "Matérn 0.5", "RQ", "periodic", "polynomials", "mixed", "fidelities", "decays"]
)
def test_the_arrays_take_no_more_than_they_declare(name):
    space = space_of(mll := CLOSED[name](*data(250)))
    tracemalloc.start()
    try:
        reading_alone, surface = tracemalloc.get_traced_memory()[0], surfaces_of(mll, space)[0]
        tracemalloc.reset_peak()
        surface.loss(space.start[surface.coordinates])
        surface.derivatives()
        peak = tracemalloc.get_traced_memory()[1] - reading_alone
    finally:
        tracemalloc.stop()
    assert surface.bytes / 2 < peak <= surface.bytes


def test_a_budget_that_the_arrays_would_pass_leaves_them_alone():
    mll = zoo.plain(*zoo.data(900), kernel=kernels.ScaleKernel(kernels.MaternKernel()))[1]
    safefit.fit_gpytorch_mll(mll, memory_limit="48MiB", optimizer_kwargs={"timeout_sec": 0})
    assert safefit.report(mll).strategy.startswith("lean Cholesky")


def test_no_graph_is_left_also_in_a_module_that_keeps_its_outputs():
    class Keeping(zoo.Exact):
        def forward(self, x):
            self.kept.append((output := super().forward(x)).mean * 2)
            return output

    model, before = Keeping(X, Y[:, 0]).double(), live_graphs()
    model.kept = []
    model(X)
    assert live_graphs() > before
    assert safefit.report(safefit.fit_gpytorch_mll(zoo.exact_mll(model))).strategy == ARRAYS
    assert all(mean.grad_fn is None for mean in model.kept)


def test_a_start_with_too_little_noise_is_raised_but_a_fitted_one_is_kept():
    def first_loss(mll):
        return fit(mll, timeout_sec=0).loss

    noisy = zoo.exact_mll(SingleTaskGP(*zoo.data(30, noise=1.0)))
    assert loss_of(noisy).item() > 10
    assert first_loss(noisy) < 2
    best = fit(quiet := zoo.build("single task")[1]).loss
    assert first_loss(quiet) <= best + 1e-9


def test_a_variance_that_has_all_but_vanished_comes_back():
    function = kernels.ScaleKernel(kernels.RBFKernel().requires_grad_(False))
    model, mll = zoo.plain(X, Y, kernel=function)
    function.outputscale = 1e-6
    fit(mll)
    assert function.outputscale.item() > 0.1
    assert model.likelihood.noise.item() < 0.05
