import warnings

import botorch
import gpytorch
import pytest
import torch
from gpytorch import kernels
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from linear_operator.utils.errors import NotPSDError

import safefit
from safefit._gp.kernels.tiles import Tiles, Tiling
from safefit._gp.solvers.packed import PackedTriangle
from safefit._gp.solvers.triangle import Triangle
from tests.support import exact, zoo
from tests.support.tools import assert_same_parameters


def assert_agrees(mll, tolerance=1e-8, **options):
    torch.testing.assert_close(exact.by_safefit(mll, **options), exact.by_upstream(mll), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("name", exact.TILED)
def test_loss_and_gradients_are_upstreams(name, small_tiles):
    mll = exact.build(name, 60)
    assert safefit.plan(mll).strategy == ("Kronecker" if name == "plain multi-task" else "lean Cholesky")
    assert_agrees(mll)


@pytest.mark.parametrize("name", ["warped", "two outputs", "sum", "deep kernel", "independent tasks"])
def test_on_a_device(name, small_tiles, device):
    mll = exact.build(name, 40, device)
    assert safefit.plan(mll).strategy == "lean Cholesky"
    assert_agrees(mll)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=40)
@given(
    n=st.integers(2, 90),
    d=st.integers(1, 6),
    smoothness=st.sampled_from([None, 1.5, 2.5]),
    ard=st.booleans(),
    offset=st.sampled_from([0, -1e3, 1e5]),
    repeats=st.booleans(),
    lengthscale=st.floats(0.03, 10),
    noise=st.floats(1e-3, 1),
)
def test_tuned_tiles(small_tiles, n, d, smoothness, ard, offset, repeats, lengthscale, noise):
    X, Y = zoo.data(n, d, seed=n)
    X = X[torch.arange(n) // (1 + 2 * repeats)] + offset
    options = {"ard_num_dims": d if ard else None}
    kernel = kernels.MaternKernel(smoothness, **options) if smoothness else kernels.RBFKernel(**options)
    model, mll = zoo.plain(X, Y, kernel=kernels.ScaleKernel(kernel))
    kernel.lengthscale, model.likelihood.noise = lengthscale, noise
    assert "tuned" in safefit.plan(mll).details
    # Upstream divides before it subtracts, so far from the origin it is its own rounding that shows.
    assert_agrees(mll, 1e-8 if abs(offset) < 1e4 else 1e-6)


def test_matern_half_is_exact_at_repeated_rows(small_tiles):
    class ByDifferences(kernels.MaternKernel):
        def forward(self, x1, x2, **params):
            return torch.exp(-((x1[:, None] - x2) / self.lengthscale).norm(dim=-1))

    X, Y = zoo.data(50)
    X[25:] = X[:25]
    ours = exact.by_safefit(zoo.plain(X, Y, kernel=kernels.MaternKernel(0.5, ard_num_dims=2))[1])
    reference = exact.by_upstream(zoo.plain(X, Y, kernel=ByDifferences(ard_num_dims=2))[1])
    torch.testing.assert_close(ours, reference, rtol=1e-10, atol=1e-10)


@given(size=st.integers(1, 40), width=st.integers(1, 15), packed=st.booleans())
def test_both_stores_factorise_solve_and_invert(size, width, packed):
    root = torch.randn(1, size, size, dtype=torch.float64, generator=torch.Generator().manual_seed(size))
    dense, vectors = root @ root.mT, root[..., :2].clone()
    matrix = PackedTriangle(size, dense) if packed else Triangle(1, size, width, dense)
    tiles = list(Tiles(size, 1, Tiling(7, width)).lower_triangle())
    for rows, columns in tiles:
        matrix.write(rows, columns, dense[:, rows, columns])
    matrix.add_to_diagonal(torch.ones(1, size))
    dense += torch.eye(size)

    assert not matrix.factorise().any()
    torch.testing.assert_close(matrix.diagonal(), torch.linalg.cholesky(dense).diagonal(dim1=1, dim2=2))
    torch.testing.assert_close(dense @ matrix.solve_upper_(matrix.solve_lower_(vectors.clone())), vectors)
    matrix.invert()
    for rows, columns in tiles:
        torch.testing.assert_close(matrix.read(rows, columns), dense.inverse()[:, rows, columns])


class Dented(kernels.RBFKernel):
    """Its least eigenvalues are `-dent`, for each model of the batch."""

    def __init__(self, dent):
        super().__init__(batch_shape=torch.Size([len(dent)]))
        self.dent = torch.tensor(dent, dtype=torch.float64)[:, None, None]

    def forward(self, x1, x2, **params):
        return super().forward(x1, x2, **params) - self.dent * (x1[..., :, None, 0] == x2[..., None, :, 0])


@pytest.mark.parametrize(("dent", "tries"), [([0.0, 1e-4 + 5e-6], 4), ([1.0], 6)])
def test_jitter_is_upstreams(dent, tries, small_tiles):
    X, Y = zoo.data(50)
    likelihood = gpytorch.likelihoods.FixedNoiseGaussianLikelihood(torch.full((50,), 1e-4, dtype=X.dtype))
    mll = zoo.plain(X, Y.expand(len(dent), -1, -1), kernel=Dented(dent), likelihood=likelihood)[1]
    outcomes = []
    for evaluate in (exact.by_safefit, exact.by_upstream):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                outcome = round(evaluate(mll)[0], 4)
            except NotPSDError as error:
                outcome = str(error)
        outcomes.append((outcome, [(w.category, str(w.message)) for w in caught]))
    assert outcomes[0] == outcomes[1]
    assert len(outcomes[0][1]) == tries


@pytest.mark.parametrize("n", [400, 1501])
def test_a_nan_covariance_ends_the_loop_with_a_warning(n):
    model, mll = zoo.plain(*zoo.data(n))
    model.covar_module.raw_outputscale.data.fill_(torch.nan)
    with pytest.warns(RuntimeWarning, match="became (NaN|nan)"):
        assert list(safefit.train_steps(mll, torch.optim.Adam(mll.parameters()), 2)) == []


def test_at_a_size_that_is_packed():
    assert_agrees(exact.build("single task", 1601))


@pytest.mark.parametrize("name", ["warped", "two outputs", "list"])
def test_a_whole_fit_ends_where_upstreams_does(name, small_tiles):
    options = {"optimizer_kwargs": {"options": {"maxiter": 8}}}
    ours = safefit.fit_gpytorch_mll(exact.build(name, 60), **options)
    assert_same_parameters(ours, botorch.fit_gpytorch_mll(exact.build(name, 60), **options), 1e-6)
    assert "lean Cholesky" in safefit.report(ours).strategy


def test_a_kernel_whose_tiles_would_be_wrong_is_left_to_upstream(small_tiles):
    _, mll = zoo.plain(*zoo.data(300), kernel=exact.MedianRBF())
    assert safefit.plan(mll).strategy == "upstream's closure"
    with pytest.raises(safefit.MemoryBudgetError, match="depends on the other rows"):
        safefit.plan(mll, memory_limit="5MiB")


@pytest.mark.parametrize("name", ["sgpr", "plain multi-task", "kronecker"])
def test_exact_structure_is_kept(name):
    mll = zoo.EVERY[name](*zoo.data(900 if name == "sgpr" else 450))[1]
    assert safefit.plan(mll).strategy == ("low-rank Woodbury" if name == "sgpr" else "Kronecker")
    assert_agrees(mll, 1e-7)
