import functools
import inspect
import warnings
from unittest.mock import Mock

import botorch
import gpytorch
import pytest
import torch
from botorch.exceptions import ModelFittingError, OptimizationWarning
from botorch.models import SingleTaskGP
from botorch.optim.closures import get_loss_closure_with_grads
from botorch.optim.core import OptimizationResult, OptimizationStatus
from botorch.optim.fit import fit_gpytorch_mll_torch
from gpytorch.kernels import RBFKernel, ScaleKernel

import safefit
from tests.support import zoo
from tests.support.tools import allocated, assert_same_parameters, python
from tests.support.versions import has


def loss_of(mll):
    mll.train()
    return -mll(mll.model(*mll.model.train_inputs), mll.model.train_targets).sum().item()


def test_upstreams_arguments_come_first():
    upstream = list(inspect.signature(botorch.fit_gpytorch_mll).parameters)[:-1]
    assert list(inspect.signature(safefit.fit_gpytorch_mll).parameters)[: len(upstream)] == upstream


@pytest.mark.parametrize("name", zoo.BOTORCH)
def test_botorch_models_end_where_upstream_does(name):
    options = {"optimizer_kwargs": {"options": {"maxiter": 25}}}
    options |= {"numbers_of_outliers": [0, 2]} if name == "custom fit" else {}
    theirs = botorch.fit_gpytorch_mll(zoo.build(name)[1], **options)
    their_next_number = torch.rand(1)
    model, mll = zoo.build(name)

    assert safefit.fit_gpytorch_mll(mll, **options) is mll

    assert_same_parameters(mll, theirs)
    assert torch.rand(1) == their_next_number
    assert mll.training == theirs.training
    assert all(parameter.grad is None for parameter in mll.parameters())
    assert safefit.report(model).status != "failed"


def test_botorchs_torch_routine_follows_upstreams_path():
    options = {"optimizer": fit_gpytorch_mll_torch, "optimizer_kwargs": {"step_limit": 20}}
    ours = safefit.fit_gpytorch_mll(zoo.build("two outputs")[1], **options)
    assert_same_parameters(ours, botorch.fit_gpytorch_mll(zoo.build("two outputs")[1], **options))


def test_a_closure_of_the_users_is_used():
    _, mll = zoo.build("single task")
    closure, weights = get_loss_closure_with_grads(mll, dict(mll.named_parameters())), []

    def counting(weight):
        weights.append(weight)
        return closure()

    safefit.fit_gpytorch_mll(mll, closure=counting, closure_kwargs={"weight": 2})
    assert set(weights) == {2}
    assert_same_parameters(mll, botorch.fit_gpytorch_mll(zoo.build("single task")[1]))


@pytest.mark.parametrize("name", zoo.PLAIN)
def test_plain_models_learn_the_function(name):
    X, Y = zoo.data(80)
    model, mll = zoo.PLAIN[name](X, Y)
    safefit.fit_gpytorch_mll(mll, **({"data_loader": [(X, Y)]} if "variational" in name else {}))
    test_X, test_Y = zoo.data(50, seed=1, noise=0)
    assert not model.training
    assert (model(test_X).mean.reshape(50, -1)[:, :1] - test_Y).square().mean().sqrt() < 0.12


def test_a_plain_fit_imports_no_botorch_and_changes_no_setting():
    code = """
        import sys, torch, gpytorch, safefit

        class GP(gpytorch.models.ExactGP):
            def __init__(self, x, y):
                super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood())
                self.kernel = gpytorch.kernels.RBFKernel()

            def forward(self, x):
                return gpytorch.distributions.MultivariateNormal(torch.zeros(len(x)), self.kernel(x))

        x = torch.rand(900)
        model = GP(x, torch.sin(6 * x) + 0.1 * torch.randn(900))
        state = torch.get_rng_state()
        safefit.fit_gpytorch_mll(gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model))
        print("botorch" in sys.modules, gpytorch.settings.fast_computations.log_prob.on())
        print(torch.equal(state, torch.get_rng_state()), round(model.likelihood.noise.item(), 2))
    """
    assert python(code).split() == ["False", "True", "True", "0.01"]


@pytest.mark.parametrize("name", ["normalized", "two outputs", "list", "plain"])
def test_from_a_device_a_cpu_copy_comes_back(name, device):
    model, mll = zoo.build(name, device)
    fitted = safefit.fit_gpytorch_mll(mll)
    assert {p.device.type for p in fitted.parameters()} == {"cpu"}
    assert {p.device for p in mll.parameters()} == {device}
    torch.testing.assert_close(zoo.predict(fitted.model), zoo.predict(model, device))
    assert safefit.report(fitted).device == str(device)
    assert safefit.fit_gpytorch_mll(mll, to_cpu=False) is mll


def test_a_finished_fit_is_returned_when_it_cannot_be_copied(device):
    class Uncopyable:
        def __deepcopy__(self, memo):
            raise OSError("a socket")

    model, mll = zoo.build("plain", device)
    model.attachment = Uncopyable()
    with pytest.warns(UserWarning, match="CPU copy could not be made"):
        assert safefit.fit_gpytorch_mll(mll) is mll


