import functools
import inspect
import math
import weakref

import pytest
import torch
from botorch.optim import core
from botorch.optim.stopping import ExpMAStoppingCriterion
from hypothesis import given
from hypothesis import strategies as st

import safefit
from tests.support.tools import python


def bowl(device="cpu"):
    x = torch.tensor([3.0, -2.0], dtype=torch.float64, device=device, requires_grad=True)

    def closure():
        x.grad = None
        loss = (x - 1).square().sum() + x.prod().sin()
        loss.backward()
        return loss, [x.grad]

    return closure, {"x": x}


def test_the_signature_is_upstreams():
    def names_and_defaults(function):
        return [(p.name, p.default) for p in inspect.signature(function).parameters.values()]

    assert names_and_defaults(safefit.torch_minimize) == names_and_defaults(core.torch_minimize)


@given(
    kind=st.sampled_from([torch.optim.Adam, torch.optim.SGD, torch.optim.RMSprop]),
    lr=st.floats(0.001, 0.2),
    step_limit=st.integers(1, 60),
    bounded=st.booleans(),
    scheduled=st.booleans(),
    stops=st.booleans(),
)
def test_the_path_is_upstreams(kind, lr, step_limit, bounded, scheduled, stops):
    def trace(minimize):
        closure, parameters = bowl()
        path = []
        result = minimize(
            closure,
            parameters,
            bounds={"x": (-1.9, None)} if bounded else None,
            callback=lambda now, result: path.append((now["x"].tolist(), result.step, result.fval, result.status)),
            optimizer=functools.partial(kind, lr=lr),
            scheduler=functools.partial(torch.optim.lr_scheduler.StepLR, step_size=7) if scheduled else None,
            step_limit=step_limit,
            stopping_criterion=ExpMAStoppingCriterion(rel_tol=1e-2) if stops else None,
        )
        return path, parameters["x"].tolist(), type(result), result.step, result.fval, result.status, result.message

    assert trace(safefit.torch_minimize) == trace(core.torch_minimize)


def test_nothing_of_a_step_outlives_it():
    x = torch.ones(3, requires_grad=True)
    temporaries, kept, alive = [], [], []

    def closure():
        alive.append(sum(reference() is not None for reference in temporaries))
        temporaries.append(weakref.ref(weights := torch.rand(3)))
        loss = (x * weights).sum()
        loss.backward(retain_graph=True)
        return loss, [x.grad]

    safefit.torch_minimize(closure, {"x": x}, step_limit=5, stopping_criterion=kept.append)
    assert (alive, len(kept), x.grad) == ([0] * 6, 5, None)

    control = [closure() for _ in range(3)]
    assert alive[-1] == len(control) - 1


def test_a_stopping_rule_is_reset():
    rule = ExpMAStoppingCriterion(maxiter=4)
    assert [safefit.torch_minimize(*bowl(), stopping_criterion=rule).step for _ in range(2)] == [4, 4]


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_loss_that_is_not_finite_stops_at_the_last_good_point(bad):
    closure, parameters = bowl()
    visited = []

    def breaking():
        visited.append(parameters["x"].tolist())
        loss, gradients = closure()
        return loss + (bad if len(visited) == 4 else 0), gradients

    result = safefit.torch_minimize(breaking, parameters, step_limit=10_000)
    assert (result.status, len(visited)) == (core.OptimizationStatus.FAILURE, 4)
    assert parameters["x"].tolist() == visited[2]
    assert result.fval == closure()[0].item()


def test_a_nan_gradient_never_reaches_the_parameters():
    x = torch.zeros(1, requires_grad=True)

    def closure():
        (loss := x.abs().sqrt().sum()).backward()
        return loss, [x.grad]

    assert safefit.torch_minimize(closure, {"x": x}, step_limit=9).status == core.OptimizationStatus.FAILURE
    assert x.item() == 0


def test_lbfgs(device):
    closure, parameters = bowl(device)
    optimizer = functools.partial(torch.optim.LBFGS, line_search_fn="strong_wolfe")
    safefit.torch_minimize(closure, parameters, optimizer=optimizer, step_limit=5)
    assert closure()[1][0].abs().max().item() < 1e-4


def test_zero_steps_only_evaluate():
    closure, parameters = bowl()
    result = safefit.torch_minimize(closure, parameters, step_limit=0)
    assert (result.step, result.fval, parameters["x"].tolist()) == (0, closure()[0].item(), [3, -2])


def test_returned_gradients_are_used():
    x = torch.tensor([3.0], requires_grad=True)

    def closure():
        return (loss := x.square().sum()), torch.autograd.grad(loss, x)

    safefit.torch_minimize(closure, {"x": x}, optimizer=functools.partial(torch.optim.SGD, lr=0.25), step_limit=2)
    assert x.item() == 0.75


def test_a_loop_with_no_end_is_refused():
    with pytest.raises(RuntimeError, match="step_limit"):
        safefit.torch_minimize(*bowl())


def test_it_does_not_import_botorch():
    code = """
        import sys, torch, safefit
        x = torch.ones(1, requires_grad=True)
        result = safefit.torch_minimize(lambda: (x.sum(), [torch.ones(1)]), {"x": x}, step_limit=2)
        print(result.status.name, int(result.status), "botorch" in sys.modules)
    """
    assert python(code) == f"STOPPED {int(core.OptimizationStatus.STOPPED)} False"


def test_a_parameter_may_be_infinite_from_the_start():
    logits = torch.tensor([0.0, 0.0, -torch.inf], requires_grad=True)

    def closure():
        logits.grad = None
        (loss := -logits.softmax(0)[0]).backward()
        return loss, [logits.grad]

    result = safefit.torch_minimize(closure, {"logits": logits}, step_limit=5)
    assert (result.step, result.status.name) == (5, "STOPPED")
    assert result.fval < -0.5
