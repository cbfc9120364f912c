import dataclasses
import math

import pytest
import torch
from gpytorch.kernels import MaternKernel
from hypothesis import given, settings
from hypothesis import strategies as st

import safefit
from safefit._core.memory.host import HOST
from safefit._core.memory.sizes import MIB
from safefit._core.run import Run
from safefit._gp.kernels.prior import Route
from safefit._gp.kernels.products.select import Choice
from safefit._gp.kernels.products.tiled import TiledProduct
from safefit._gp.kernels.sizing import Survey
from safefit._gp.kernels.stationary import RBF, StationaryTiles
from safefit._gp.kernels.tiles import AutogradTiles, Tiling
from safefit._gp.solvers import cg
from safefit._gp.solvers.base import System
from safefit._gp.solvers.preconditioner import Preconditioner
from safefit._gp.solvers.select import ranked_solvers
from safefit._gp.solvers.vecchia import NEIGHBOURS, Vecchia
from safefit._torch.distributed import SINGLE_RANK
from tests.support import zoo

TILING = Tiling(96, 64)


def stationary(n, d, smoothness, spread, noise, dtype=torch.float64):
    X, Y = zoo.data(n, d, dtype=dtype)
    tiles = StationaryTiles(smoothness, spread * (X - 0.5), torch.tensor(1.0), TILING)
    return System(tiles, torch.full_like(Y.mT, noise), Y.mT)


def two_by_two(n):
    """A group of two GPs with two tasks each, and another noise for every row."""
    X, Y = zoo.data(n, outputs=4)
    tasks = torch.tensor([[1.0, 0.6], [0.6, 2.0]], dtype=X.dtype)

    def covariance(rows, columns):
        distances = (X[rows, None] - X[columns]).norm(dim=-1)
        return torch.stack([torch.kron((-rate * distances).exp(), tasks) for rate in (3, 6)])

    tiles = AutogradTiles(covariance, [], torch.Size([2]), n, 2, TILING, SINGLE_RANK)
    return System(tiles, 0.01 + 0.01 * Y.reshape(2, -1).square(), Y.reshape(2, -1))


def dense(system):
    every = slice(0, system.tiles.points)
    return system.tiles.block(every, every) + system.noise.diag_embed()


def identity_like(system):
    return torch.ones_like(system.noise).diag_embed()


def factorised(system, rank=30, correct_from=0.0):
    return cg.PreconditionedSystem(system, rank, Choice(TiledProduct()), 11, correct_from)


@pytest.fixture
def run():
    with Run(HOST) as started:
        yield started


@pytest.fixture
def solves(monkeypatch):
    """The columns and the iterations of each solve."""

    def counted(matmul, rhs, *rest):
        iterates = solve(matmul, rhs, *rest)
        found.append((rhs.size(-1), len(iterates.squares)))
        return iterates

    solve, found = cg.conjugate_gradients, []
    monkeypatch.setattr(cg, "conjugate_gradients", counted)
    return found


