import gpytorch
import pytest
import torch
from botorch.models import SingleTaskGP
from gpytorch import kernels, likelihoods
from linear_operator.operators import DiagLinearOperator

import safefit
from safefit._gp.optimizers.large.information import Information
from safefit._gp.optimizers.large.surface import SolverSurface
from safefit._gp.solvers import cg
from tests.support import exact, zoo
from tests.support.tools import assert_same_parameters

pytestmark = pytest.mark.usefixtures("as_if_large")
BY_LBFGS = {"optimizer_kwargs": {"method": "L-BFGS-B"}}


def fitted(mll, **arguments):
    safefit.fit_gpytorch_mll(mll, to_cpu=False, **arguments)
    return safefit.report(mll)


@pytest.mark.parametrize("name", ["normalized", "fixed noise", "two outputs", "added loss", "user's kernel"])
def test_it_ends_as_low_as_lbfgs_after_few_evaluations_of_all_the_rows(name, evaluations):
    report = fitted(mll := exact.build(name, 120))
    assert report.strategy.endswith("trust-region Newton")
    assert report.status == "finished"
    assert report.loss == pytest.approx(exact.by_upstream(mll)[0], abs=1e-8)
    assert report.loss < fitted(exact.build(name, 120), **BY_LBFGS).loss + 1e-4
    assert max(evaluations) == 3 * evaluations[0]
    assert evaluations.count(max(evaluations)) <= 12


def test_float32_is_served_in_float32():
    report = fitted(mll := exact.build("priors", 120, dtype=torch.float32))
    assert report.strategy.endswith("Newton")
    assert {parameter.dtype for parameter in mll.parameters()} == {torch.float32}
    assert report.loss == pytest.approx(fitted(exact.build("priors", 120)).loss, abs=0.1)
    assert max(float(each.abs().max()) for each in exact.by_upstream(mll)[1].values()) < 0.01


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::safefit.FallbackWarning")
@pytest.mark.parametrize(("share", "solver"), [(1.0, "Cholesky"), (0.5, "matrix-free")])
def test_it_stays_inside_the_budget(share, solver, device):
    mll, limit = exact.build("priors", 600, device), int(share * 600**2 * 8)
    report = fitted(mll, memory_limit=limit)
    assert solver in report.strategy
    assert report.strategy.endswith("Newton")
    assert report.peak_bytes <= limit
    assert exact.by_upstream(mll.cpu())[0] < fitted(exact.build("priors", 600)).loss + 2e-3


def test_conjugate_gradients_start_from_the_last_solutions(monkeypatch):
    def watched(system, *rest):
        guesses.append(None if system.guesses is None else system.guesses.size(-1))
        return made(system, *rest)

    made, guesses = cg.PreconditionedSystem, []
    monkeypatch.setattr(cg, "PreconditionedSystem", watched)
    with gpytorch.settings.fast_computations(log_prob=True), gpytorch.settings.max_cholesky_size(10):
        fitted(mll := exact.build("single task", 150))
    assert guesses[-1] == 1 + sum(parameter.numel() for parameter in mll.parameters())


def test_with_no_room_for_the_curvature_it_still_converges(monkeypatch):
    expected = fitted(exact.build("single task", 120)).loss
    monkeypatch.setattr(Information, "has_room", lambda *_, **__: False)
    report = fitted(exact.build("single task", 120))
    assert report.strategy.endswith("Newton")
    assert report.loss == pytest.approx(expected, abs=1e-3)


def test_a_fitted_model_is_not_moved_away_by_its_samples():
    first = fitted(mll := exact.build("single task", 120))
    again = fitted(mll)
    assert again.steps == 0
    assert again.loss == pytest.approx(first.loss, abs=1e-9)


def test_a_sample_that_shows_no_signal_is_ignored_and_a_whole_is_left_to_upstreams_path(monkeypatch):
    def compared(*arguments):
        starts.append(arguments)
        return better_of(*arguments)

    better_of, starts, X = SolverSurface.better_of, [], zoo.data(150)[0]
    monkeypatch.setattr(SolverSurface, "better_of", compared)
    for noise, expected, optimiser in ((100, 0, "L-BFGS-B"), (0.1, 1, "Newton")):
        report = fitted(zoo.exact_mll(SingleTaskGP(X, zoo.data(150, noise=noise)[1])))
        assert len(starts) == expected
        assert report.strategy.endswith(optimiser)


