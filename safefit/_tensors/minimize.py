"""The drop-in for `botorch.optim.core.torch_minimize`."""

import itertools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Adam, Optimizer
from torch.optim.lr_scheduler import LRScheduler

from safefit._memory.run import Run
from safefit._memory.tracebacks import unpinning
from safefit._tensors.accelerator import computing_device, pool_of
from safefit._tensors.descent import Bound, Descent, NotFinite
from safefit._tensors.results import OptimizationResult, OptimizationStatus, make_result
from safefit._tensors.solves import chunked_solves

Closure = Callable[[], tuple[Tensor, Sequence[Tensor | None]]]
Callback = Callable[[dict[str, Tensor], Any], None]
Bounds = Mapping[str, tuple[Bound, Bound]]


@unpinning
def torch_minimize(
    closure: Closure,
    parameters: dict[str, Tensor],
    bounds: Bounds | None = None,
    callback: Callback | None = None,
    optimizer: Optimizer | Callable[[list[Tensor]], Optimizer] = Adam,
    scheduler: LRScheduler | Callable[[Optimizer], LRScheduler] | None = None,
    step_limit: int | None = None,
    timeout_sec: float | None = None,
    stopping_criterion: Callable[[Tensor], bool] | None = None,
) -> OptimizationResult:
    """Minimise a closure with a torch optimiser, along the same path as BoTorch's function of this name.

    It differs from BoTorch's in these ways:

    1. A NaN or infinite loss stops it at once, with status FAILURE and the last parameters whose loss was finite.
    2. `torch.optim.LBFGS`, `ReduceLROnPlateau`, `step_limit=0` and stopping rules without `reset()` work.
    3. Gradients that the closure returns but does not store in `.grad` are used.
    4. On an accelerator, triangular solves past cuBLAS's limit are chunked.
    5. Gradients are dropped and memory is released at the end, also after an error.

    Args:
        closure: Returns the loss and the gradients of `parameters`.
        parameters: The tensors to optimise, by name.
        bounds: Lower and upper bounds by name, enforced after each step.
        callback: Called before each update with `parameters` and the result so far.
        optimizer: An optimiser, or a function that makes one from a list of tensors.
        scheduler: A scheduler, or a function that makes one from the optimiser.
        step_limit: The most updates to make.
        timeout_sec: The time after which to stop.
        stopping_criterion: Given each detached loss, says whether to stop.

    Returns:
        BoTorch's `OptimizationResult`; or, if BoTorch has not been imported, an object with the same fields.
    """

    tensors = _tensors_in(parameters).values()

    def drop_gradients() -> None:
        for parameter in tensors:
            parameter.grad = None

    device = computing_device(tensors)
    with Run(pool_of(device), tidy=drop_gradients), chunked_solves(device.type != "cpu"):
        return minimize(
            closure, parameters, bounds, callback, optimizer, scheduler, step_limit, timeout_sec, stopping_criterion
        )


def minimize(
    closure: Closure,
    parameters: dict[str, Tensor],
    bounds: Bounds | None,
    callback: Callback | None,
    optimizer: Any,
    scheduler: Any,
    step_limit: int | None,
    timeout_sec: float | None,
    stopping_criterion: Callable[[Tensor], bool] | None,
    same_batch_closure: Closure | None = None,
    numbering: Callable[[Optimizer, Any, Any], Iterator[int]] = lambda *_: itertools.count(1),
) -> OptimizationResult:
    """The loop of `torch_minimize`, for callers that release memory themselves.

    If `closure` moves on to new data at each call, `same_batch_closure` is what a line search should call.
    `numbering` is given the optimiser, the scheduler and the stopping rule, and yields the number of each step.
    """
    started = time.monotonic()
    if step_limit is None and stopping_criterion is None and timeout_sec is None:
        raise RuntimeError("No termination conditions were given. Pass step_limit, timeout_sec or stopping_criterion.")
    if step_limit is not None and step_limit < 0:
        raise ValueError(f"step_limit={step_limit} is negative. Pass 0 or more, or None for no limit.")
    if not isinstance(optimizer, Optimizer):
        optimizer = optimizer(list(parameters.values()))
    if scheduler is not None and not isinstance(scheduler, LRScheduler):
        scheduler = scheduler(optimizer)
    if (reset := getattr(stopping_criterion, "reset", None)) is not None:
        reset()
    limits = [(parameters[name], *pair) for name, pair in (bounds or {}).items() if name in parameters]
    descent = Descent(optimizer, limits, scheduler)
    evaluate = _storing_gradients(closure, parameters)
    reevaluate = evaluate if same_batch_closure is None else _storing_gradients(same_batch_closure, parameters)

    def result(status: OptimizationStatus, why: str | None = None) -> OptimizationResult:
        message = why and f"`torch_minimize` stopped {why}."
        return make_result(step, descent.last_finite_loss, status, time.monotonic() - started, message)

    step = 0
    try:
        for number in numbering(optimizer, scheduler, stopping_criterion):
            if step_limit is not None and number > step_limit:
                break
            step = number
            loss = descent.evaluate(evaluate)
            runtime = time.monotonic() - started
            current = result(OptimizationStatus.RUNNING)
            if stopping_criterion is not None and stopping_criterion(loss):
                current = result(OptimizationStatus.STOPPED, "due to `stopping_criterion`")
            if timeout_sec is not None and runtime >= timeout_sec:
                current = result(OptimizationStatus.STOPPED, f"due to timeout after {runtime} seconds")
            if callback:
                callback(parameters, current)
            if current.status != OptimizationStatus.RUNNING:  # A callback may stop the loop by setting the status.
                current.runtime = time.monotonic() - started
                return current
            descent.update(loss, reevaluate)
        descent.evaluate(evaluate)
    except NotFinite as cause:
        return result(OptimizationStatus.FAILURE, f"because {cause}; the last finite parameters were kept")
    return result(OptimizationStatus.STOPPED, f"after reaching step_limit={step_limit}")


def _tensors_in(parameters: dict[str, Tensor]) -> dict[str, Tensor]:
    """Beside a ready optimiser, BoTorch only hands `parameters` on to the callback, so they may be anything."""
    named = parameters.items() if hasattr(parameters, "items") else ()
    return {name: value for name, value in named if isinstance(value, Tensor)}


def _storing_gradients(closure: Closure, parameters: dict[str, Tensor]) -> Callable[[], Tensor]:
    """Optimisers read `.grad`, which a closure that calls `torch.autograd.grad` never sets."""
    never_set: set[str] = set()
    tensors = _tensors_in(parameters)

    def evaluate() -> Tensor:
        returned = closure()
        loss, *rest = returned[0], *returned[1:2]
        gradients = rest[0] if rest and isinstance(rest[0], Sequence) and len(rest[0]) == len(tensors) else ()
        for (name, parameter), gradient in zip(tensors.items(), gradients, strict=False):
            is_wanted = parameter.grad is None or name in never_set
            if is_wanted and isinstance(gradient, Tensor) and gradient.shape == parameter.shape:
                never_set.add(name)
                parameter.grad = gradient.detach()
        return loss

    return evaluate
