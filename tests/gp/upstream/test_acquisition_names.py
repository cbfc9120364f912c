"""The private parts of BoTorch's acquisition functions are still found. tests/gp/acquisition compares their values."""

import pytest
import torch

from safefit._gp.upstream import acquisition, monte_carlo, single_task
from tests.gp.acquisition.cases import build, data, function_of
from tests.support.versions import has

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize(("name", "appended"), [("qLogEI, pending", 2), ("qLogNEI, pending", None)])
def test_the_steps_of_a_log_improvement(name, appended):
    function = function_of(name, build("default"))
    assert hasattr(function, monte_carlo.sampling_method(function))
    assert monte_carlo.log_improvement_temperatures(function) == (function.tau_relu, function.tau_max)
    assert set(monte_carlo.REDUCTIONS) <= vars(function).keys()
    assert acquisition.appended_pending(function) == appended
    base = monte_carlo.base_samples(function, 1, 3, data()[0])
    assert base.shape == (1, 32, 3 if appended else 15)


def test_what_differs_from_it_is_noticed():
    assert monte_carlo.log_improvement_temperatures(function_of("qLogEI, thin", build("default"))) is None
    assert monte_carlo.has_constraints(function_of("qLogNEI, constrained", build("batched")))
    assert monte_carlo.sampling_method(function_of("qLogNEI, uncached", build("default"))) is None


def test_the_steps_of_a_hypervolume_improvement():
    function = function_of("qLogNEHVI", build("batched"))
    assert monte_carlo.sampling_method(function) or not has(botorch="0.18")
    assert monte_carlo.baseline_root(function).shape == (2, 6, 6)
    assert (acquisition.enumerates_subsets(function), acquisition.appended_pending(function)) == (True, None)


def test_single_task_models_are_told_from_others():
    assert [single_task.is_single_task(build(name)) for name in ("mixed", "batched", "logarithm")] == [
        True,
        True,
        False,
    ]
    X, model = data()[0], build("normalized")
    offset, divisor = single_task.affine_inputs(model)
    torch.testing.assert_close((X - offset) / divisor, model.transform_inputs(X), rtol=0, atol=0)


def test_a_conditioned_model_is_told_from_others():
    (X, Y), model = data(), build("default")
    model.posterior(X / 2)
    conditioned = model.condition_on_observations(X[:1] / 2, Y[:1])
    assert (acquisition.is_conditioned(model), acquisition.is_conditioned(conditioned)) == (False, True)
