"""The mechanics of one optimiser step, shared by `torch_minimize`, `train_steps` and the fits."""

import inspect
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

Bound = Tensor | float | None
Loss = Callable[[], Tensor]  # It also leaves the gradients in `.grad`.


class NotFinite(Exception):
    """The loss or the parameters became NaN or infinite. The last good parameters are already back in place."""


class Descent:
    """The stepping of every torch optimiser in safefit. It keeps parameters finite, and inside their bounds.

    Attributes:
        taken: How many steps have been taken.
    """

    def __init__(
        self,
        optimizers: Sequence[Optimizer],
        bounds: Iterable[tuple[Tensor, Bound, Bound]] = (),
        scheduler: LRScheduler | None = None,
    ) -> None:
        self.taken, self.last_finite_loss = 0, math.nan
        # Those that take the gradients as they are go first, before a line search replaces them.
        self._optimizers = sorted(((_needs_closure(each), each) for each in optimizers), key=lambda pair: pair[0])
        self._bounds, self._scheduler = list(bounds), scheduler
        self._saved: list[tuple[Tensor, Tensor]] = []

    def advance(self, loss_of: Loss, same_batch: Loss, stops: Callable[[Tensor], object]) -> bool:
        """Evaluate the loss and take a step, unless `stops` says otherwise of that loss. Return whether it stepped.

        Args:
            same_batch: What a line search calls, as `loss_of` may move on to new data.

        Raises:
            NotFinite: If the loss or the parameters become NaN or infinite.
        """
        if stops(loss := self.evaluate(loss_of)):
            return False
        self._update(loss, same_batch)
        self.taken += 1
        return True

    def evaluate(self, loss_and_gradients: Loss) -> Tensor:
        """Compute the detached loss at the current parameters."""
        loss = self._detached(loss_and_gradients)
        if not math.isfinite(value := loss.item()):
            self._roll_back()
            raise NotFinite(f"the loss became {value}")
        self.last_finite_loss = value
        return loss

    def _update(self, loss: Tensor, loss_and_gradients: Loss) -> None:
        """Step from the point just evaluated. Optimisers such as L-BFGS evaluate further points on the way."""
        self._saved.clear()
        self._saved = [
            (p, p.detach().clone()) for p in held_by(each for _, each in self._optimizers) if p.requires_grad
        ]
        known = [loss]

        def closure() -> Any:
            if known:
                return known.pop()
            clamp_(self._bounds)
            return self._detached(loss_and_gradients)

        try:
            for reevaluates, optimizer in self._optimizers:
                optimizer.step(closure) if reevaluates else optimizer.step()
                known.clear()
            if not _stayed_finite(self._saved):
                raise NotFinite("a step made the parameters NaN or infinite")
        except Exception:
            self._roll_back()  # Some parameters may have moved and others not.
            raise
        clamp_(self._bounds)
        if isinstance(self._scheduler, ReduceLROnPlateau):
            self._scheduler.step(self.last_finite_loss)
        elif self._scheduler is not None:
            self._scheduler.step()

    def _detached(self, loss_and_gradients: Loss) -> Tensor:
        try:
            return loss_and_gradients().detach()
        except RuntimeError as error:
            # GPyTorch notices NaN in its Cholesky factorisation, before there is a loss to look at.
            if type(error).__name__ != "NanError":
                raise
        self._roll_back()
        raise NotFinite("the covariance matrix became NaN")

    @torch.no_grad()
    def _roll_back(self) -> None:
        for parameter, saved in self._saved:
            parameter.copy_(saved)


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
