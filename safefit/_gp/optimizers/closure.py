"""A problem's loss, in the forms that BoTorch's optimisers take."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from safefit._gp.optimizers.base import GiveWay, Problem
from safefit._torch.solves import chunked_solves


class Closure:
    """Returns the loss and the gradients of `parameters`, and counts each evaluation in the report.

    Args:
        on_loss: Called with each loss.
        needs_exact_loss: Whether to give way if the loss becomes an estimate, after running out of memory.
    """

    def __init__(
        self, problem: Problem, on_loss: Callable[[float], object] = bool, needs_exact_loss: bool = False
    ) -> None:
        self.parameters = problem.parameters
        self._problem, self._on_loss, self._needs_exact_loss = problem, on_loss, needs_exact_loss

    def __call__(self, **kwargs: object) -> tuple[Tensor, Sequence[Tensor | None]]:
        if self._problem.objective is not None:
            self._problem.objective.next_batch()
        return self.on_same_batch(**kwargs)

    def on_same_batch(self, **kwargs: object) -> tuple[Tensor, Sequence[Tensor | None]]:
        losses, gradients = self._evaluate(kwargs)
        return losses.sum(), gradients

    @contextlib.contextmanager
    def as_custom_loss(self) -> Iterator[None]:
        """Make this the loss that BoTorch builds its own closures from.

        Passing a closure would be simpler, but BoTorch then stops fitting the models of a batch independently.
        """

        def compute_custom_loss(**kwargs: object) -> Tensor:
            before = self._gradients()
            losses, gradients = self._evaluate(kwargs)
            for parameter, gradient in zip(self.parameters.values(), before, strict=True):
                parameter.grad = gradient
            return _KnownGradients.apply(losses, gradients, *self.parameters.values())

        vars(self._problem.view.mll)["compute_custom_loss"] = compute_custom_loss
        try:
            yield
        finally:
            del vars(self._problem.view.mll)["compute_custom_loss"]

    def _evaluate(self, kwargs: dict[str, object]) -> tuple[Tensor, Sequence[Tensor | None]]:
        problem, users = self._problem, self._problem.request.closure
        if problem.objective is not None:
            losses, gradients = problem.objective.evaluate(problem.closure_kwargs | kwargs), self._gradients()
        else:
            assert users is not None
            with chunked_solves(problem.view.device.type != "cpu"):
                losses, gradients = users(**problem.closure_kwargs | kwargs)
        if self._needs_exact_loss and problem.is_estimate:
            raise GiveWay
        problem.run.advance(loss := losses.sum().item())
        self._on_loss(loss)
        return losses.detach(), gradients

    def _gradients(self) -> tuple[Tensor | None, ...]:
        return tuple(parameter.grad for parameter in self.parameters.values())


class _KnownGradients(torch.autograd.Function):
    """Losses whose sum has already been differentiated."""

    @staticmethod
    def forward(ctx: Any, losses: Tensor, gradients: Sequence[Tensor | None], *parameters: Tensor) -> Tensor:
        ctx.gradients = gradients
        return losses.clone()

    @staticmethod
    def backward(ctx: Any, *weights: Tensor) -> Any:
        weight = weights[0].reshape(-1)[0]
        if not bool((weights[0] == weight).all()):
            raise RuntimeError("safefit differentiates only the sum of a batch's losses. Pass your own closure=.")
        return None, None, *(None if gradient is None else weight * gradient for gradient in ctx.gradients)
