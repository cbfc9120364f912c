"""The default loader fit on data that nobody has standardised."""

import copy
import functools
import pickle

import gpytorch
import pytest
import torch
from botorch.models import SingleTaskVariationalGP, transforms
from gpytorch import kernels, likelihoods, means, variational
from gpytorch.mlls import VariationalELBO
from torch.utils.data import DataLoader, TensorDataset

import safefit
from safefit._gp.optimizers import schedule
from safefit._gp.variational import guidance
from tests.support import zoo

pytestmark = pytest.mark.filterwarnings("error:The fit ended no better", "error:.*cannot (resolve|give)")
JITTER = "jitter_val is now"


@pytest.fixture(autouse=True)
def short_searches(request, monkeypatch):
    """A good start has to do with a fifth of the evaluations. One test keeps them all."""
    if request.function is not test_a_fast_wave:
        monkeypatch.setattr(schedule, "_ALLOWANCE", schedule._ALLOWANCE / 5)


def sample(n, d, kind=torch.rand):
    torch.manual_seed(0)
    return kind(n, d, dtype=torch.float64)


def noisy(f):
    return f + 0.1 * torch.randn_like(f)


def svgp(X, kernel=None, likelihood=None, inducing=16, tasks=None, latents=None, **options):
    count, batch = latents or tasks, torch.Size([latents or tasks] if tasks else [])
    model = zoo.Variational(X[:inducing].clone(), tasks=count, **options)
    if latents:
        base = model.variational_strategy.base_variational_strategy
        model.variational_strategy = variational.LMCVariationalStrategy(base, tasks, latents)
    ard = kernels.RBFKernel(ard_num_dims=X.size(-1), batch_shape=batch)
    model.covar_module = kernels.ScaleKernel(ard, batch_shape=batch) if kernel is None else kernel
    usual = likelihoods.MultitaskGaussianLikelihood(tasks) if tasks else likelihoods.GaussianLikelihood()
    return VariationalELBO(likelihood or usual, model, len(X)).to(X)


def fit(mll, X, y, steps=None, **options):
    options.setdefault("optimizer_kwargs", steps and {"step_limit": steps})
    return safefit.fit_gpytorch_mll(mll, data_loader=DataLoader(TensorDataset(X, y), 256, shuffle=True), **options)


@torch.no_grad()
def rmse(mll, X, y):
    return (mll.model.eval()(X).mean - y).square().mean(0).sqrt()


def start_of(mll, X, y, **settings):
    """The parameters that the first step begins from."""
    seen = {}

    def callback(parameters, _):
        seen.update({name.rpartition(".")[2]: value.detach().clone() for name, value in parameters.items()})

    fit(mll, X, y, optimizer_kwargs={"step_limit": 1, "callback": callback} | settings)
    return seen


@pytest.mark.parametrize(("columns", "kind", "unit"), [(3, torch.rand, 30), (20, torch.randn, 1), (100, torch.rand, 1)])
def test_wide_or_many_columns(columns, kind, unit):
    Z = sample(2000, columns, kind)
    y = noisy(torch.sin(Z[:, :3] / Z.std()).sum(-1))
    mll = fit(svgp(unit * Z[:1500], inducing=32), unit * Z[:1500], y[:1500])
    assert rmse(mll, unit * Z[1500:], y[1500:]) < 0.12


@pytest.mark.parametrize(("steps", "nll"), [(None, -0.83), (40, -0.5)])
def test_a_fast_wave(steps, nll):
    X = sample(2000, 1)
    y = noisy(torch.sin(60 * X[:, 0]))
    mll = fit(svgp(X[:1500], inducing=64), X[:1500], y[:1500], steps)
    assert -mll.likelihood.log_marginal(y[1500:], mll.model(X[1500:])).mean() < nll


def three_targets(dtype=torch.float64):
    X = sample(500, 2)
    a, b = torch.sin(5 * X[:, 0]), torch.cos(4 * X[:, 1])
    scales = torch.tensor([1.0, 100.0, 1e5])
    return X.to(dtype), (noisy(torch.stack([a, a + b, b], -1)) * scales).to(dtype), scales.to(dtype)


