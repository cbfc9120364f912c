"""The drop-in for `botorch.optim.core.torch_minimize`."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Adam, Optimizer
from torch.optim.lr_scheduler import LRScheduler

from safefit._core.run import Run
from safefit._core.tracebacks import unpinning
from safefit._torch.accelerator import computing_device, pool_of
from safefit._torch.descent import Bound, Descent, NotFinite
from safefit._torch.results import OptimizationResult, OptimizationStatus, make_result
from safefit._torch.solves import chunked_solves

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

    Raises:
        RuntimeError: If nothing would ever stop it.

    Example:
        def closure():
            x.grad = None
            (loss := (x - 3).square().sum()).backward()
            return loss, [x.grad]

        result = safefit.torch_minimize(closure, {"x": x}, step_limit=100)
    """

    tensors = _tensors_in(parameters).values()

    def drop_gradients() -> None:
        for parameter in tensors:
            parameter.grad = None

    device = computing_device(tensors)
    with Run(pool_of(device), tidy=drop_gradients), chunked_solves(device.type != "cpu"):
        return Minimizer(
            closure, parameters, bounds, callback, optimizer, scheduler, step_limit, timeout_sec, stopping_criterion
        ).run()


class Minimizer:
    """The work of `torch_minimize`, for callers that release memory themselves, and may save and restore its parts.

    Args:
        same_batch: What a line search should call, if `closure` moves on to new data at each call.
    """

    def __init__(
        self,
        closure: Closure,
        parameters: dict[str, Tensor],
        bounds: Bounds | None,
        callback: Callback | None = None,
        optimizer: Optimizer | Callable[[list[Tensor]], Optimizer] = Adam,
        scheduler: LRScheduler | Callable[[Optimizer], LRScheduler] | None = None,
        step_limit: int | None = None,
        timeout_sec: float | None = None,
        stopping_criterion: Callable[[Tensor], bool] | None = None,
        same_batch: Closure | None = None,
    ) -> None:
        self._started = time.monotonic()
        if step_limit is None and stopping_criterion is None and timeout_sec is None:
            raise RuntimeError(
                "No termination conditions were given. Pass step_limit, timeout_sec or stopping_criterion."
            )
        if step_limit is not None and step_limit < 0:
            raise ValueError(f"step_limit={step_limit} is negative. Pass 0 or more, or None for no limit.")
        self.optimizer = optimizer if isinstance(optimizer, Optimizer) else optimizer(list(parameters.values()))
        self.scheduler = scheduler if isinstance(scheduler, LRScheduler | None) else scheduler(self.optimizer)
        getattr(stopping_criterion, "reset", bool)()
        self.step_limit, self.stopping_criterion = step_limit, stopping_criterion
        self._parameters, self._callback, self._timeout = parameters, callback, timeout_sec
        limits = [(parameters[name], *pair) for name, pair in (bounds or {}).items() if name in parameters]
        self.descent = Descent([self.optimizer], limits, self.scheduler)
        self._loss = _storing_gradients(closure, parameters)
        self._same_batch = self._loss if same_batch is None else _storing_gradients(same_batch, parameters)

    def run(self, after_step: Callable[[], object] = bool) -> OptimizationResult:
        """Take steps until something says to stop. At `after_step`, the state is one that a checkpoint can hold."""
        self._step = self.descent.taken
        try:
            while self.step_limit is None or self._step + 1 <= self.step_limit:
                self._step += 1
                if not self.descent.advance(self._loss, self._same_batch, self._stops):
                    self._current.runtime = time.monotonic() - self._started
                    return self._current
                after_step()
            self.descent.evaluate(self._loss)
        except NotFinite as cause:
            return self._result(OptimizationStatus.FAILURE, f"because {cause}; the last finite parameters were kept")
        return self._result(OptimizationStatus.STOPPED, f"after reaching step_limit={self.step_limit}")

    def _stops(self, loss: Tensor) -> bool:
        runtime, self._current = time.monotonic() - self._started, self._result(OptimizationStatus.RUNNING)
        if self.stopping_criterion is not None and self.stopping_criterion(loss):
            self._current = self._result(OptimizationStatus.STOPPED, "due to `stopping_criterion`")
        if self._timeout is not None and runtime >= self._timeout:
            self._current = self._result(OptimizationStatus.STOPPED, f"due to timeout after {runtime} seconds")
        if self._callback:
            self._callback(self._parameters, self._current)
        return self._current.status != OptimizationStatus.RUNNING  # A callback may stop it by setting the status.

    def _result(self, status: OptimizationStatus, why: str | None = None) -> OptimizationResult:
        message = why and f"`torch_minimize` stopped {why}."
        return make_result(self._step, self.descent.last_finite_loss, status, time.monotonic() - self._started, message)


def _tensors_in(parameters: dict[str, Tensor]) -> dict[str, Tensor]:
    """Pick out the tensors. Beside a ready optimiser, BoTorch only hands `parameters` on, so they may be anything."""
    named = parameters.items() if hasattr(parameters, "items") else ()
    return {name: value for name, value in named if isinstance(value, Tensor)}


def _storing_gradients(closure: Closure, parameters: dict[str, Tensor]) -> Callable[[], Tensor]:
    """Put returned gradients in `.grad`, which optimisers read and `torch.autograd.grad` never sets."""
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
