"""Objectives in the forms that BoTorch's optimisers take."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from safefit._gp.objectives import Objective
from safefit._memory.run import Run


class BecameNoisy(Exception):
    """After running out of memory, the loss is an estimate. A line search that took it to be exact must start anew."""


class WatchedClosure:
    """A closure that reports each loss, and can remember where the lowest was.

    A line search is nearly always at a trial point, which may be a very bad one, so an interrupted search has to go
    back to the best.

    Attributes:
        when_worth_keeping: Called after an evaluation at parameters that a fit could go on from.
    """

    def __init__(
        self,
        source: Objective | Callable[..., Any],
        parameters: dict[str, Tensor],
        kwargs: dict[str, Any],
        run: Run,
        remember_best: bool,
    ) -> None:
        self.parameters = parameters
        self._source = source
        self._kwargs = kwargs
        self._run = run
        self._best_loss = math.inf if remember_best else -math.inf
        self._best: list[Tensor] = []
        self._remembers_best = remember_best
        self.needs_exact_loss = False
        self.when_worth_keeping: Callable[[], object] = bool

    def __call__(self, **kwargs: Any) -> tuple[Tensor, Any]:
        if isinstance(self._source, Objective):
            self._source.next_batch()
        return self.on_same_batch(**kwargs)

    def on_same_batch(self, **kwargs: Any) -> tuple[Tensor, Any]:
        if isinstance(self._source, Objective):
            loss, gradients = self.losses(**kwargs).sum(), self._gradients()
        else:
            loss, gradients = self._source(**self._kwargs, **kwargs)
            self._note(loss := loss.detach())
        return loss, gradients

    def losses(self, **kwargs: Any) -> Tensor:
        assert isinstance(self._source, Objective)
        losses = self._source.evaluate(**self._kwargs, **kwargs)
        if self.needs_exact_loss and self._source.noisy:
            raise BecameNoisy
        self._note(losses.sum())
        return losses

    @torch.no_grad()
    def return_to_best(self) -> None:
        for parameter, best in zip(self.parameters.values(), self._best, strict=False):
            parameter.copy_(best)

    @contextlib.contextmanager
    def as_custom_loss_of(self, mll: Any) -> Iterator[None]:
        """Make this the loss that BoTorch builds its own closures from.

        Passing a closure would be simpler, but BoTorch then stops fitting the models of a batch independently.
        """

        def compute_custom_loss(**kwargs: Any) -> Tensor:
            before = self._gradients()
            with torch.enable_grad():
                losses, gradients = self.losses(**kwargs), self._gradients()
            for parameter, gradient in zip(self.parameters.values(), before, strict=True):
                parameter.grad = gradient
            return _KnownGradients.apply(losses, gradients, *self.parameters.values())

        vars(mll)["compute_custom_loss"] = compute_custom_loss
        try:
            yield
        finally:
            del vars(mll)["compute_custom_loss"]

    def _gradients(self) -> tuple[Tensor | None, ...]:
        return tuple(parameter.grad for parameter in self.parameters.values())

    def _note(self, loss: Tensor) -> None:
        self._run.advance(value := loss.item())
        if is_best := value < self._best_loss:
            self._best_loss = value
            self._best = [parameter.detach().clone() for parameter in self.parameters.values()]
        if is_best or (not self._remembers_best and math.isfinite(value)):
            self.when_worth_keeping()


class _KnownGradients(torch.autograd.Function):
    """Losses whose sum has already been differentiated."""

    @staticmethod
    def forward(ctx: Any, losses: Tensor, gradients: tuple[Tensor | None, ...], *parameters: Tensor) -> Tensor:
        ctx.gradients = gradients
        return losses.clone()

    @staticmethod
    def backward(ctx: Any, *weights: Tensor) -> Any:
        weight = weights[0].reshape(-1)[0]
        if not bool((weights[0] == weight).all()):
            raise RuntimeError("safefit differentiates only the sum of a batch's losses. Pass your own closure=.")
        return None, None, *(None if gradient is None else weight * gradient for gradient in ctx.gradients)
