import math

import gpytorch
import pytest
import torch
from gpytorch import kernels
from hypothesis import given
from hypothesis import strategies as st

import safefit
from safefit._gp.kernels.products.numba import NumbaProduct
from safefit._gp.kernels.products.numba_kernels import fused_product
from safefit._gp.kernels.products.tiled import TiledProduct
from safefit._gp.kernels.stationary import RBF, StationaryTiles
from safefit._gp.kernels.tiles import Tiling
from tests.support import exact, zoo
from tests.support.tools import python


@pytest.fixture
def iterative():
    with gpytorch.settings.fast_computations(log_prob=True), gpytorch.settings.max_cholesky_size(10):
        yield


def dense_product(z, vectors, smoothness):
    r = (z.double()[:, None] - z.double()).norm(dim=-1)
    polynomial = {0.5: 1, 1.5: 1 + r, 2.5: 1 + r + r**2 / 3}
    return (torch.exp(-(r**2)) if smoothness == RBF else polynomial[smoothness] * torch.exp(-r)) @ vectors.double()


@given(
    n=st.sampled_from([1, 7, 256, 257, 700]),
    d=st.integers(1, 7),
    count=st.integers(1, 12),
    smoothness=st.sampled_from([RBF, 0.5, 1.5, 2.5]),
    dtype=st.sampled_from([torch.float32, torch.float64]),
    spread=st.sampled_from([0.1, 2.0, 300.0]),
)
def test_the_fused_and_tiled_products(n, d, count, smoothness, dtype, spread):
    z, vectors = spread * zoo.data(n, d, dtype=dtype)[0], zoo.data(n, count, dtype=dtype, seed=1)[0] - 0.5
    expected, tolerance = dense_product(z, vectors, smoothness), 2e-4 if dtype == torch.float32 else 1e-9
    for product in (NumbaProduct(), TiledProduct()):
        tiles = StationaryTiles(smoothness, z, torch.tensor(2.0), Tiling(100, 64))
        torch.testing.assert_close(
            product.matmul(tiles, vectors[None])[0].double(), 2 * expected, rtol=tolerance, atol=tolerance
        )


def test_the_fused_product_is_the_same_on_any_number_of_threads(monkeypatch):
    z, vectors = torch.rand(3300, 3), torch.rand(3300, 2)
    alone = fused_product(z, vectors, RBF)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    assert torch.equal(fused_product(z, vectors, RBF), alone)


def assert_estimates(mll):
    with gpytorch.settings.num_trace_samples(200):
        ours = exact.by_safefit(mll)
    assert "matrix-free" in safefit.report(mll).strategy
    torch.testing.assert_close(ours, exact.by_upstream(mll), rtol=0.03, atol=0.02)


@pytest.mark.filterwarnings("error::safefit.FallbackWarning")
@pytest.mark.parametrize(
    "name",
    ["priors", "batched", "sum", "deep kernel", "keops sum", "learned extra noise", "hadamard", "coregionalised"],
)
def test_the_estimates_are_near_the_exact_values(name, iterative):
    assert_estimates(exact.build(name, 200))


def test_on_a_device(iterative, device):
    assert_estimates(exact.build("priors", 150, device))


def test_the_log_determinant_when_the_preconditioner_is_poor(iterative):
    model, mll = zoo.plain(*zoo.data(300, 3))
    model.likelihood.noise, model.covar_module.base_kernel.lengthscale = 0.01, 0.2
    with gpytorch.settings.max_preconditioner_size(2), gpytorch.settings.cg_tolerance(1e-4):
        assert_estimates(mll)


@torch.no_grad()
def held_out_rmse(model, d):
    X, Y = zoo.data(1000, d, seed=1, noise=0.2, dtype=model.train_targets.dtype)
    mean = model.posterior(X).mean if hasattr(model, "posterior") else model(X).mean[:, None]
    return (mean - Y).square().mean().sqrt().item()