def test_a_fit_keeps_nothing_on_the_device(device):
    _, mll = zoo.build("single task", device)
    before = allocated(device, collect=True)
    safefit.fit_gpytorch_mll(mll)
    assert allocated(device) <= before
    assert safefit.report(mll).peak_bytes > 20 * 20 * 8


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ({"dataloader": []}, "data_loader"),
        ({"lr": 0.1}, "functools.partial"),
        ({"step_limit": 5}, "optimizer_kwargs"),
        ({"optimizer": torch.optim.Adam}, "whole fitting routine"),
        ({"optimizer_kwargs": {"lr": 0.1}}, "functools.partial"),
    ],
)
def test_misplaced_arguments_are_refused(arguments, advice):
    with pytest.raises(TypeError, match=advice):
        safefit.fit_gpytorch_mll(zoo.build("single task")[1], **arguments)


@pytest.mark.parametrize(("arguments", "text"), [({"colour": 1}, "ignored"), ({"data_loader": [zoo.data()]}, "exact")])
def test_unused_arguments_warn(arguments, text):
    with pytest.warns(UserWarning, match=text) as caught:
        safefit.fit_gpytorch_mll(zoo.build("single task")[1], **arguments)
    assert caught[0].filename == __file__


def test_a_model_in_place_of_an_mll_is_refused():
    with pytest.raises(TypeError, match="Wrap the model"):
        safefit.fit_gpytorch_mll(zoo.build("plain")[0])


def test_nan_in_the_training_data_is_named():
    X, Y = zoo.data()
    Y[3] = torch.nan
    with pytest.raises(ValueError, match="train_targets has 1 NaN"):
        safefit.fit_gpytorch_mll(zoo.plain(X, Y)[1])


def test_a_column_of_targets_fits_as_a_vector_does():
    X, Y = zoo.data()
    column = safefit.fit_gpytorch_mll(zoo.exact_mll(zoo.Exact(X, Y).double()))
    assert_same_parameters(column, safefit.fit_gpytorch_mll(zoo.plain(X, Y)[1]))


def test_a_plan_and_a_refusal_leave_a_column_of_targets_as_it_is():
    X, Y = zoo.data()
    model = zoo.Exact(X, Y).double()
    assert safefit.plan(model).estimated_bytes == safefit.plan(zoo.plain(X, Y)[0]).estimated_bytes
    with pytest.raises(safefit.MemoryBudgetError):
        safefit.fit_gpytorch_mll(zoo.exact_mll(model), memory_limit=1024)
    assert model.train_targets is Y


@pytest.mark.parametrize("name", ["single task", "list", "variational"])
def test_it_can_be_assigned_over_upstreams_name(name, monkeypatch):
    options = {"optimizer_kwargs": {"options": {"maxiter": 5}}}
    expected = botorch.fit_gpytorch_mll(zoo.build(name)[1], **options)
    for module in (botorch, botorch.fit):
        monkeypatch.setattr(module, "fit_gpytorch_mll", safefit.fit_gpytorch_mll)
    _, mll = zoo.build(name)
    assert_same_parameters(botorch.fit.fit_gpytorch_mll(mll, **options), expected)
    assert safefit.report(mll).steps > 0


@pytest.mark.parametrize(("error", "status"), [(KeyboardInterrupt, "interrupted"), (ZeroDivisionError, "failed")])
@pytest.mark.parametrize("name", ["single task", "two outputs", "plain"])
def test_ctrl_c_keeps_the_progress_and_other_errors_undo_it(name, error, status):
    model, mll = zoo.build(name)
    start = loss_of(mll)
    starts_slowly = name != "two outputs" or not has(botorch="0.18")  # The curvature takes a pass for each value.
    zoo.sabotage(model, 15 if starts_slowly else 6, Mock(side_effect=error))
    with pytest.raises(error):
        safefit.fit_gpytorch_mll(mll)
    del model.mean_module.forward
    assert safefit.report(mll).status == status
    assert loss_of(mll) < start - 0.1 if error is KeyboardInterrupt else loss_of(mll) == start


def test_a_nan_loss_ends_the_fit_with_finite_parameters():
    model, mll = zoo.build("plain")
    zoo.sabotage(model, 3, lambda mean: mean * torch.nan)
    with pytest.warns(RuntimeWarning, match="stopped early"):
        safefit.fit_gpytorch_mll(mll, optimizer_kwargs={"step_limit": 10_000})
    assert (safefit.report(mll).status, safefit.report(mll).steps) == ("failed", 4)
    assert all(parameter.isfinite().all() for parameter in mll.parameters())


@pytest.mark.parametrize("name", ["single task", "plain"])
def test_torchs_lbfgs_and_zero_steps(name):
    _, mll = zoo.build(name)
    safefit.fit_gpytorch_mll(mll, optimizer_kwargs={"step_limit": 0})
    assert_same_parameters(mll, zoo.build(name)[1], tolerance=0)
    start = loss_of(mll)
    lbfgs = functools.partial(torch.optim.LBFGS, line_search_fn="strong_wolfe")
    safefit.fit_gpytorch_mll(mll, optimizer_kwargs={"step_limit": 3, "optimizer": lbfgs})
    assert loss_of(mll) < start - 0.1


