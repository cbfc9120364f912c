"""The surfaces against the MLL's own loss, and against autograd."""

import math

import numpy as np
import pytest
import torch
from gpytorch import kernels, means, mlls, priors
from hypothesis import given, settings
from hypothesis import strategies as st

from safefit._gp.optimizers.newton.arrays.reading import read
from safefit._gp.optimizers.newton.arrays.surface import ArraySurface
from safefit._gp.optimizers.newton.by_autograd import DenseSurface
from safefit._gp.optimizers.newton.priors import Priors
from safefit._gp.optimizers.newton.space import BENDING, Space
from safefit._gp.upstream.view import view_of
from tests.gp.newton.models import CLOSED, data, loss_of
from tests.support import zoo

pytestmark = pytest.mark.filterwarnings("ignore")


def space_of(mll):
    return Space(mll.train(), view_of(mll).trainable())


def surfaces_of(mll, space):
    reading, table = read(mll, space), Priors(mll.model, space)
    return [ArraySurface(reading, space, table, member) for member in range(math.prod(reading.batch))]


def near_the_start(space, seed):
    point = space.start + np.random.default_rng(seed).normal(0, 0.5, len(space.start))
    return np.clip(point, space.lower + 0.01, space.upper - 0.01)


def by_gpytorch(mll, space, point):
    space.write(point)
    mll.zero_grad()
    (losses := loss_of(mll)).sum().backward()
    return losses.detach().reshape(-1).numpy(), space.gradient(point)


@pytest.mark.parametrize("name", CLOSED)
@settings(max_examples=3)
@given(seed=st.integers(0, 10**6), rows=st.integers(5, 20))
def test_the_loss_and_the_gradient_are_the_mlls(name, seed, rows):
    space = space_of(mll := CLOSED[name](*data(rows, seed)))
    surfaces, point = surfaces_of(mll, space), near_the_start(space, seed)
    losses, gradient = by_gpytorch(mll, space, point)
    # GPyTorch's distances between equal rows are the root of a rounding error, and it adds jitter to some products.
    tolerance = 1e-4 if name in ("Matérn 0.5", "shared") else 1e-6
    assert sorted(np.concatenate([each.coordinates for each in surfaces])) == list(range(len(point)))
    for surface, loss in zip(surfaces, losses, strict=True):
        assert surface.loss(point[surface.coordinates]) == pytest.approx(loss, rel=tolerance, abs=tolerance)
        np.testing.assert_allclose(surface.derivatives()[0], gradient[surface.coordinates], tolerance, tolerance)


@pytest.mark.parametrize("name", [name for name in CLOSED if name not in ("two outputs", "mixed", "Matérn 0.5")])
def test_closed_form_and_autograd_give_the_same_curvature(name):
    """Batches are not for the dense surface, and at Matérn ½'s cusp its differences are mostly rounding."""
    space = space_of(mll := CLOSED[name](*data(70 if name == "default" else 12)))
    (closed,), dense, point = surfaces_of(mll, space), DenseSurface(mll, space), near_the_start(space, 0)
    loss, expected = closed.loss(point), closed.derivatives()
    assert dense.loss(point) == pytest.approx(loss, abs=1e-5)
    gradient, curvature = dense.derivatives()
    np.testing.assert_allclose(gradient, expected[0], 1e-4, 1e-4)
    np.testing.assert_allclose(curvature, expected[1], 1e-3, 1e-4)


def test_the_curvature_is_the_average_information():
    X, Y = data()
    _, mll = zoo.plain(X, Y, kernel=kernels.ScaleKernel(kernels.RBFKernel(ard_num_dims=4)), mean=means.ZeroMean())
    (surface,) = surfaces_of(mll, space := space_of(mll))

    def covariance(point):
        noise, scale, lengthscales = point[0].exp(), point[1].exp(), point[2:].exp()
        return scale * ((X[:, None] - X) / lengthscales).square().sum(-1).div(-2).exp() + noise * torch.eye(len(X))

    point = torch.tensor(near_the_start(space, 1))
    inverse = covariance(point).inverse()
    images = torch.einsum("abi,b->ai", torch.autograd.functional.jacobian(covariance, point), inverse @ Y[:, 0])
    surface.loss(point.numpy())
    gradient, curvature = surface.derivatives()
    expected = (images.T @ inverse @ images / 2 / len(X)).numpy() + np.diag(BENDING * abs(gradient))
    np.testing.assert_allclose(curvature, expected, atol=1e-10)


def test_an_added_loss_term_counts():
    class Pull(mlls.AddedLossTerm):
        def __init__(self, value):
            self.value = value

        def loss(self):
            return -self.value.square().sum()

    class Pulled(zoo.Exact):
        def forward(self, x):
            self.update_added_loss_term("pull", Pull(self.covar_module.outputscale - 3))
            return super().forward(x)

    X, Y = data()
    (model := Pulled(X, Y[:, 0]).double()).register_added_loss_term("pull")
    space = space_of(mll := zoo.exact_mll(model))
    with pytest.raises(NotImplementedError, match="further terms"):
        read(mll, space)
    (loss,), gradient = by_gpytorch(mll, space, space.start)
    surface = DenseSurface(mll, space)
    assert surface.loss(space.start) == pytest.approx(loss)
    np.testing.assert_allclose(surface.derivatives()[0], gradient)


class Subclass(kernels.RBFKernel):
    pass


class Exponential(means.ConstantMean):
    def forward(self, x):
        return super().forward(x).exp()


def patched():
    kernel = kernels.RBFKernel()
    kernel.forward = kernels.RBFKernel().forward
    return kernel


@pytest.mark.parametrize(
    "parts",
    [
        lambda: {"kernel": Subclass()},
        lambda: {"kernel": type("RBFKernel", (kernels.RBFKernel,), {"__module__": __name__})()},
        lambda: {"kernel": kernels.RBFKernel() + kernels.ScaleKernel(patched())},
        lambda: {"kernel": kernels.CosineKernel()},
        lambda: {"mean": Exponential()},
        lambda: {"features": torch.nn.Linear(4, 4)},
    ],
)
def test_an_unknown_part_is_not_taken_for_a_known_one(parts):
    _, mll = zoo.plain(*data(), **parts())
    with pytest.raises(NotImplementedError):
        surfaces_of(mll, space_of(mll))


def test_a_prior_on_something_that_merely_equals_the_value_is_not_tabulated():
    kernel = kernels.RBFKernel(lengthscale_prior=priors.GammaPrior(2.0, 1.0))
    kernel.register_prior("squared", priors.GammaPrior(2.0, 1.0), lambda module: module.lengthscale**2)
    model, mll = zoo.plain(*data(), kernel=kernel)
    kernel.lengthscale = 1.0
    assert [each.prior for each in Priors(model, space_of(mll)).others] == [kernel.squared]