@pytest.mark.parametrize(("latents", "offset"), [(2, 0), (3, 50), (4, 2)])
def test_an_lmc_on_targets_of_different_scales(latents, offset):
    X, Y, scales = three_targets()
    mll = fit(svgp(X, tasks=3, latents=latents), X, Y + offset * scales, 30)
    assert (rmse(mll, X, Y + offset * scales) / scales).max() < 0.13


def test_a_step_on_lmc_coefficients_leaves_the_tasks_means_alone():
    X, Y, scales = three_targets()
    mll = svgp(X, tasks=3, latents=3)
    start = start_of(mll, X, Y + 1e4 * scales)
    coefficients, latent_means = mll.model.variational_strategy.lmc_coefficients, mll.model.mean_module.constant
    assert ((coefficients - start["lmc_coefficients"]) / scales).abs().max() > 0.01
    assert ((latent_means @ coefficients - Y.mean(0)) / scales - 1e4).abs().max() < 0.2


def test_an_lmc_with_too_few_latents_for_the_offsets_says_so(monkeypatch):
    X, Y, scales = three_targets()
    monkeypatch.setattr(guidance, "_FEWEST_STEPS_TO_JUDGE", 5)
    with pytest.warns(UserWarning, match="Subtract each target's mean"):
        fit(svgp(X, tasks=3, latents=2), X[:60], (Y + scales * torch.tensor([5, -20, 3]))[:60], 5)


def test_a_finished_fit_comes_back_from_its_checkpoint_with_its_jitter(tmp_path):
    X, y = prices()
    with pytest.warns(safefit.FallbackWarning, match=JITTER):
        first, again = (fit(svgp(X), X, 1e-5 * y, checkpoint=tmp_path / "fit") for _ in range(2))
    assert torch.equal(again.model(X).mean, first.model(X).mean)


def test_a_rare_flag_in_small_units():
    Z = sample(400, 2)
    flag = torch.arange(400) % 40 == 20
    X, y = torch.stack([Z[:, 0], 1e-4 * flag], -1), noisy(torch.sin(4 * Z[:, 0]) + flag)
    assert rmse(fit(svgp(X), X, y, 30), X, y) < 0.13


def test_each_output_gets_its_own_scale_and_jitter_in_float32():
    X, Y, scales = three_targets(torch.float32)
    with pytest.warns(safefit.FallbackWarning, match=JITTER):
        mll = fit(svgp(X, tasks=3), X, Y + 20 * scales)
    twin = pickle.loads(pickle.dumps(mll))
    assert (rmse(twin, X, Y + 20 * scales) / scales).max() < 0.11
    assert (twin.likelihood(twin.model(X)).stddev.mean(0) / scales).tolist() == pytest.approx([0.1] * 3, rel=0.2)
    assert twin.model(X[:8].view(4, 1, 2, 2)).mean.isfinite().all()


@pytest.mark.filterwarnings("ignore::safefit.FallbackWarning")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("unit", "steps"), [(1e-3, None), (1e9, None), (1e-3, 25), (1e9, 25)])
def test_timestamps_and_targets_in_any_unit(unit, steps, dtype):
    Z = sample(500, 2)
    X, y = (Z * torch.tensor([3e7, 1e-3]) + torch.tensor([1.7e9, 0])).to(dtype), noisy(torch.sin(4 * Z).sum(-1))
    y = (unit * (y + 30)).to(dtype)
    mll = fit(svgp(X), X, y, steps)
    assert rmse(mll, X, y) / unit < 0.12
    assert 0.08 < mll.likelihood(mll.model(X)).stddev.mean() / unit < 0.15


@pytest.mark.filterwarnings("error::safefit.FallbackWarning")
def test_a_jitter_that_is_no_longer_needed_is_put_back():
    X = sample(500, 2).float()
    y = 1000 * noisy(torch.sin(4 * X).sum(-1))
    mll, fresh = (svgp(X, kernels.ScaleKernel(kernels.MaternKernel(1.5)), inducing=24) for _ in range(2))
    fresh.load_state_dict(fit(mll, X, y).state_dict())
    assert rmse(fresh, X, y) == rmse(mll, X, y) < 120
    assert mll.train()(mll.model(X), y).item() == pytest.approx(-safefit.report(mll).loss, abs=0.02)