@pytest.mark.parametrize("name", ["single task", "normalized", "plain"])
def test_training_data_may_carry_a_graph(name):
    X, Y = zoo.data()
    weight = torch.ones(1, dtype=X.dtype, requires_grad=True)
    fitted = safefit.fit_gpytorch_mll(zoo.EVERY[name](X * weight, Y * weight)[1])
    assert_same_parameters(fitted, safefit.fit_gpytorch_mll(zoo.build(name)[1]))
    assert weight.grad is None


def noise_free(kind):
    X = torch.linspace(0, 1, 300).unsqueeze(-1)
    Y = 300 * X**2
    noise = torch.full_like(Y, 2e-4)
    if kind == "plain":
        return X, Y, zoo.plain(X, Y, likelihood=gpytorch.likelihoods.FixedNoiseGaussianLikelihood(noise[:, 0]))[1]
    return X, Y, zoo.exact_mll(SingleTaskGP(X, Y, noise, covar_module=ScaleKernel(RBFKernel()), outcome_transform=None))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["botorch", "plain"])
def test_noise_free_float32_is_fitted_in_float64(kind):
    X, Y, mll = noise_free(kind)
    # With all of BoTorch's jitter, whether float32 breaks down depends on the processor's rounding.
    with gpytorch.settings.cholesky_max_tries(3 if kind == "botorch" else 6):
        if kind == "botorch":
            with pytest.raises(ModelFittingError):
                botorch.fit_gpytorch_mll(noise_free(kind)[2])
        with pytest.warns(safefit.FallbackWarning, match="float64"):
            safefit.fit_gpytorch_mll(mll)
    assert "float64" in safefit.report(mll).fallbacks[0]
    assert (mll.model(X[::7]).mean - Y[::7, 0]).abs().max() < 0.05


def test_the_best_stalled_attempt_is_kept_but_other_failures_are_raised():
    def failing(message):
        losses = iter([3.0, 1.0, 2.0])

        def routine(mll, closure=None):
            mll.model.mean_module.constant = loss = next(losses)
            warnings.warn(message, OptimizationWarning, stacklevel=1)
            return OptimizationResult(1, loss, OptimizationStatus.FAILURE, message=message)

        return routine

    model, mll = zoo.build("single task")
    with pytest.raises(ModelFittingError):
        safefit.fit_gpytorch_mll(mll, optimizer=failing("something else"), max_attempts=3)
    with pytest.warns(safefit.FallbackWarning, match="stalled"):
        safefit.fit_gpytorch_mll(mll, optimizer=failing("ABNORMAL: "), max_attempts=3)
    assert model.mean_module.constant.item() == 1.0


def test_the_progress_bar_shows_loss_and_memory_only_when_asked(capsys):
    safefit.fit_gpytorch_mll(zoo.build("plain")[1])
    assert capsys.readouterr().err == ""
    safefit.fit_gpytorch_mll(zoo.build("plain")[1], progress=True)
    shown = capsys.readouterr().err
    assert "loss=" in shown
    assert "memory=" in shown


def test_it_fits_where_gradients_are_off():
    with torch.no_grad():
        fitted = safefit.fit_gpytorch_mll(zoo.build("two outputs")[1])
        by_scipy = safefit.fit_gpytorch_mll(zoo.build("two outputs")[1], optimizer_kwargs={"method": "L-BFGS-B"})
    assert_same_parameters(fitted, safefit.fit_gpytorch_mll(zoo.build("two outputs")[1]))
    assert_same_parameters(by_scipy, botorch.fit_gpytorch_mll(zoo.build("two outputs")[1]))


@pytest.mark.filterwarnings("ignore")
def test_float64_is_tried_only_after_a_numerical_failure():
    def routine(mll, closure=None):
        seen.append(mll.model.train_targets.dtype)
        warnings.warn("not about numbers", OptimizationWarning, stacklevel=1)

    seen, (_, mll) = [], zoo.BOTORCH["single task"](*zoo.data(dtype=torch.float32))
    with pytest.raises(ModelFittingError):
        safefit.fit_gpytorch_mll(mll, optimizer=routine, max_attempts=2)
    assert seen == [torch.float32] * 2


@pytest.mark.filterwarnings("ignore")
def test_empty_closure_kwargs_fit_the_outputs_as_one_problem_as_upstream_does():
    options = {"closure_kwargs": {}, "optimizer_kwargs": {"options": {"maxiter": 3}}}
    ours = safefit.fit_gpytorch_mll(zoo.build("two outputs")[1], **options)
    assert_same_parameters(ours, botorch.fit_gpytorch_mll(zoo.build("two outputs")[1], **options))


def test_held_labels_that_the_likelihood_cannot_mean_are_refused():
    X, Y = zoo.data()
    _, mll = zoo.botorch_variational(X, 1 + (Y > 1).double(), likelihood=gpytorch.likelihoods.BernoulliLikelihood())
    with pytest.raises(ValueError, match="train_targets include 2"):
        safefit.fit_gpytorch_mll(mll)