@pytest.mark.slow
def test_further_starts_on_a_sample_find_a_period_that_the_given_one_misses():
    X = 5 * zoo.data(120, 1)[0]
    Y = (23 * X).sin() + 0.1 * torch.randn(X.shape, generator=torch.Generator().manual_seed(0))
    ours, theirs = (zoo.plain(X, Y, kernel=kernels.PeriodicKernel())[1] for _ in range(2))
    assert fitted(ours).loss < -0.4 < fitted(theirs, **BY_LBFGS).loss


def test_a_model_that_cannot_be_thinned_out_is_fitted_whole(evaluations):
    class Weighted(likelihoods.GaussianLikelihood):
        def _shaped_noise_covar(self, shape, *args, **kwargs):
            noise = super()._shaped_noise_covar(shape, *args, **kwargs)
            return DiagLinearOperator(noise.diagonal() * torch.linspace(1, 2, 120, dtype=torch.float64))

    report = fitted(zoo.plain(*zoo.data(120), likelihood=Weighted())[1])
    assert report.loss < fitted(zoo.plain(*zoo.data(120), likelihood=Weighted())[1], **BY_LBFGS).loss + 1e-4
    assert set(evaluations) == {120}


def test_a_copy_that_still_reads_the_models_own_parameters_does_no_harm():
    mll = exact.build("single task", 120)
    zoo.sabotage(mll.model, 0, lambda mean: mean)
    assert fitted(mll).loss == pytest.approx(fitted(exact.build("single task", 120)).loss, abs=1e-4)


def test_active_bounds_frozen_parameters_and_a_constant_column():
    X, Y = zoo.data(120, 3)
    X[:, 1] = 0.5
    model, mll = zoo.plain(X, Y, kernel=kernels.ScaleKernel(kernels.RBFKernel(ard_num_dims=3)))
    model.covar_module.raw_outputscale.requires_grad_(False)
    report = fitted(mll, optimizer_kwargs={"bounds": {"likelihood.noise_covar.raw_noise": (-2.0, None)}})
    assert report.strategy.endswith("Newton")
    assert model.likelihood.raw_noise.item() == pytest.approx(-2)
    assert model.covar_module.raw_outputscale.item() == 0
    assert model.covar_module.base_kernel.raw_lengthscale[0, 1].item() == pytest.approx(0, abs=0.05)


def test_a_time_limit_stops_it():
    report = fitted(exact.build("single task", 120), optimizer_kwargs={"timeout_sec": 0})
    assert (report.status, report.steps) == ("stopped", 1)


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
def test_ctrl_c_keeps_the_progress_and_a_checkpoint_goes_on_from_it(error, tmp_path, evaluations):
    def callback(parameters, result):
        losses.append(result.fval)
        if len(losses) == 2:
            raise error

    mll, losses, saving = exact.build("single task", 120), [], {"checkpoint": tmp_path / "fit", "checkpoint_every": 1}
    with pytest.raises(error):
        fitted(mll, optimizer_kwargs={"callback": callback}, **saving)
    if error is KeyboardInterrupt:
        assert exact.by_upstream(mll)[0] == pytest.approx(losses[-1])
    else:
        assert_same_parameters(mll, exact.build("single task", 120), 0)

    evaluations.clear()
    resumed = fitted(exact.build("single task", 120), **saving)
    assert resumed.resumed_at == 2
    assert set(evaluations) == {120}
    assert resumed.loss == pytest.approx(fitted(exact.build("single task", 120)).loss, abs=1e-4)


def test_a_deep_kernel_is_left_to_lbfgs():
    torch.manual_seed(0)
    features = torch.nn.Sequential(torch.nn.Linear(2, 20), torch.nn.Tanh(), torch.nn.Linear(20, 1))
    mll = zoo.plain(*zoo.data(60), features=features)[1]
    assert fitted(mll, optimizer_kwargs={"timeout_sec": 0}).strategy.endswith("L-BFGS-B")