def scaled(kind, *dims, **options):
    return kernels.ScaleKernel(kind(active_dims=dims or None, **options))


KERNELS = {
    "one lengthscale": lambda: scaled(kernels.MaternKernel, 0, 1),
    "sum": lambda: scaled(kernels.RBFKernel, 0) + scaled(kernels.MaternKernel, 1),
    "product": lambda: kernels.RQKernel(active_dims=[0]) * scaled(kernels.RBFKernel, 1),
    "linear term": lambda: scaled(kernels.RBFKernel, 0, 1, ard_num_dims=2) + kernels.LinearKernel(active_dims=[2]),
}


@pytest.mark.parametrize("name", KERNELS)
def test_kernels_are_measured_on_the_columns_that_they_get(name):
    Z = sample(400, 3)
    X, y = Z * torch.tensor([500, 1000, 1e7]), 200 * noisy(torch.sin(4 * Z[:, :2]).sum(-1))
    assert rmse(fit(svgp(X, KERNELS[name]()), X, y), X, y) < 200 * 0.11


def test_a_linear_mean_and_inducing_points_in_other_units():
    Z = sample(400, 2)
    X, y = 1e6 * Z + 1e6, noisy(torch.sin(4 * Z).sum(-1))
    mll = svgp(Z)
    mll.model.mean_module = means.LinearMean(2).double()
    assert rmse(fit(mll, X, y, 30), X, y) < 0.12


@pytest.mark.filterwarnings("ignore::botorch.exceptions.InputDataWarning", "ignore:Using an")
@pytest.mark.parametrize(("unit", "transformed"), [(1e4, True), (1e4, False), (1e-3, False)])
def test_botorchs_model_with_its_priors(unit, transformed):
    Z = sample(400, 2)
    X, Y = unit * Z, noisy(torch.sin(4 * Z).sum(-1, keepdim=True)) + 50
    both = {"input_transform": transforms.Normalize(2), "outcome_transform": transforms.Standardize(1)}
    model = SingleTaskVariationalGP(
        X, Y, inducing_points=(Z if transformed else X)[:16], **(both if transformed else {})
    )
    fit(VariationalELBO(model.likelihood, model.model, len(X)), X, Y)
    assert (model.posterior(X).mean - Y).square().mean().sqrt() < 0.11


def prices(n=400):
    Z = sample(n, 2)
    return 1e4 * Z, 5000 + 300 * noisy(torch.sin(4 * Z).sum(-1))


def test_other_likelihoods_and_a_sorted_loader():
    X, y = prices()
    heavy, labels = svgp(X, likelihood=likelihoods.StudentTLikelihood()), (y > y.median()).double()
    outliers, order = y + 1e6 * (torch.arange(len(y)) % 100 == 0), X[:, 0].argsort()
    loader = DataLoader(TensorDataset(X[order], outliers[order]), 200)
    safefit.fit_gpytorch_mll(heavy, data_loader=loader, optimizer_kwargs={"step_limit": 30})
    assert rmse(heavy, X, y) < 300 * 0.15
    classifier = fit(svgp(X, likelihood=likelihoods.BernoulliLikelihood()), X, labels, 20)
    assert ((classifier.model(X).mean > 0) == labels.bool()).double().mean() > 0.9


def test_values_that_were_set_or_frozen_stay():
    X, y = prices()
    constraint = gpytorch.constraints.GreaterThan(1e-3, initial_value=7.0)
    mll = svgp(X, likelihood=likelihoods.GaussianLikelihood(noise_constraint=constraint))
    mll.model.covar_module.base_kernel.lengthscale = 1234.0
    mll.model.covar_module.raw_outputscale.requires_grad_(False)
    start = start_of(mll, X, y)
    assert start["raw_lengthscale"].tolist() == [[1234.0, 1234.0]]
    assert constraint.transform(start["raw_noise"]).item() == pytest.approx(7.0)
    assert mll.model.covar_module.raw_outputscale.item() == 0
    assert start["raw_constant"].item() == pytest.approx(y.mean().item())

    X, Y, _ = three_targets()
    lmc = svgp(X, tasks=3, latents=3)
    lmc.model.variational_strategy.lmc_coefficients.data.copy_(torch.eye(3))
    assert torch.equal(start_of(lmc, X, Y)["lmc_coefficients"], torch.eye(3).double())


