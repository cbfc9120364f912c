"""Steps of a torch optimiser: the default for minibatches, and what BoTorch's `fit_gpytorch_mll_torch` asks for."""

from typing import Any

from torch import Tensor
from torch.optim import Adam

from safefit._gp.arguments import TORCH_ONLY_SETTINGS, TORCH_SETTINGS
from safefit._gp.checkpoint import names
from safefit._gp.checkpoint.questions import LIMITS
from safefit._gp.optimizers.base import Optimizer, Outcome, Problem
from safefit._gp.optimizers.closure import Closure
from safefit._gp.optimizers.plateau import Plateau
from safefit._gp.optimizers.scaled_adam import ScaledAdam
from safefit._gp.upstream.models import training_tensors
from safefit._gp.upstream.private import is_default_marker
from safefit._gp.variational.guidance import guided_by_data
from safefit._torch.minimize import Minimizer
from safefit._torch.state import OptimizerState

_STORED_KINDS: dict[type, str] = {ScaledAdam: names.SCALED_ADAM, Plateau: names.PLATEAU}


class Stochastic(Optimizer):
    name, accepts = "torch optimiser", TORCH_SETTINGS

    def applies(self, problem: Problem) -> bool:
        request, view = problem.request, problem.view
        if request.routine is not None:
            return request.method == "torch"
        if any(name in problem.settings for name in TORCH_ONLY_SETTINGS):
            return True
        if view.is_variational and problem.training.loader is None and request.closure is None:
            held = training_tensors(view.model)
            return bool(held) and problem.ranks.sum(len(held[-1])) > request.full_batch_limit
        return view.is_variational

    def run(self, problem: Problem) -> Outcome:
        with guided_by_data(problem.objective, problem.checkpointer, problem.settings):
            self._minimizer = minimizer = self._build(problem)
            self._state, entry = OptimizerState(minimizer.optimizer), names.STEPS.format(problem.view.name)
            parts = minimizer.optimizer, minimizer.scheduler, minimizer.stopping_criterion
            self._kinds = [*(_STORED_KINDS.get(type(p), type(p).__name__) for p in parts), *problem.parameters]
            if (saved := problem.checkpointer.recall(entry)) is not None:
                self._resume(saved, problem)
            problem.checkpointer.track(entry, self.state_dict)
            resumed_steps = minimizer.descent.taken
            result = minimizer.run(after_step=problem.checkpointer.save_if_due)
        if isinstance(rule := minimizer.stopping_criterion, Plateau) and rule.verdict:
            result.message, result.status = rule.verdict, type(result.status).SUCCESS
        return Outcome(result, resumed_steps)

    def state_dict(self) -> dict[str, object]:
        return {
            "kinds": self._kinds,
            "taken": self._minimizer.descent.taken,
            "optimizer": self._state.saved(),
            "scheduler": _state_of(self._minimizer.scheduler),
            "criterion": _state_of(self._minimizer.stopping_criterion),
        }

    def _build(self, problem: Problem) -> Minimizer:
        """Fill in the optimiser and the stopping rule that the user left out."""
        closure, settings = Closure(problem), problem.settings_besides_the_search_space()
        batches = None if problem.objective is None else problem.objective.batches
        # Without a loader, a BoTorch model follows upstream's path exactly.
        as_upstream, decay = batches is None and problem.view.is_botorch, None
        if settings.get("optimizer") is None and as_upstream:
            settings["optimizer"] = Adam
        elif settings.get("optimizer") is None:
            settings["optimizer"] = own = ScaledAdam(problem.view, closure.parameters)
            self.name, decay = own.name, own.slow_down if settings.get("scheduler") is None else None
        if "stopping_criterion" not in settings or is_default_marker(settings["stopping_criterion"]):
            if as_upstream:
                from botorch.optim.stopping import ExpMAStoppingCriterion

                settings["stopping_criterion"] = ExpMAStoppingCriterion()
            else:
                settings["stopping_criterion"] = Plateau(batches, decay, may_stop=settings.get("step_limit") is None)
        return Minimizer(closure, closure.parameters, problem.bounds, same_batch=closure.on_same_batch, **settings)

    def _resume(self, saved: dict[str, Any], problem: Problem) -> None:
        """Take up as much of the saved state as still belongs to the question."""
        minimizer, kinds, changes, limit = self._minimizer, self._kinds, problem.changes, self._minimizer.step_limit
        # Where the saved steps would leave none for a new question, it gets `step_limit` of its own.
        is_used_up = changes and limit is not None and saved["taken"] >= limit
        if is_used_up or (saved["kinds"][0], saved["kinds"][3:]) != (kinds[0], kinds[3:]):
            return
        minimizer.descent.taken = saved["taken"]
        same_schedule = saved["kinds"][1] == kinds[1] and "scheduler" not in changes
        same_rule = saved["kinds"][2] == kinds[2] and changes <= LIMITS
        # A rate that a schedule or the default rule has lowered means nothing without that one's own state.
        rate_stands = same_schedule and (same_rule or not isinstance(minimizer.optimizer, ScaledAdam))
        self._state.restore(saved["optimizer"], with_settings=rate_stands)
        if same_schedule:
            _restore(minimizer.scheduler, saved["scheduler"])
        if same_rule:
            values, device = saved["criterion"].items(), problem.view.device
            _restore(minimizer.stopping_criterion, {k: v.to(device) if isinstance(v, Tensor) else v for k, v in values})


def _state_of(part: object) -> dict[str, object]:
    """Read a scheduler's or a stopping rule's state. BoTorch's rules have no `state_dict`."""
    return part.state_dict() if hasattr(part, "state_dict") else dict(getattr(part, "__dict__", {}))


def _restore(part: object, saved: dict[str, object]) -> None:
    if hasattr(part, "load_state_dict"):
        part.load_state_dict(saved)
    elif saved:
        vars(part).update(saved)