@settings(max_examples=25)
@given(n=st.integers(1, NEIGHBOURS + 1), smoothness=st.sampled_from([RBF, 0.5, 1.5, 2.5, None]), rank=st.integers(1, 3))
def test_with_every_earlier_row_as_a_neighbour_the_factor_is_exact(n, smoothness, rank):
    system = stationary(n, 3, smoothness, 2, 0.1) if smoothness else two_by_two(max(1, n // 2))
    features = torch.linalg.cholesky(dense(system))[..., :rank].contiguous() / 4
    left = dense(system) - features @ features.mT

    factor = Vecchia(system.tiles, features, system.noise)

    root = factor.multiply(identity_like(system))
    torch.testing.assert_close(root, torch.linalg.cholesky(left).inverse(), rtol=1e-6, atol=1e-6)
    torch.testing.assert_close(factor.multiply_transposed(identity_like(system)), root.mT)
    torch.testing.assert_close(factor.log_determinant.sum(-1), left.logdet(), rtol=1e-6, atol=1e-6)


def test_each_row_is_regressed_on_its_nearest_earlier_rows():
    system = stationary(400, 2, 0.5, 3, 0.1)
    root = Vecchia(system.tiles, torch.zeros(1, 400, 1).double(), system.noise).multiply(identity_like(system))[0]
    for row in (10, 31, 150, 399):
        nearest = (system.tiles.z[:row] - system.tiles.z[row]).norm(dim=-1).argsort()[:NEIGHBOURS]
        assert set(root[row].nonzero().flatten().tolist()) == {row, *nearest.tolist()}


@pytest.mark.parametrize("system", [stationary(300, 2, 0.5, 5, 0.01), two_by_two(150)], ids=["tuned", "general"])
def test_the_correction_saves_iterations_and_changes_no_answer(system, run, solves):
    rhs, matrix = system.residual.unsqueeze(-1), dense(system)
    for correct_from in (math.inf, 0.0):
        factor = factorised(system, correct_from=correct_from)
        torch.testing.assert_close(factor.solve(rhs, run), torch.linalg.solve(matrix, rhs), rtol=1e-5, atol=1e-5)
    (_, plain), (_, corrected) = solves
    assert 4 * corrected < plain

    torch.testing.assert_close(factor.logdet(run), matrix.logdet(), rtol=0, atol=1.0)
    assert solves[-1][1] <= 4
    root = Preconditioner(system, 30, 0.0)
    torch.testing.assert_close(root.log_determinant, -2 * root.whiten(identity_like(system)).slogdet()[1])


def test_it_is_left_out_where_it_would_add_iterations():
    system = stationary(1200, 20, RBF, 0.25, 1e-3)
    assert Preconditioner(system, 100, 0.0).log_determinant == Preconditioner(system, 100).log_determinant


def test_repeated_rows_without_noise_in_float32_leave_it_finite():
    z = zoo.data(100, dtype=torch.float32)[0].repeat(4, 1) * 20
    system = System(StationaryTiles(1.5, z, torch.tensor(1.0), TILING), torch.zeros(1, 400), torch.ones(1, 400))
    corrected, plain = Preconditioner(system, 20, 0.0), Preconditioner(system, 20)
    assert corrected.log_determinant != plain.log_determinant
    assert corrected.whiten(identity_like(system)).isfinite().all()


def test_a_solve_from_nearby_solutions_is_shorter_and_a_useless_guess_does_no_harm(run, solves):
    system = stationary(300, 2, 1.5, 4, 0.01)
    rhs, matrix = system.residual.unsqueeze(-1), dense(system)
    nearby = [torch.linalg.solve(dense(stationary(300, 2, 1.5, spread, 0.01)), rhs) for spread in (3.9, 3.95)]
    useless = [torch.zeros_like(rhs), 1e9 * torch.ones_like(rhs), torch.ones_like(rhs)]
    expected = torch.linalg.solve(matrix, rhs)

    for guesses in (None, torch.cat(useless, -1), torch.cat(nearby, -1)):
        factor = factorised(system._replace(guesses=guesses), correct_from=math.inf)
        error = factor.rough_solve(rhs, run) - expected
        assert error.mT @ matrix @ error < 1e-3 * rhs.mT @ expected
        alpha = factor.alpha(system.residual, run)
        solution = factor.backward(1.0, run)
        assert torch.equal(solution.alpha, alpha)
        assert float(solution.inv_quad) == pytest.approx(float(rhs.mT @ expected), rel=1e-3)

    cold, misled, warm = (iterations for _, iterations in solves[::2])
    assert 3 * warm <= cold
    assert misled <= cold + 2


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::safefit.FallbackWarning")
def test_variances_are_solved_in_wide_blocks_inside_the_budget(device, solves):
    def model_on(where):
        model = zoo.plain(*(each.to(where) for each in zoo.data(3000)), kernel=MaternKernel(1.5))[0]
        model.covar_module.lengthscale, model.likelihood.noise = 0.2, 0.05
        return model.eval()

    X, limit = zoo.data(40, seed=1)[0], int(0.49 * 3000**2 * 8)
    model = model_on(device)
    with safefit.scope() as scope:
        prediction = safefit.predict(model, X, memory_limit=limit)
    expected = safefit.predict(model_on("cpu"), X)
    torch.testing.assert_close(prediction.variance, expected.variance, rtol=1e-6, atol=1e-9)
    assert scope.report.peak_bytes <= limit
    assert max(columns for columns, _ in solves) >= 20


def test_the_plan_of_a_prediction_has_room_for_a_wide_block_and_that_of_a_fit_needs_none():
    fit = Survey(8000, 1, 1, 6, 8, torch.device("cpu"), 512, route=Route.STATIONARY, smoothness=RBF)
    for_fit, for_prediction = (
        next(each for each in ranked_solvers(model, 230 * MIB) if each.bytes <= 230 * MIB)
        for model in (fit, dataclasses.replace(fit, predicting=True))
    )
    assert (for_fit.width, for_fit.rank, for_prediction.rank) == (11, 512, 512)
    assert for_prediction.width > 100


def test_columns_are_split_evenly_into_blocks(run, solves):
    system = stationary(200, 2, 2.5, 3, 0.05)
    rhs = dense(system)[..., :25]
    torch.testing.assert_close(factorised(system).inv_quad(rhs, run), rhs.diagonal(dim1=1, dim2=2))
    assert [columns for columns, _ in solves] == [9, 8, 8]