def test_only_an_untrained_model_with_the_default_optimiser_is_started():
    X, y = prices()
    called, trained, by_adam = svgp(X), svgp(X), svgp(X)
    for mll in (called, trained):
        mll.model(X)
    trained.model.variational_strategy._variational_distribution.variational_mean.data.fill_(0.5)
    assert start_of(called, X, y)["raw_lengthscale"].min() > 100
    assert not start_of(trained, X, y)["raw_lengthscale"].any()
    assert not start_of(by_adam, X, y, optimizer=torch.optim.Adam)["raw_lengthscale"].any()


def test_a_network_before_the_kernel_keeps_its_lengthscales():
    class Network(torch.nn.Module):
        def __init__(self, gp):
            super().__init__()
            self.gp, self.layer = gp, torch.nn.Linear(2, 2).double()

        def forward(self, x):
            return self.gp(self.layer(x / 1e4))

    X, y = prices()
    mll = svgp(X / 1e4)
    fit(mll, X, y, 1, model=Network(mll.model))
    assert mll.model.covar_module.base_kernel.lengthscale.max() < 1
    assert mll.model.mean_module.constant.item() == pytest.approx(y.mean().item(), rel=0.01)


def test_no_more_is_drawn_than_by_the_users_own_optimiser():
    X, y = prices()
    states = []
    for optimizer in (None, functools.partial(torch.optim.SGD, lr=0.0)):
        torch.manual_seed(0)
        loaders = [DataLoader(TensorDataset(X, y), 128, True, generator=g) for g in (None, torch.Generator())]
        for loader in loaders:
            settings = {"step_limit": 5, "optimizer": optimizer}
            safefit.fit_gpytorch_mll(svgp(X), data_loader=loader, optimizer_kwargs=settings)
        states.append(torch.cat([torch.get_rng_state(), loaders[1].generator.get_state()]))
    assert torch.equal(*states)


def test_a_one_shot_iterator_loses_no_batch():
    X, y = prices()
    mll, batches = svgp(X), iter(list(zip(X.split(200), y.split(200), strict=True)) * 15 + [(X, y)])
    safefit.fit_gpytorch_mll(mll, data_loader=batches, optimizer_kwargs={"step_limit": 30})
    assert rmse(mll, X, y) < 300 * 0.13
    assert next(batches, None) is None


@pytest.mark.parametrize(
    ("one_shot", "as_given"), [(False, torch.Tensor.detach), (True, torch.Tensor.detach), (True, torch.Tensor.numpy)]
)
def test_a_loader_may_fill_the_same_arrays_for_each_batch(one_shot, as_given):
    X = sample(120, 2)
    y = noisy(X.sum(-1))

    class Loader:
        def __init__(self, refills):
            self.refills = refills

        def __iter__(self):
            inputs, targets = X[:40].clone(), y[:40].clone()
            for own in zip(X.split(40), y.split(40), strict=True):
                yield tuple(map(as_given, (inputs.copy_(own[0]), targets.copy_(own[1])) if self.refills else own))

    def fitted(refills):
        torch.manual_seed(0)
        mll, loader = svgp(X, inducing=6), iter(Loader(refills)) if one_shot else Loader(refills)
        mll.model.variational_strategy.inducing_points.requires_grad_(False)
        mll.model.covar_module.requires_grad_(False)
        return safefit.fit_gpytorch_mll(mll, data_loader=loader, optimizer_kwargs={"step_limit": 2} if one_shot else {})

    assert torch.equal(fitted(True).model(X).mean, fitted(False).model(X).mean)


@pytest.mark.filterwarnings("ignore::safefit.FallbackWarning")
def test_a_one_shot_iterator_loses_no_batch_to_an_upcast():
    X, y = (each.float() for each in prices())
    batches = zip(X.split(100), (1e-6 * y).split(100), strict=True)
    mll = safefit.fit_gpytorch_mll(svgp(X), data_loader=batches, optimizer_kwargs={"step_limit": 3})
    assert (safefit.report(mll).steps, mll.likelihood.noise.dtype) == (3, torch.float64)


