import gc
import inspect

import botorch.optim
import gpytorch
import pytest
import scipy
import torch
from botorch import acquisition
from botorch.acquisition.multi_objective.logei import qLogNoisyExpectedHypervolumeImprovement
from botorch.models import SingleTaskGP
from gpytorch.models.exact_prediction_strategies import DefaultPredictionStrategy

import safefit
from safefit._gp.acquisition.evaluation import Evaluator
from safefit._gp.upstream.caches import instances_of
from tests.support import zoo
from tests.support.tools import allocated, python

pytestmark = pytest.mark.filterwarnings("ignore")
FUNCTIONS = {
    "nei": lambda X, Y: acquisition.qLogNoisyExpectedImprovement(SingleTaskGP(X, Y[:, :1]), X),
    "nehvi": lambda X, Y: qLogNoisyExpectedHypervolumeImprovement(SingleTaskGP(X, Y), [-1.0, -1.0], X[:8]),
    "kg": lambda X, Y: acquisition.qKnowledgeGradient(SingleTaskGP(X, Y[:, :1]), num_fantasies=4),
    "nipv": lambda X, Y: acquisition.qNegIntegratedPosteriorVariance(SingleTaskGP(X, Y[:, :1]), X[:16] / 2),
}


def optimised(optimize, name, device="cpu", options=None, **arguments):
    torch.manual_seed(0)
    function = FUNCTIONS[name](*(tensor.to(device) for tensor in zoo.data(40, outputs=2)))
    bounds = torch.tensor([[0.0, 0.0], [1.0, 1.0]], dtype=torch.float64).to(device)
    # Later line searches on qNIPV can fail, at steps that rounding decides.
    options = {"maxiter": 1 if name == "nipv" else 5, **(options or {})}
    return optimize(function, bounds, 2, 4, 64, options, **arguments)


@pytest.fixture
def options_used(monkeypatch):
    used, upstream = [], botorch.optim.optimize._optimize_acqf

    def watching(opt_inputs):
        used.append(opt_inputs.options)
        return upstream(opt_inputs)

    monkeypatch.setattr(botorch.optim.optimize, "_optimize_acqf", watching)
    return used


@pytest.fixture
def chunks(monkeypatch):
    """How many t-batches each evaluation had."""
    sizes, start = [], Evaluator.__init__

    def watching(self, evaluate, *others):
        start(self, lambda X: sizes.append(len(X)) or evaluate(X), *others)

    monkeypatch.setattr(Evaluator, "__init__", watching)
    return sizes


def test_the_signature_is_upstreams_and_a_limit():
    ours, theirs = (list(inspect.signature(f).parameters) for f in (safefit.optimize_acqf, botorch.optim.optimize_acqf))
    assert ours == [*theirs[:-1], "memory_limit", theirs[-1]]


@pytest.mark.parametrize(("name", "sequential"), [*((name, False) for name in FUNCTIONS), ("nei", True)])
def test_with_room_the_candidates_are_upstreams(name, sequential):
    expected = optimised(botorch.optim.optimize_acqf, name, sequential=sequential)
    torch.testing.assert_close(optimised(safefit.optimize_acqf, name, sequential=sequential), expected)


@pytest.mark.parametrize(("name", "limit"), [("nei", "3MiB"), ("nehvi", "3MiB"), ("kg", "1MiB"), ("nipv", "1MiB")])
def test_a_budget_makes_chunks_and_keeps_the_value(name, limit, chunks):
    value = optimised(safefit.optimize_acqf, name, memory_limit=limit)[1]
    assert 0 < max(chunks) < 64
    expected = optimised(botorch.optim.optimize_acqf, name)[1]
    assert value.item() == pytest.approx(expected.item(), rel=0.03)


def test_the_users_limits_are_kept(options_used):
    optimised(safefit.optimize_acqf, "nei", options={"init_batch_limit": 50}, memory_limit="3MiB")
    optimised(safefit.optimize_acqf, "nei", options={"batch_limit": 3}, memory_limit="3MiB")
    assert options_used[0]["init_batch_limit"] == 50
    assert options_used[1] == {"maxiter": 5, "batch_limit": 3}
    with pytest.raises(safefit.MemoryBudgetError):
        optimised(safefit.optimize_acqf, "nei", memory_limit="10KiB")


