"""Generated calls across BoTorch's whole signature, valid and not, end as they do upstream."""

import functools
import random

import botorch
import pytest
import torch
from botorch.optim.closures import get_loss_closure_with_grads
from botorch.optim.core import OptimizationResult, OptimizationStatus
from botorch.optim.fit import fit_gpytorch_mll_scipy, fit_gpytorch_mll_torch
from botorch.optim.stopping import ExpMAStoppingCriterion
from linear_operator.utils.errors import NotPSDError

import safefit
from tests.support import zoo
from tests.support.tools import assert_same_parameters
from tests.support.versions import needs

pytestmark = [pytest.mark.filterwarnings("ignore"), needs(botorch="0.18")]

MODELS = ["single task", "fixed noise", "warped", "two outputs", "multi-task", "list", "variational"]


def one_gradient_step(mll, closure=None, size=0.1):
    parameters = {name: p for name, p in mll.named_parameters() if p.requires_grad}
    loss, gradients = (closure or get_loss_closure_with_grads(mll, parameters))()
    for parameter, gradient in zip(parameters.values(), gradients, strict=True):
        parameter.data -= size * gradient
    return OptimizationResult(1, loss.item(), OptimizationStatus.SUCCESS)


def not_positive_definite(mll, closure=None):
    raise NotPSDError


def generated_call(draw, mll):
    def sometimes(*values, chance=0.3):
        return draw.choice(values) if draw.random() < chance else sometimes

    def given(**arguments):
        return {name: value for name, value in arguments.items() if value is not sometimes}

    fitted = getattr(mll, "mlls", [mll])[0]
    named = {name: p for name, p in fitted.named_parameters() if p.requires_grad}
    first, last = next(iter(named)), next(reversed(named))
    own = get_loss_closure_with_grads(fitted, named)
    closure = sometimes(own, lambda weight=None: own(), "no function", chance=0.2 * (fitted is mll))
    shared = given(
        bounds=sometimes({last: (0.3, 0.6)}, {first: (None, 0.2)}, {"unknown": (0, 1)}, {}, None),
        parameters=sometimes({last: named[last]}, None, chance=0.2 * (fitted is mll and closure is sometimes)),
        callback=sometimes(lambda *_: None, lambda *_: 1 / 0, None, 3, chance=0.2),
        timeout_sec=sometimes(None, 1000.0, chance=0.15),
        colour=sometimes("red", chance=0.04),
    )
    by_scipy = {"options": {"maxiter": 3}} | given(method=sometimes("L-BFGS-B", "SLSQP", "no method"))
    by_torch = {"step_limit": draw.choice([1, 3])} | given(
        optimizer=sometimes(functools.partial(torch.optim.SGD, lr=1e-3), torch.optim.RMSprop, "adam"),
        scheduler=sometimes(functools.partial(torch.optim.lr_scheduler.StepLR, step_size=1), None),
        stopping_criterion=sometimes(None, ExpMAStoppingCriterion(maxiter=2)),
    )
    routine = draw.choice(
        [
            *[{"optimizer_kwargs": shared | by_scipy}] * 2,
            {"optimizer": fit_gpytorch_mll_scipy, "optimizer_kwargs": shared | by_scipy},
            {"optimizer": fit_gpytorch_mll_torch, "optimizer_kwargs": shared | by_torch},
            {"optimizer": functools.partial(fit_gpytorch_mll_torch, **shared, **by_torch)},
            {"optimizer": one_gradient_step, "optimizer_kwargs": draw.choice([None, {"size": 0.01}, {"colour": 1}])},
            {"optimizer": draw.choice([not_positive_definite, "scipy"])},
        ]
    )
    return routine | given(
        closure=closure,
        closure_kwargs=sometimes(None, {}, {"weight": 2}, chance=0.25),
        max_attempts=sometimes(0, 1, 2, "two", chance=0.25),
        pick_best_of_all_attempts=sometimes(True, False, chance=0.15),
        warning_handler=sometimes(lambda _: True, lambda _: False, chance=0.15),
        caught_exception_types=sometimes((), (ZeroDivisionError, NotPSDError), chance=0.15),
        full_batch_limit=sometimes(1000, chance=0.1),
        data_loader=sometimes(None, chance=0.1),
        unheard_of=sometimes(1, chance=0.05),
    )


def outcome(function, seed):
    draw = random.Random(seed)
    model, mll = zoo.build(draw.choice(MODELS))
    arguments = generated_call(draw, mll)
    try:
        assert function(mll, **arguments) is mll
    except Exception as error:
        return model, mll, type(error), arguments
    return model, mll, None, arguments


@pytest.mark.parametrize("seed", range(60))
def test_a_generated_call_ends_as_it_does_upstream(seed):
    _, theirs, their_error, arguments = outcome(botorch.fit_gpytorch_mll, seed)
    _, ours, our_error, _ = outcome(safefit.fit_gpytorch_mll, seed)
    # safefit refuses an unknown setting before any attempt, and BoTorch only in one.
    is_refused_early = arguments.get("max_attempts") == 0 and "colour" in repr(arguments)
    assert our_error is their_error or (is_refused_early and our_error is TypeError), arguments
    assert_same_parameters(ours, theirs)
    assert ours.training == theirs.training or our_error
