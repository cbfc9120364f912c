"""The loss of an MLL and its gradients, for any optimiser."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar

import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from safefit._core.backoff import with_backoff
from safefit._core.reporting.plan import Plan
from safefit._core.run import Run
from safefit._gp.loaders.batches import Batches
from safefit._gp.upstream.models import likelihood_arguments
from safefit._gp.upstream.threads import evaluation_lock
from safefit._gp.upstream.view import ModelView
from safefit._torch.distributed import Ranks
from safefit._torch.solves import SolveGuard

T = TypeVar("T")


class Objective:
    """Evaluates the loss inside the run's budget. No graph outlives an evaluation.

    Under a process group, what `backward` gives is right as a mean over the ranks.

    Attributes:
        batches: What reads its loader, if it has one.
    """

    batches: Batches | None = None

    def __init__(self, view: ModelView, run: Run, ranks: Ranks) -> None:
        self.view, self.mll, self.run, self.ranks, self.budget = view, view.mll, run, ranks, run.budget or 0
        self._parameters: list[Tensor] = list(view.modules().parameters())
        self._guard = SolveGuard(view.device)
        self._kernels = [module for module in view.mll.modules() if isinstance(module, Kernel)]

    @property
    def strategy(self) -> str:
        return self.plan().strategy

    @property
    def is_estimate(self) -> bool:
        """Whether the loss and the gradient are estimates, which need not agree with each other."""
        return False

    @property
    def rows_at_once(self) -> int:
        """How large the next evaluation is, where evaluations differ in size."""
        return 0 if self.batches is None else self.batches.step_rows

    def evaluate(self, kwargs: Mapping[str, object], others: Iterable[Tensor] = ()) -> Tensor:
        """Compute the detached loss of each model of a batch, and leave the gradients of their sum in `.grad`.

        Args:
            kwargs: For the MLL.
            others: Further parameters that it may depend on, through a module that the model does not register.
        """
        parameters = [*self._parameters, *others]
        return self.with_backoff(lambda: self.ranks.average(self.backward(1.0, kwargs).detach(), parameters), others)

    def averaged(self, loss: Tensor) -> Tensor:
        """Average a loss and the gradients over the ranks."""
        return self.ranks.average(loss, self._parameters)

    def with_backoff(self, work: Callable[[], T], others: Iterable[Tensor] = (), rows: int | None = None) -> T:
        """Run `work` from empty gradients, and again with less if memory runs out.

        Args:
            rows: How many it takes at once, if that is not `rows_at_once`.
        """
        site = getattr(inspect.unwrap(work), "__code__", object())  # Which work this is, whatever it has captured.

        def attempt() -> T:
            for parameter in (*self._parameters, *others):
                parameter.grad = None
            active_dims = [kernel.active_dims for kernel in self._kernels]
            try:
                with (
                    evaluation_lock(self.ranks.size),
                    torch.enable_grad(),
                    self.ranks.recovering_together(),
                    self._guard.covering(site, self.rows_at_once if rows is None else rows),
                ):
                    return work()
            except BaseException:
                # GPyTorch unsets active_dims while it evaluates a kernel, and does not put it back after an error.
                for kernel, dims in zip(self._kernels, active_dims, strict=True):
                    kernel.active_dims = dims
                raise

        @evaluation_lock(self.ranks.size)
        def shrink() -> None:
            self._guard = SolveGuard(self.view.device)  # Another solver makes other solves.
            self.shrink()

        return with_backoff(attempt, shrink, self.run.pool)

    def backward(self, weight: float, kwargs: Mapping[str, object]) -> Tensor:
        """Compute the losses, and add the gradients of `weight` times their sum to `.grad`."""
        raise NotImplementedError

    def plan(self) -> Plan:
        raise NotImplementedError

    def shrink(self) -> None:
        """Plan the next evaluation with less memory than the one that ran out, or raise MemoryBudgetError."""
        raise NotImplementedError

    def next_batch(self) -> None:
        """Move on to the data of the next step."""

    def refresh(self) -> None:
        """Plan anew, after the model's dtype has changed."""

    def close(self) -> None:
        """Drop whatever is kept between evaluations."""


class UpstreamObjective(Objective):
    """Upstream's own forward and backward pass. It is used as it is for a loss that safefit cannot see into."""

    def __init__(self, view: ModelView, run: Run, ranks: Ranks) -> None:
        super().__init__(view, run, ranks)
        self._forward = loss_function_of(view)

    def backward(self, weight: float, kwargs: Mapping[str, object]) -> Tensor:
        loss = self._forward(**kwargs)
        (loss.sum() if weight == 1 else weight * loss.sum()).backward()
        return loss

    def plan(self) -> Plan:
        details = "the model computes its own loss, so its memory is not known"
        return Plan("upstream's closure", details, self.run.pool.name, 0, self.budget)

    def shrink(self) -> None:
        raise self.run.ran_out("The model computes its own loss, which cannot be made leaner. Fit fewer rows.")


class ListObjective(Objective):
    """The mean loss of a list of models, which are evaluated one after another so that they share the budget."""

    def __init__(self, view: ModelView, run: Run, ranks: Ranks, members: Sequence[Objective]) -> None:
        super().__init__(view, run, ranks)
        self._members, self._current = members, 0

    @property
    def is_estimate(self) -> bool:
        return any(member.is_estimate for member in self._members)

    @property
    def rows_at_once(self) -> int:
        return max(member.rows_at_once for member in self._members)

    def backward(self, weight: float, kwargs: Mapping[str, object]) -> Tensor:
        losses = []
        for index, member in enumerate(self._members):
            self._current = index
            losses.append(member.backward(weight / len(self._members), kwargs).detach().sum())
        return torch.stack(losses).mean()

    def plan(self) -> Plan:
        return max((each.plan() for each in self._members), key=lambda p: (len(p.fallbacks), p.estimated_bytes))

    def next_batch(self) -> None:
        for member in self._members:
            member.next_batch()

    def shrink(self) -> None:
        self._members[min(self.ranks.all_gather(self._current))].shrink()


def loss_function_of(view: ModelView) -> Callable[..., Tensor]:
    mll, model = view.mll, view.model
    if hasattr(mll, "compute_custom_loss"):
        return mll.compute_custom_loss
    if hasattr(model, "compute_custom_loss"):
        return lambda **kwargs: model.compute_custom_loss(mll=mll, **kwargs)
    if view.is_botorch:
        from botorch.optim.closures import get_loss_closure

        return get_loss_closure(mll)
    return lambda **kwargs: (
        -mll(model(*model.train_inputs), model.train_targets, *likelihood_arguments(model), **kwargs)
    )