@pytest.mark.parametrize("name", ["nei", "nipv"])
def test_on_a_device_it_stays_in_budget_backs_off_and_releases(name, simulated, monkeypatch):
    # Old fantasies wait for a collection, which pays at this size only because the model is so small.
    monkeypatch.setattr("safefit._core.memory.reclaim._WORTH_COLLECTING", 100_000)
    function = FUNCTIONS[name](*(tensor.to("simulated") for tensor in zoo.data(40, outputs=2)))
    bounds = torch.tensor([[0.0, 0.0], [1.0, 1.0]], dtype=torch.float64).to("simulated")

    def value_and_peak(memory_limit=None, really_free=None):
        torch.manual_seed(0)
        before = allocated(bounds.device, collect=True)
        simulated.reset()
        simulated.limit = really_free and before + really_free
        value = safefit.optimize_acqf(function, bounds, 1, 2, 32, {"maxiter": 2, "seed": 0}, memory_limit=memory_limit)[
            1
        ]
        assert simulated.live - before < 100_000
        return value.item(), simulated.peak - before

    expected, ample = value_and_peak()
    value, peak = value_and_peak(memory_limit=ample // 3)
    assert (value, peak <= ample // 3) == (pytest.approx(expected, rel=0.2), True)
    assert value_and_peak(really_free=ample // 3)[0] == pytest.approx(expected, rel=0.2)


def look_ahead(model):
    function = acquisition.qNegIntegratedPosteriorVariance(model, zoo.data(8)[0])
    X = torch.rand(2, 1, 2, dtype=torch.float64, requires_grad=True)
    function(X)


def retrain(model):
    with gpytorch.settings.detach_test_caches(False), botorch.settings.propagate_grads(True):
        model.posterior(torch.rand(2, 2, dtype=torch.float64)).variance  # noqa: B018
    model.set_train_data(*model.train_inputs, model.train_targets)


@pytest.mark.parametrize("leak", [look_ahead, retrain])
def test_release_frees_what_the_collector_cannot(leak):
    def strategies():
        gc.collect()
        return len(instances_of(DefaultPredictionStrategy))

    safefit.release()
    model, live = zoo.build("single task")[0], zoo.build("plain")[0]
    with gpytorch.settings.detach_test_caches(False):
        expected = zoo.predict(live)
    before, caches = strategies(), dict(live.prediction_strategy._memoize_cache)
    for _ in range(3):
        leak(model)
    assert strategies() >= before + 3

    safefit.release(model)

    assert strategies() == before
    assert live.prediction_strategy._memoize_cache.keys() == caches.keys()
    torch.testing.assert_close(zoo.predict(live), expected)


def test_a_scope_says_what_holds_its_graphs():
    weight = torch.ones(3, requires_grad=True)
    older, state = [weight * 2 for _ in range(300)], {"losses": []}
    with safefit.scope() as leaking:
        state["losses"] += [(step, (weight * step).sum()) for step in range(212)]
    with safefit.scope() as clean:
        older += [(weight * step).sum().item() for step in range(212)]
    assert "212 tensors with graphs, held by a list named losses" in str(leaking.report)
    assert clean.report.holders == ()


def test_a_wrapped_analytic_function():
    base = acquisition.LogExpectedImprovement(zoo.build("single task")[0], best_f=1.5)
    function, bounds = acquisition.FixedFeatureAcquisitionFunction(base, 2, [1], [0.5]), torch.eye(2)[:, 1:].double()
    ours, theirs = (f(function, bounds, 1, 2, 16)[1] for f in (safefit.optimize_acqf, botorch.optim.optimize_acqf))
    assert ours.item() == pytest.approx(theirs.item(), rel=1e-3)


UNIT_SQUARE = torch.tensor([[0.0, 0.0], [1.0, 1.0]], dtype=torch.float64)


def test_it_can_be_assigned_over_upstreams_name(monkeypatch):
    """The knowledge gradient calls that name again for its starting points."""
    expected = optimised(botorch.optim.optimize_acqf, "kg")
    for module in (botorch.optim, botorch.optim.optimize):
        monkeypatch.setattr(module, "optimize_acqf", safefit.optimize_acqf)
    torch.testing.assert_close(optimised(botorch.optim.optimize_acqf, "kg"), expected)


def test_a_wrapper_can_be_assigned_before_the_first_use():
    script = """
import botorch.optim, safefit, torch
def limited(*args):
    return safefit.optimize_acqf(*args, memory_limit="1GiB")
botorch.optim.optimize_acqf = botorch.optim.optimize.optimize_acqf = limited
print(limited(lambda X: -(X - 0.25).square().sum((1, 2)), torch.eye(2)[:, 1:].double(), 1, 2, 8)[0].item())
"""
    assert float(python(script).split()[-1]) == pytest.approx(0.25, abs=1e-4)


def test_with_a_limit_a_lambda_is_sized_too(chunks):
    function = FUNCTIONS["nei"](*zoo.data(40))
    safefit.optimize_acqf(lambda X: function(X), UNIT_SQUARE, 2, 4, 64, {"maxiter": 2}, memory_limit="3MiB")
    assert 0 < max(chunks) < 64


def test_a_function_that_was_not_tried_still_backs_off():
    def function(X):
        if len(X) > 2:
            raise torch.OutOfMemoryError
        return -(X - 0.25).square().sum((1, 2))

    candidate, _ = safefit.optimize_acqf(function, UNIT_SQUARE, 1, 4, 8)
    torch.testing.assert_close(candidate, torch.full_like(candidate, 0.25), atol=1e-4, rtol=0)


def test_a_budget_that_is_passed_for_want_of_a_trial_warns(simulated):
    def function(X):
        if len(X) == 1:
            raise ArithmeticError
        return -(X - 0.25).square().sum((1, 2)) + X.new_zeros(10**5).sum()

    bounds = UNIT_SQUARE.to("simulated")
    with pytest.warns(UserWarning, match="could not be sized.*ArithmeticError"):
        safefit.optimize_acqf(function, bounds, 1, 2, 4, {"maxfun": 2}, memory_limit="100KiB")


def test_restarts_that_are_one_problem_stay_one_under_a_budget(options_used, chunks, monkeypatch):
    monkeypatch.setattr(scipy, "__version__", "1.18.0")  # BoTorch's batched L-BFGS-B is off from there on.
    expected = optimised(botorch.optim.optimize_acqf, "nei")
    chunks.clear()
    found = optimised(safefit.optimize_acqf, "nei", memory_limit="512KiB")
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-6)
    assert chunks.count(4) < 3 < len(chunks)
    assert "batch_limit" not in options_used[1]
