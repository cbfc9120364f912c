import math

import gpytorch
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import safefit
from safefit._gp.kernels.stationary import RBF, StationaryTiles
from safefit._gp.kernels.tiles import Tiling
from safefit._gp.optimizers.large.surface import SolverSurface
from safefit._gp.upstream.models import likelihood_arguments
from tests.support import exact, zoo

pytestmark = pytest.mark.usefixtures("as_if_large", "uneven_tiles")


@settings(max_examples=20)
@given(n=st.integers(2, 40), d=st.integers(1, 4), smoothness=st.sampled_from([RBF, 0.5, 1.5, 2.5]))
def test_the_closed_form_for_lengthscales_is_autograds(n, d, smoothness):
    z, vector = zoo.data(n, d)
    z[-1] = z[0]

    def product(logarithms):
        squares = ((z[:, None] - z) * logarithms.exp()).square().sum(-1)
        r = torch.where(squares > 0, squares.clamp_min(1e-300).sqrt(), 0)
        polynomial = {0.5: 1, 1.5: 1 + r, 2.5: 1 + r + r**2 / 3}
        return 3 * ((-squares).exp() if smoothness == RBF else polynomial[smoothness] * (-r).exp()) @ vector[:, 0]

    ours = StationaryTiles(smoothness, z, torch.tensor(3.0), Tiling(11, 7)).stretch_derivatives(vector[:, 0])
    torch.testing.assert_close(ours, torch.autograd.functional.jacobian(product, z.new_zeros(d)), rtol=1e-6, atol=1e-6)


def by_autograd(mll, space, point):
    """The matrix of a dense model, from one backward pass for each row."""
    model, parameters = mll.model, [block.parameter for block in space.blocks.values()]
    with gpytorch.settings.fast_computations(False, False, False):
        marginal = mll.likelihood(model(*model.train_inputs), *likelihood_arguments(model))
        matrix = marginal.covariance_matrix
    residual = (model.train_targets - marginal.mean).reshape(*matrix.shape[:-1], 1)
    vector = matrix @ torch.linalg.solve(matrix, residual).detach() / math.sqrt(2) - residual
    rows = [torch.autograd.grad(each, parameters, retain_graph=True, materialize_grads=True) for each in vector.ravel()]
    jacobian = torch.stack([torch.cat([part.ravel() for part in row]) for row in rows])
    jacobian = jacobian.view(*matrix.shape[:-1], -1) * torch.from_numpy(space.raw_slopes(point))
    return (jacobian.mT @ torch.linalg.solve(matrix.detach(), jacobian)).reshape(-1, len(point), len(point)).sum(0)


class Seen(Exception):
    pass


def assert_as_autograd(name, monkeypatch, tolerance):
    def derivatives(surface):
        expected = by_autograd(mll, surface.space, surface.space.start).numpy()
        scales = np.sqrt(np.outer(*[expected.diagonal() + 1e-6] * 2))
        np.testing.assert_allclose(surface.information.matrix / scales, expected / scales, atol=tolerance)
        raise Seen

    mll = exact.build(name, 26)
    monkeypatch.setattr(SolverSurface, "derivatives", derivatives)
    with pytest.raises(Seen):
        safefit.fit_gpytorch_mll(mll)
    return safefit.report(mll).strategy


@pytest.mark.parametrize(
    "name",
    [
        "priors",
        "warped",
        "two outputs",
        "multi-task",
        "plain multi-task",
        "independent tasks",
        "product",
        "hadamard",
        "active dims",
        "linear mean",
        "learned extra noise",
        "user's kernel",
    ],
)
def test_the_matrix_is_autograds(name, monkeypatch):
    assert_as_autograd(name, monkeypatch, 2e-3)


@pytest.mark.parametrize("name", ["single task", "sum"])
def test_conjugate_gradients_give_it_too(name, monkeypatch):
    with (
        gpytorch.settings.fast_computations(log_prob=True),
        gpytorch.settings.max_cholesky_size(10),
        gpytorch.settings.max_preconditioner_size(5),
    ):
        assert "matrix-free" in assert_as_autograd(name, monkeypatch, 0.05)
