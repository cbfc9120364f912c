import dataclasses
import functools
import inspect

import pytest
import torch
from botorch.optim.core import OptimizationStatus, torch_minimize
from botorch.optim.stopping import ExpMAStoppingCriterion
from torch.optim import SGD, Adagrad, AdamW, RMSprop
from torch.optim.lr_scheduler import ExponentialLR, StepLR

import safefit
from tests.differential.calls import compare, drawn, seeds_for


def stop_at_three(parameters, result):
    if result.step == 3:
        result.status, result.message = OptimizationStatus.SUCCESS, "enough"


def nudge(parameters, result):
    parameters["a"].data += result.fval / 100


def choices(a, b):
    """The tables, for a call that optimises these two tensors."""

    def loss():
        a.grad = b.grad = None
        (value := (a - 1).square().sum() + (a[0] * b).cos()).backward()
        return value

    ready = SGD([a, b], lr=0.1)
    valid = {
        "closure": [lambda: [loss()], lambda: (loss()[None], None, "more"), lambda: loss()[None]],
        "parameters": [{"a": a}, torch.nn.ParameterDict({"a": a, "b": b}), {"a": a, "frozen": torch.ones(1)}],
        "bounds": [{}, {"a": (0.1, None)}, {"b": (None, 0.2), "c": (0, 1)}, {"a": (torch.zeros(2), torch.ones(2) / 3)}],
        "callback": [stop_at_three, nudge, False],
        "optimizer": [functools.partial(SGD, lr=0.1, momentum=0.9), AdamW, RMSprop, Adagrad, ready],
        "scheduler": [functools.partial(ExponentialLR, gamma=0.5), StepLR(ready, 2), lambda _: None],
        "step_limit": [1, 9, True],
        "timeout_sec": [0, 1e6],
        "stopping_criterion": [ExpMAStoppingCriterion(maxiter=4), ExpMAStoppingCriterion(n_window=2, rel_tol=1)],
    }
    invalid = {
        "closure": [None, loss, lambda: None, lambda: (), lambda: (1.0, []), lambda: (a, []), lambda x: x],
        "parameters": [None, {}, [a, b], {"a": 1.0}, {"a": 2 * a}],
        "bounds": [[(0, 1)], {"a": 1}, {"a": (0,)}, {"a": (0, 1, 2)}, {"a": ("0", "1")}, {"a": (torch.ones(3), None)}],
        "callback": [3, lambda: None],
        "optimizer": [None, "adam", functools.partial(SGD, lr=-1)],
        "scheduler": ["cosine", StepLR],
        "step_limit": [None, "9"],
        "timeout_sec": ["soon"],
        "lr": [0.1],
    }
    return {"closure": lambda: (loss(), [a.grad, b.grad]), "parameters": {"a": a, "b": b}}, valid, invalid


def tensors():
    return torch.nn.Parameter(torch.tensor([0.5, -0.5])), torch.nn.Parameter(torch.tensor(0.3))


def call_of(minimize, seed):
    def call():
        needed, valid, invalid = choices(*(moved := tensors()))
        arguments = needed | {"step_limit": 5} | drawn(seed, valid, invalid, share=0 if seed % 2 else 0.4)
        result = minimize(*[arguments.pop(name) for name in list(needed)[: seed % 3]], **arguments)
        message = result.message.partition(" after")[0]  # A timeout's has the time.
        return dataclasses.replace(result, runtime=None, message=message), [each.tolist() for each in moved]

    return call


def assert_equal(ours, theirs):
    assert ours == theirs


def test_the_tables_cover_the_signature():
    assert list(inspect.signature(torch_minimize).parameters) == list(choices(*tensors())[1])


@pytest.mark.parametrize("seed", seeds_for(choices(*tensors())[2], rounds=3))
def test_a_generated_call_ends_as_upstreams(seed):
    compare(call_of(safefit.torch_minimize, seed), call_of(torch_minimize, seed), assert_equal)


def test_beside_a_ready_optimiser_the_parameters_may_be_anything():
    def call(minimize):
        needed, _, _ = choices(*(moved := tensors()))
        return minimize(needed["closure"], moved, optimizer=SGD(moved, lr=0.1), step_limit=3).fval

    assert call(safefit.torch_minimize) == call(torch_minimize)
