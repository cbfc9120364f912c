"""One attempt at a fit by a torch optimiser."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.optim import Adam, Optimizer

from safefit._gp.batches import Batches
from safefit._gp.closures import WatchedClosure
from safefit._gp.job import Job
from safefit._gp.models import bounds_of, is_botorch
from safefit._gp.questions import LIMITS
from safefit._gp.variational.plateau import Plateau
from safefit._gp.variational.stochastic import ScaledOptimizer
from safefit._tensors.minimize import Bounds, Callback, minimize
from safefit._tensors.state import OptimizerState

_DEFAULT: Any = object()


class Stepping:
    """`run` takes the settings of BoTorch's `fit_gpytorch_mll_torch`.

    Attributes:
        taken_before: Steps that a checkpoint had already taken. The result counts them too.
    """

    def __init__(self, job: Job, mll: Any, closure: WatchedClosure, batches: Batches | None) -> None:
        self.name, self.taken_before = "torch optimiser", 0
        self._job, self._mll, self._closure, self._batches = job, mll, closure, batches

    def run(
        self,
        parameters: dict[str, Tensor] | None = None,
        bounds: Bounds | None = None,
        step_limit: int | None = None,
        stopping_criterion: Any = _DEFAULT,
        optimizer: Any = None,
        scheduler: Any = None,
        callback: Callback | None = None,
        timeout_sec: float | None = None,
    ) -> Any:
        closure, mll = self._closure, self._mll
        # Without a loader, a BoTorch model follows upstream's path exactly.
        as_upstream = self._batches is None and is_botorch(mll.model)
        decay = None
        if optimizer is None and as_upstream:
            optimizer = Adam
        elif optimizer is None:
            optimizer = ScaledOptimizer(mll, closure.parameters)
            decay = optimizer.slow_down if scheduler is None else None
            self.name = optimizer.name
        if stopping_criterion is _DEFAULT or type(stopping_criterion).__name__ == "_DefaultType":
            if as_upstream:
                from botorch.optim.stopping import ExpMAStoppingCriterion

                stopping_criterion = ExpMAStoppingCriterion()
            else:
                stopping_criterion = Plateau(self._batches, decay, may_stop=step_limit is None)
        result = minimize(
            closure,
            closure.parameters,
            {**bounds_of(mll), **(bounds or {})},
            callback,
            optimizer,
            scheduler,
            step_limit,
            timeout_sec,
            stopping_criterion,
            same_batch_closure=closure.on_same_batch,
            numbering=functools.partial(self._numbered, step_limit),
        )
        result.step = max(result.step, self.taken_before)
        if isinstance(stopping_criterion, Plateau) and stopping_criterion.verdict:
            result.message = stopping_criterion.verdict
            result.status = type(result.status).SUCCESS
        return result

    def _numbered(self, step_limit: int | None, optimizer: Optimizer, scheduler: Any, criterion: Any) -> Iterator[int]:
        """The numbers of the steps to take. Between two of them, the state is one that a checkpoint can hold."""
        keeper, name = self._job.keeper, f"steps of {self._job.name_of(self._mll)}"
        kinds = [type(part).__name__ for part in (optimizer, scheduler, criterion)] + list(self._closure.parameters)
        state = OptimizerState(optimizer)
        saved, changes = keeper.recall(name), self._job.changes
        is_resumable = saved is not None and (saved["kinds"][0], saved["kinds"][3:]) == (kinds[0], kinds[3:])
        # Where the saved steps would leave none for a new question, it gets `step_limit` of its own.
        if saved and is_resumable and not (changes and step_limit is not None and saved["taken"] >= step_limit):
            self.taken_before = saved["taken"]
            same_schedule = saved["kinds"][1] == kinds[1] and "scheduler" not in changes
            same_rule = saved["kinds"][2] == kinds[2] and changes <= LIMITS
            # A rate that a schedule or the default rule has lowered means nothing without that one's own state.
            rate_stands = same_schedule and (same_rule or not isinstance(optimizer, ScaledOptimizer))
            state.restore(saved["optimizer"], with_settings=rate_stands)
            if same_schedule:
                _restore(scheduler, saved["scheduler"])
            if same_rule:
                values = saved["criterion"].items()
                _restore(criterion, {k: v.to(self._job.device) if isinstance(v, Tensor) else v for k, v in values})
        taken = self.taken_before

        def describe() -> dict[str, Any]:
            parts = {"optimizer": state.saved(), "scheduler": _state_of(scheduler), "criterion": _state_of(criterion)}
            return {"kinds": kinds, "taken": taken} | parts

        keeper.track(name, describe)
        for step in itertools.count(taken + 1):
            yield step
            taken = step
            keeper.offer()


def _state_of(part: Any) -> dict[str, Any]:
    """BoTorch's stopping rules have no `state_dict`."""
    return part.state_dict() if hasattr(part, "state_dict") else dict(getattr(part, "__dict__", {}))


def _restore(part: Any, saved: dict[str, Any]) -> None:
    if hasattr(part, "load_state_dict"):
        part.load_state_dict(saved)
    elif saved:
        vars(part).update(saved)