@pytest.mark.filterwarnings("ignore:The model inputs are of type")
@pytest.mark.parametrize(("name", "dtype"), [("single task", torch.float64), ("plain", torch.float32)])
def test_a_fit_under_a_budget_predicts_as_well_as_the_exact_one(name, dtype):
    def fitted(memory_limit):
        model, mll = zoo.EVERY[name](*zoo.data(2200, 4, noise=0.2, dtype=dtype))
        safefit.fit_gpytorch_mll(mll, memory_limit=memory_limit)
        return model

    state = torch.get_rng_state()
    with pytest.warns(safefit.FallbackWarning, match="conjugate gradients") as caught:
        model = fitted(2200**2 * dtype.itemsize // 2)
    assert sum(w.category is safefit.FallbackWarning for w in caught) == len(safefit.report(model).fallbacks) == 1
    assert torch.equal(state, torch.get_rng_state())
    assert held_out_rmse(model, 4) == pytest.approx(held_out_rmse(fitted(None), 4), rel=0.02)


@pytest.mark.filterwarnings("ignore:CG terminated")
def test_cg_that_does_not_converge_is_reported(iterative):
    model, mll = zoo.plain(*zoo.data(400, 3))
    model.likelihood.noise, model.covar_module.base_kernel.lengthscale = 2e-4, 0.2
    with gpytorch.settings.max_cg_iterations(5), pytest.warns(safefit.FallbackWarning, match="did not converge"):
        exact.by_safefit(mll)
    assert "did not converge" in safefit.report(mll).fallbacks[0]


@pytest.mark.parametrize(
    "setup", ["import botorch", "sys.modules['pykeops'] = None"], ids=["after importing botorch", "without pykeops"]
)
def test_a_keops_model_stays_matrix_free(setup):
    code = f"""
        import sys, warnings
        {setup}
        import gpytorch, torch, safefit
        warnings.simplefilter("error", safefit.FallbackWarning)

        class GP(gpytorch.models.ExactGP):
            def __init__(self, x, y):
                super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood())
                self.kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.keops.RBFKernel())

            def forward(self, x):
                return gpytorch.distributions.MultivariateNormal(x[:, 0] * 0, self.kernel(x))

        x = torch.rand(12_000, 10)
        model = GP(x, x.sum(1).sin())
        mll = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
        first, second = safefit.train_steps(mll, torch.optim.Adam(mll.parameters(), lr=0.1), 2)
        made = safefit.report(mll)
        print(made.strategy, second.loss < first.loss, made.peak_bytes < 4 * 12_000**2 / 2)
    """
    assert python(code).endswith("matrix-free CG, Adam True True")


def test_kiss_gp_keeps_its_structure_when_a_dense_matrix_does_not_fit():
    model, mll = zoo.PLAIN["kiss"](*zoo.data(1200, noise=0.2))
    with pytest.warns(safefit.FallbackWarning):
        safefit.fit_gpytorch_mll(mll, memory_limit="60MiB")
    assert "own structure" in safefit.report(mll).strategy
    assert math.sqrt(model.likelihood.noise.item()) == pytest.approx(0.2, rel=0.1)


def test_kiss_gp_stays_inside_its_budget_where_gpytorch_would_precondition(simulated):
    _, mll = zoo.PLAIN["kiss"](*(tensor.to("simulated") for tensor in zoo.data(2500)))
    with pytest.warns(safefit.FallbackWarning):
        exact.by_safefit(mll, "60MiB")
    assert safefit.report(mll).peak_bytes <= 60 * 2**20


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
def test_a_whole_step_at_a_million_points():
    pytest.importorskip("triton")  # Torch tiles would take minutes.
    X = torch.rand(1_000_000, 10, device="cuda")
    kernel = kernels.ScaleKernel(kernels.keops.RBFKernel())
    model, mll = zoo.plain(X, X.sum(1, keepdim=True).sin(), kernel=kernel)
    (step,) = safefit.train_steps(mll, torch.optim.Adam(mll.parameters(), lr=0.1), 1, memory_limit="8GiB")
    assert "products by Triton" in safefit.report(mll).details, safefit.report(mll)
    assert 0.5 < step.loss < 1.5
    assert model.likelihood.raw_noise.item() < 0
    assert safefit.report(mll).peak_bytes < 4 * 2**30
