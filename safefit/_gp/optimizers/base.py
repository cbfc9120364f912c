"""What an optimiser is given, and what it gives back."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from safefit._gp.arguments import Request
from safefit._gp.training import Training
from safefit._gp.upstream.view import ModelView
from safefit._torch.minimize import Bounds


class Problem:
    """The fit of one GP, or of a list that is fitted as a whole.

    Attributes:
        objective: None if the user's closure computes the loss.
        settings: The user's `optimizer_kwargs`.
        changes: The labels in which this question differs from that of the checkpoint.
        ruled_out: The kinds of optimiser that have given way, and are not to be tried again.
    """

    def __init__(self, view: ModelView, training: Training, request: Request, changes: frozenset[str]) -> None:
        self.view, self.training, self.request, self.changes = view, training, request, changes
        self.run, self.ranks, self.checkpointer = training.run, training.ranks, training.checkpointer
        self.ruled_out: set[type] = set()
        self.objective = training.objectives.get(view)
        self.settings = {name: value for name, value in request.settings.items() if name != "closure_kwargs"}
        self.closure_kwargs = (request.closure_kwargs or {}) | (request.settings.get("closure_kwargs") or {})

    @property
    def parameters(self) -> dict[str, Tensor]:
        return self.settings.get("parameters") or self.view.trainable()

    @property
    def bounds(self) -> Bounds:
        """The model's own, and the user's over them."""
        return {**self.view.bounds(), **(self.settings.get("bounds") or {})}

    @property
    def is_estimate(self) -> bool:
        return self.objective is not None and self.objective.is_estimate

    def settings_besides_the_search_space(self) -> dict[str, Any]:
        return {name: value for name, value in self.settings.items() if name not in ("parameters", "bounds")}


class Outcome(NamedTuple):
    """How an optimiser ended.

    Attributes:
        result: BoTorch's `OptimizationResult`, or whatever a routine of the user's returns.
        resumed_steps: How many of the result's steps a checkpoint had already taken.
    """

    result: Any
    resumed_steps: int = 0


class GiveWay(Exception):
    """Raised by an optimiser that cannot go on. The next one that applies starts from where it left the model."""


class Optimizer(Protocol):
    """A way of minimising the loss. One is made for each attempt.

    Attributes:
        name: For the report.
        accepts: The `optimizer_kwargs` that it takes, or None for any.
        loss: For the report, how it computes the loss if that is not by the problem's objective.
        needs_restarts: False for one that gives way where others fail. It is tried before BoTorch's loop of attempts.
        needs_autograd: False for one that can do without `Training.prepare`.
    """

    name: str
    accepts: tuple[str, ...] | None
    loss: str = ""
    needs_restarts: bool = True
    needs_autograd: bool = True

    def applies(self, problem: Problem) -> bool:
        """Tell whether it is right for the problem. Under a process group, all ranks must get the same answer."""

    def run(self, problem: Problem) -> Outcome:
        """Minimise in place, calling the checkpointer's `save_if_due` wherever a fit could go on from."""

    def state_dict(self) -> Mapping[str, object]:
        """Return what it needs to go on, besides the model. One that has any has the checkpointer `track` this."""
        return {}
