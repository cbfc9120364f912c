"""The direct ways give BoTorch's values and gradients, and are taken only where they are proven to."""

import copy
import pickle
import weakref

import botorch
import pytest
import torch
from botorch import acquisition
from botorch.acquisition.joint_entropy_search import qJointEntropySearch
from botorch.models import SingleTaskGP

import safefit
from safefit._gp.acquisition import models
from safefit._gp.solvers.cholesky import CholeskyFactor
from tests.gp.acquisition import cases
from tests.gp.acquisition.cases import BOUNDS, build, function_of, in_a_search, value_and_gradient

pytestmark = pytest.mark.filterwarnings("ignore")
PAIRS = [
    *((model, "qLogNEI, pending") for model in cases.SINGLE if model != "perturbed"),
    *((model, "qLogEI, pending") for model in ("default", "mixed", "logarithm")),
    ("perturbed", "qLogNEI, expected"),
    *(("default", function) for function in cases.OF_ONE if not function.endswith(("pending", "expected"))),
    *((model, function) for model in ("batched", "list") for function in cases.OF_TWO),
    ("batched, summed kernels", "qLogNEHVI"),
]


@pytest.fixture
def lean(monkeypatch):
    """Even the smallest model borrows the lean factor."""
    monkeypatch.setattr(models, "_SMALL", 0)


def points(q, count=5):
    return torch.rand(count, q, cases.COLUMNS, dtype=torch.float64, generator=torch.Generator().manual_seed(100 + q))


def outcomes(function):
    torch.manual_seed(2)
    results = [value_and_gradient(function, points(q)) for q in (1, 3)]
    with torch.no_grad():
        return results, function(points(1, 7)), function(points(2)[0]), torch.rand(1)


