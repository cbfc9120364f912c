"""The mechanics of one optimiser step, shared by `torch_minimize` and `train_steps`."""

import inspect
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

Bound = Tensor | float | None


class NotFinite(Exception):
    """The loss or the parameters became NaN or infinite. The last good parameters are already back in place."""


class Descent:
    """Steps optimisers inside bounds, and remembers the last parameters at which the loss was finite."""

    def __init__(
        self,
        optimizer: Optimizer | Sequence[Optimizer],
        bounds: Iterable[tuple[Tensor, Bound, Bound]] = (),
        scheduler: Any = None,
    ) -> None:
        self.last_finite_loss = math.nan
        self._optimizers = list(optimizer) if isinstance(optimizer, Sequence) else [optimizer]
        self._bounds = list(bounds)
        self._scheduler = scheduler
        self._saved: list[tuple[Tensor, Tensor]] = []
        self._reevaluates = list(map(_needs_closure, self._optimizers))

    def evaluate(self, loss_and_gradients: Callable[[], Tensor]) -> Tensor:
        """The detached loss at the current parameters."""
        loss = self._detached(loss_and_gradients)
        if not math.isfinite(value := loss.item()):
            raise self._rolled_back(f"the loss became {value}")
        self.last_finite_loss = value
        return loss

    def update(self, loss: Tensor, loss_and_gradients: Callable[[], Tensor]) -> None:
        """Step from the point just evaluated. Optimisers such as L-BFGS evaluate further points on the way."""
        self._saved.clear()
        self._saved = [(parameter, parameter.detach().clone()) for parameter in self._parameters()]
        known = [loss]

        def closure() -> Any:
            if known:
                return known.pop()
            clamp_(self._bounds)
            return self._detached(loss_and_gradients)

        try:
            # The others take the gradients that are there, before a line search replaces them.
            for reevaluates, optimizer in sorted(
                zip(self._reevaluates, self._optimizers, strict=True), key=lambda pair: pair[0]
            ):
                optimizer.step(closure) if reevaluates else optimizer.step()
                known.clear()
        except Exception:
            self._roll_back()  # Some parameters may have moved and others not.
            raise
        if not _stayed_finite(self._saved):
            raise self._rolled_back("a step made the parameters NaN or infinite")
        clamp_(self._bounds)
        if isinstance(self._scheduler, ReduceLROnPlateau):
            self._scheduler.step(self.last_finite_loss)
        elif self._scheduler is not None:
            self._scheduler.step()

    def _parameters(self) -> list[Tensor]:
        return [parameter for parameter in held_by(self._optimizers) if parameter.requires_grad]

    def _detached(self, loss_and_gradients: Callable[[], Tensor]) -> Tensor:
        try:
            return loss_and_gradients().detach()
        except RuntimeError as error:
            # GPyTorch notices NaN in its Cholesky factorisation, before there is a loss to look at.
            if type(error).__name__ != "NanError":
                raise
        raise self._rolled_back("the covariance matrix became NaN")

    @torch.no_grad()
    def _roll_back(self) -> None:
        for parameter, saved in self._saved:
            parameter.copy_(saved)

    def _rolled_back(self, cause: str) -> NotFinite:
        self._roll_back()
        return NotFinite(cause)


def held_by(optimizers: Iterable[Optimizer]) -> list[Tensor]:
    """List the parameters of the optimisers, each once."""
    return list({id(p): p for each in optimizers for group in each.param_groups for p in group["params"]}.values())


@torch.no_grad()
def clamp_(bounds: Iterable[tuple[Tensor, Bound, Bound]]) -> None:
    """Move each parameter inside its lower and upper bound."""
    for parameter, lower, upper in bounds:
        if lower is not None:
            parameter.clamp_(min=lower)
        if upper is not None:
            parameter.clamp_(max=upper)


def _needs_closure(optimizer: Optimizer) -> bool:
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    return closure is not None and closure.default is inspect.Parameter.empty


def _stayed_finite(pairs: list[tuple[Tensor, Tensor]]) -> bool:
    """Compare parameters with their earlier values. One may be infinite on purpose, as a masked logit is."""
    if not pairs:
        return True
    # One sum needs no temporaries and one wait for the device. It can overflow, so a failure is looked at again.
    total = torch.stack([now.detach().sum().to(pairs[0][0].device) for now, _ in pairs]).sum()
    return bool(total.isfinite()) or all(bool((now.isfinite() | ~before.isfinite()).all()) for now, before in pairs)


def backward_where_needed(pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
    """Send each gradient back through its tensor, in one pass. With frozen parameters, some have no graph."""
    if wanted := [(tensor, gradient) for tensor, gradient in pairs if tensor.requires_grad]:
        torch.autograd.backward([tensor for tensor, _ in wanted], [gradient for _, gradient in wanted])
