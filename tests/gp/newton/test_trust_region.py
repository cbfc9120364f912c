import itertools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize

from safefit._gp.optimizers.newton.trust_region import Breakdown, TrustRegion, bounded_step


class Function:
    def __init__(self, value, gradient, hessian):
        self.value, self.gradient, self.hessian, self.points = value, gradient, hessian, []

    def loss(self, point):
        self.points.append(point)
        return self.value(point)

    def derivatives(self):
        return self.gradient(self.points[-1]), self.hessian(self.points[-1])


def quadratic(matrix, centre):
    return Function(
        lambda x: (x - centre) @ matrix @ (x - centre) / 2, lambda x: matrix @ (x - centre), lambda _: matrix
    )


def descend(function, start, lower=-np.inf, upper=np.inf):
    start = np.array(start, float)
    descent = TrustRegion(function, start, lower + 0 * start, upper + 0 * start, tolerance=1e-10)
    losses = [descent.loss for _ in descent.steps()]
    assert all(later <= earlier for earlier, later in itertools.pairwise(losses))
    return descent


@given(
    seed=st.integers(0, 10**6),
    size=st.integers(1, 8),
    digits=st.sampled_from([0, 6, 16]),
    sign=st.sampled_from([1, -1]),
)
def test_a_step_is_inside_and_lowers_the_model(seed, size, digits, sign):
    random = np.random.default_rng(seed)
    vectors, values = np.linalg.qr(random.normal(size=(size, size)))[0], np.logspace(-digits, 0, size)
    values[0] *= sign
    gradient, hessian, radius = random.normal(size=size), vectors * values @ vectors.T, random.uniform(0.01, 5)
    below, above = -random.choice([0, 0.1, 9], size), random.choice([0.1, 9], size)
    step = bounded_step(gradient, hessian, below, above, radius)
    assert ((below <= step) & (step <= above)).all()
    assert np.linalg.norm(step) <= radius * (1 + 1e-9)
    is_stationary = (np.where(gradient > 0, below, above) == 0).all()
    assert not step.any() if is_stationary else step @ (gradient + hessian @ step / 2) < 0


@given(seed=st.integers(0, 10**6), size=st.integers(1, 8))
def test_active_bounds_end_where_bounded_least_squares_does(seed, size):
    random = np.random.default_rng(seed)
    root, centre = random.normal(size=(size + 2, size)), random.normal(0, 2, size)
    descent = descend(function := quadratic(root.T @ root, centre), random.uniform(-3, 3, size), -1, 1)
    assert np.abs(function.points).max() <= 1
    assert descent.has_converged
    assert descent.loss == pytest.approx(optimize.lsq_linear(root, root @ centre, (-1, 1), "bvls").cost, abs=1e-7)


def test_a_flat_direction_is_not_moved_along():
    descent = descend(quadratic(np.array([[1.0, 1, 0], [1, 1, 0], [0, 0, 0]]), np.array([3.0, 3, 3])), [0, 0, 7])
    np.testing.assert_allclose(descent.point, [3, 3, 7], atol=1e-4)


def test_a_slope_that_levels_off_is_not_followed_for_ever():
    function = Function(lambda x: math.exp(-x[0]), lambda x: -np.exp(-x), lambda x: np.exp(-x)[None])
    descent = TrustRegion(function, np.zeros(1), np.full(1, -40.0), np.full(1, 40.0))
    list(descent.steps())
    assert (descent.loss < 1e-5, descent.point[0] < 16) == (True, True)


@pytest.mark.parametrize("hessian", [optimize.rosen_hess, lambda _: None])
def test_a_curved_valley(hessian):
    descent = descend(Function(optimize.rosen, optimize.rosen_der, hessian), [-1.2, 1, 0.5])
    np.testing.assert_allclose(descent.point, 1, atol=1e-3)


@pytest.mark.parametrize("wall", [math.inf, math.nan])
def test_it_stays_clear_of_points_with_no_loss_and_says_so(wall):
    function = quadratic(np.eye(1), np.array([5.0]))
    function.value = lambda x: (x[0] - 5) ** 2 / 2 if x[0] < 2 else wall
    descent = descend(function, [0])
    assert (descent.point[0], descent.has_converged) == (pytest.approx(2, abs=1e-4), False)
    with pytest.raises(Breakdown):
        descend(function, [3])