def assert_as_botorch(model, function):
    expected = outcomes(function_of(function, build(model)))
    with in_a_search(ours := function_of(function, build(model))):
        torch.testing.assert_close(outcomes(ours), expected, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize(("model", "function"), PAIRS)
def test_values_gradients_and_draws_are_botorchs(model, function):
    assert_as_botorch(model, function)


@pytest.mark.parametrize(
    ("model", "function"),
    [
        ("default", "qLogNEI"),
        ("default", "qLogNEI, uncached"),
        ("default", "qNIPV"),
        ("fixed noise", "qLogEI"),
        ("logarithm", "qLogNEI"),
        ("batched", "qLogNEHVI"),
        ("list", "qLogNEI, constrained"),
    ],
)
def test_so_are_those_from_the_lean_factor(model, function, lean):
    assert_as_botorch(model, function)


@pytest.mark.parametrize(
    ("model", "function", "is_direct"),
    [
        ("default", "qLogNEI", True),
        ("mixed", "qLogEI", True),
        ("list", "qLogNEHVI", True),
        ("logarithm", "qLogEI", False),
    ],
)
def test_an_evaluation_does_not_touch_the_training_rows(model, function, is_direct):
    function, calls = function_of(function, model := build(model)), []
    with in_a_search(function):
        for mean in (module for name, module in model.named_modules() if name.endswith("mean_module")):
            mean.forward = lambda x, mean=mean: calls.append(x) or type(mean).forward(mean, x)
        value_and_gradient(function, points(2))
    assert (not calls) == is_direct


@pytest.mark.parametrize("function", ["qLogEI", "qLogNEI, minimised"])
def test_the_everyday_gradient_has_no_graph_behind_it(function):
    with in_a_search(function := function_of(function, build("normalized"))):
        values = function(X := points(1).requires_grad_())
    assert values.grad_fn.next_functions[0][0].variable is X


class Shifted(SingleTaskGP):
    def posterior(self, X, **options):
        return super().posterior(X + 0.1, **options)


class Doubled(acquisition.qLogExpectedImprovement):
    def _sample_forward(self, obj):
        return super()._sample_forward(2 * obj)


class Slope(acquisition.AcquisitionFunction):
    """Its gradient is a second derivative of the function inside."""

    def __init__(self, inner):
        super().__init__(inner.model)
        self.inner = inner

    @torch.enable_grad()
    def forward(self, X):
        X = X if X.requires_grad else X.detach().requires_grad_()
        return torch.autograd.grad(self.inner(X).sum(), X, create_graph=True)[0].square().sum((-1, -2))


def entropy_search():
    """Its conditioned models have a noise that only their caches record."""
    X, Y = cases.data()
    return qJointEntropySearch(build("default"), X[:3] / 2, Y[:3] + 6)


@pytest.mark.parametrize(
    "make",
    [
        lambda: acquisition.qLogNoisyExpectedImprovement(Shifted(*cases.data()), cases.data()[0]),
        lambda: Doubled(build("default"), 16.0),
        lambda: Slope(acquisition.qLogExpectedImprovement(build("default"), 8.0, tau_relu=0.1)),
        lambda: Slope(acquisition.qLogExpectedImprovement(build("linear mean"), 8.0, tau_relu=0.1)),
        lambda: acquisition.LogNoisyExpectedImprovement(build("fixed noise"), cases.data()[0], num_fantasies=25),
        entropy_search,
    ],
)
def test_what_is_overridden_conditioned_or_differentiated_twice_stays_right(make, lean):
    def made():
        torch.manual_seed(0)
        return make()

    expected, function = value_and_gradient(made(), points(1)), made()
    for _ in range(2):
        with in_a_search(function):
            torch.testing.assert_close(value_and_gradient(function, points(1)), expected, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("function", ["qLogEI", "qLogNEI, pending"])
def test_points_that_coincide_or_are_not_numbers(function):
    twice, broken = points(1).repeat(1, 2, 1), points(1).index_fill(0, torch.tensor(2), torch.nan)

    @torch.no_grad()
    def outcome(function):
        try:
            ending = function(broken).isnan()
        except Exception as error:
            ending = type(error)
        return function(twice), function(cases.data()[0][10:15, None]), str(ending)

    *expected, expected_ending = outcome(function_of(function, build("default")))
    with in_a_search(ours := function_of(function, build("default"))):
        *found, ending = outcome(ours)
    torch.testing.assert_close(found, expected, rtol=1e-2, atol=1e-2)  # Whether jitter is needed rests on rounding.
    assert ending == expected_ending


def test_in_single_precision():
    def made():
        torch.manual_seed(0)
        X, Y = (each.float() for each in cases.data())
        return acquisition.qLogNoisyExpectedImprovement(SingleTaskGP(X, Y), X)

    expected = made()(points(2).float()).detach()
    with in_a_search(function := made()):
        torch.testing.assert_close(function(points(2).float()), expected, rtol=1e-2, atol=1e-2)


def test_on_a_device(device):
    def made(device):
        torch.manual_seed(0)
        X, Y = (each.to(device) for each in cases.data())
        return acquisition.qLogNoisyExpectedImprovement(SingleTaskGP(X, Y), X, cases.sampler())

    expected = value_and_gradient(made("cpu"), points(2))
    with in_a_search(function := made(device), device=device):
        found = value_and_gradient(function, points(2).to(device))
    torch.testing.assert_close([each.cpu() for each in found], list(expected), rtol=1e-6, atol=1e-7)


def test_nothing_of_safefits_stays_on_the_function_or_in_a_copy_of_it():
    function, copies = function_of("qLogNEI", build("normalized")), []
    before = [set(vars(module)) - {"_memoize_cache"} for module in function.modules()]
    state = copy.deepcopy(function.model.state_dict())

    def copying(X):
        copies.append(pickle.dumps(copy.deepcopy(function)))
        return X

    candidate, value = safefit.optimize_acqf(function, BOUNDS, 1, 2, 8, {"maxiter": 2}, post_processing_func=copying)
    assert [set(vars(module)) - {"_memoize_cache"} for module in function.modules()] == before
    torch.testing.assert_close(function.model.state_dict(), state, rtol=0, atol=0)
    assert b"safefit" not in copies[0] + pickle.dumps(function)
    torch.testing.assert_close(pickle.loads(copies[0])(candidate).squeeze(), value)
    assert botorch.optim.initializers.draw_sobol_samples is botorch.utils.sampling.draw_sobol_samples


def test_a_function_with_no_sampler_of_its_own():
    def search(optimize):
        torch.manual_seed(0)
        return optimize(acquisition.qMultiStepLookahead(build("default"), [1], [2]), BOUNDS, 3, 1, 2, {"maxiter": 1})

    torch.testing.assert_close(search(safefit.optimize_acqf), search(botorch.optim.optimize_acqf), rtol=1e-5, atol=1e-6)


def test_a_factor_that_the_call_made_ends_with_it():
    with in_a_search(function := function_of("qLogNEI", build("default"))):
        value_and_gradient(function, points(1))
        factor = weakref.ref(function.model.posterior.replacement.inverse)
        assert factor() is not None
    assert (factor(), function.model.prediction_strategy) == (None, None)


def test_the_factor_of_predict_is_used_and_kept(monkeypatch):
    made, factorize = [], CholeskyFactor.__init__
    monkeypatch.setattr(CholeskyFactor, "__init__", lambda *args: made.append(1) or factorize(*args))
    function = function_of("qLogEI", model := build("default"))
    expected = safefit.predict(model, points(1)[:, 0])
    monkeypatch.setattr("safefit._gp.acquisition.posterior.DenseInverse", None)
    safefit.optimize_acqf(function, BOUNDS, 1, 2, 8, {"maxiter": 2})
    torch.testing.assert_close(safefit.predict(model, points(1)[:, 0]).variance, expected.variance)
    assert made == [1]