@pytest.mark.filterwarnings("ignore:.*jitter")
@pytest.mark.parametrize("kernel", [kernels.LinearKernel, lambda: kernels.ScaleKernel(kernels.PolynomialKernel(2))])
def test_a_dot_product_kernel_on_columns_that_float32_cannot_add_up(kernel):
    Z = sample(200, 2).float()
    X, y = Z * torch.tensor([3e3, 1.0]), noisy(Z.sum(-1))
    assert fit(svgp(Z, kernel(), inducing=8), Z, y, 1).likelihood.noise.dtype == torch.float32
    with pytest.warns(safefit.FallbackWarning, match="float64"), pytest.warns(UserWarning, match="may ignore them"):
        mll = fit(svgp(X, kernel(), inducing=8), X, y)
    assert mll.model(X.double()).lazy_covariance_matrix.diagonal().min() > 0
    assert rmse(mll, X.double(), y) < 0.8 * y.std()


def test_inputs_of_another_width_point_to_model():
    X, y = prices(50)
    with pytest.raises(ValueError, match="pass the whole module as model="):
        fit(svgp(X[:, :1]), X, y)


@pytest.mark.filterwarnings("ignore::safefit.FallbackWarning")
def test_a_resumed_fit_ends_where_an_unbroken_one_does(tmp_path):
    X, y = prices()

    def run(callback=None, **options):
        torch.manual_seed(0)
        return fit(svgp(X), X, 1e-5 * y, optimizer_kwargs={"step_limit": 9, "callback": callback}, **options)

    with pytest.raises(ZeroDivisionError):
        run(lambda _, result: 1 / (result.step - 6), checkpoint=tmp_path / "fit", checkpoint_every=4)
    resumed, unbroken = run(checkpoint=tmp_path / "fit"), run()
    assert safefit.report(resumed).resumed_at == 4
    torch.testing.assert_close(resumed.model(X).mean, unbroken.model(X).mean, rtol=1e-9, atol=0)


def test_an_error_leaves_the_model_as_it_was():
    X, y = prices()
    before = copy.deepcopy(mll := svgp(X))
    with pytest.raises(ZeroDivisionError):
        fit(mll, X, 1e-5 * y, optimizer_kwargs={"callback": lambda *_: 1 / 0})
    torch.testing.assert_close(mll.state_dict(), before.state_dict())
    assert mll.model.variational_strategy.jitter_val == before.model.variational_strategy.jitter_val


def test_on_a_device_inside_a_budget(device):
    X, y = prices(800)
    fitted = fit(svgp(X.to(device), inducing=32), X, y, 2, memory_limit="1MiB")
    assert safefit.report(fitted).peak_bytes <= 2**20
    assert fitted.model.covar_module.base_kernel.lengthscale.min() > 100


def test_a_fit_no_better_than_a_constant_says_so(monkeypatch):
    monkeypatch.setattr(guidance, "_FEWEST_STEPS_TO_JUDGE", 20)
    X, Y, _ = three_targets()
    Y[:, 1] = torch.randn(len(X))
    coin = svgp(X, likelihood=likelihoods.BernoulliLikelihood())
    for mll, y, steps, words in [
        (svgp(X), Y[:, 1], None, r"constant\."),
        (svgp(X, tasks=3), Y / Y.std(0), None, r"constant for output 1\."),
        (coin, (Y[:, 1] > 0.5).double(), 20, "constant"),
        (svgp(X, kernels.RBFKernel()), Y[:, 2], None, "constant.*ScaleKernel"),
    ]:
        with pytest.warns(UserWarning, match=words):
            fit(mll, X, y, steps)


@pytest.mark.filterwarnings("ignore:The fit ended no better")
def test_timestamps_that_float32_has_rounded_away_are_pointed_out():
    Z = sample(300, 2)
    X, y = (Z * 1000 + torch.tensor([0, 1.7e9])).float(), noisy(torch.sin(4 * Z).sum(-1)).float()
    with pytest.warns(UserWarning, match="float32 cannot resolve input column 1"):
        fit(svgp(X), X, y)
