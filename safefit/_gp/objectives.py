"""The loss of an MLL and its gradients, for any optimiser."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from safefit._gp.models import is_botorch, likelihood_arguments
from safefit._gp.team import Team
from safefit._gp.turns import own_turn
from safefit._memory.backoff import with_backoff
from safefit._memory.plan import Plan
from safefit._memory.run import Run

T = TypeVar("T")


class Objective:
    """Evaluates the loss inside the run's budget. No graph outlives an evaluation.

    Under a process group, what `backward` gives is right as a mean over the ranks.
    """

    def __init__(self, mll: Any, run: Run, team: Team) -> None:
        self.mll, self.run, self.team = mll, run, team
        self._parameters: list[Tensor] = list(mll.parameters())
        self._kernels = [module for module in mll.modules() if isinstance(module, Kernel)]

    @property
    def strategy(self) -> str:
        return self.plan().strategy

    @property
    def noisy(self) -> bool:
        """Whether the loss and the gradient are estimates, which need not agree with each other."""
        return False

    def evaluate(self, **kwargs: Any) -> Tensor:
        """The detached loss, one for each model of a batch. The gradients of its sum are left in `.grad`."""
        return self.guarded(lambda: self.averaged(self.backward(1.0, kwargs).detach()))

    def include(self, parameters: Sequence[Tensor]) -> None:
        """Treat these as the MLL's own. The loss may depend on a module that the model does not register."""
        known = set(map(id, self._parameters))
        self._parameters += {
            id(parameter): parameter for parameter in parameters if id(parameter) not in known
        }.values()

    def averaged(self, loss: Tensor) -> Tensor:
        return self.team.averaged(loss, self._parameters)

    def guarded(self, work: Callable[[], T]) -> T:
        """Run `work` from empty gradients, and again with less if memory runs out."""

        def attempt() -> T:
            for parameter in self._parameters:
                parameter.grad = None
            active_dims = [kernel.active_dims for kernel in self._kernels]
            try:
                with own_turn(self.team.size), torch.enable_grad(), self.team.recovering_together():
                    return work()
            except BaseException:
                # GPyTorch unsets active_dims while it evaluates a kernel, and does not put it back after an error.
                for kernel, dims in zip(self._kernels, active_dims, strict=True):
                    kernel.active_dims = dims
                raise

        return with_backoff(attempt, own_turn(self.team.size)(self.shrink), self.run.pool)

    def backward(self, weight: float, kwargs: dict[str, Any]) -> Tensor:
        """The losses. The gradients of `weight` times their sum are added to `.grad`."""
        raise NotImplementedError

    def plan(self) -> Plan:
        raise NotImplementedError

    def shrink(self) -> None:
        """Plan the next evaluation with less memory than the one that ran out, or raise MemoryBudgetError."""
        raise NotImplementedError

    def next_batch(self) -> None:
        """Move on to the data of the next step."""

    def follow_model(self) -> None:
        """Called when the model's dtype has changed."""

    def close(self) -> None:
        """Drop whatever is kept between evaluations."""


class UpstreamObjective(Objective):
    """Upstream's own forward and backward pass. It is used as it is for a loss that safefit cannot see into."""

    def __init__(self, mll: Any, run: Run, team: Team) -> None:
        super().__init__(mll, run, team)
        self._forward = _forward_of(mll)

    def backward(self, weight: float, kwargs: dict[str, Any]) -> Tensor:
        loss = self._forward(**kwargs)
        (loss.sum() if weight == 1 else weight * loss.sum()).backward()
        return loss

    def plan(self) -> Plan:
        details = "the model computes its own loss, so its memory is not known"
        return Plan("upstream's closure", details, self.run.pool.name, 0, self.run.budget or 0)

    def shrink(self) -> None:
        raise self.run.ran_out("The model computes its own loss, which cannot be made leaner. Fit fewer rows.")


class MeanOfParts(Objective):
    """The loss of a list of models, which are evaluated one after another so that they share the budget."""

    def __init__(self, mll: Any, run: Run, team: Team, parts: Sequence[Objective]) -> None:
        super().__init__(mll, run, team)
        self._parts = parts
        self._current = parts[0]
        self.include([parameter for part in parts for parameter in part._parameters])

    @property
    def noisy(self) -> bool:
        return any(part.noisy for part in self._parts)

    def backward(self, weight: float, kwargs: dict[str, Any]) -> Tensor:
        losses = []
        for part in self._parts:
            self._current = part
            losses.append(part.backward(weight / len(self._parts), kwargs).detach().sum())
        return torch.stack(losses).mean()

    def plan(self) -> Plan:
        return max((part.plan() for part in self._parts), key=lambda plan: (len(plan.fallbacks), plan.estimated_bytes))

    def next_batch(self) -> None:
        for part in self._parts:
            part.next_batch()

    def shrink(self) -> None:
        self._parts[min(self.team.gather(self._parts.index(self._current)))].shrink()


def _forward_of(mll: Any) -> Callable[..., Tensor]:
    model = mll.model
    if hasattr(mll, "compute_custom_loss"):
        return mll.compute_custom_loss
    if hasattr(model, "compute_custom_loss"):
        return lambda **kwargs: model.compute_custom_loss(mll=mll, **kwargs)
    if is_botorch(model):
        from botorch.optim.closures import get_loss_closure

        return get_loss_closure(mll)

    def forward(**kwargs: Any) -> Tensor:
        return -mll(model(*model.train_inputs), model.train_targets, *likelihood_arguments(model), **kwargs)

    return forward
