"""What a fit owes its caller while it takes steps: progress, callbacks, checkpoints and the time limit."""

import math
import time
from collections.abc import Callable

from safefit._gp.exact.objective import ExactObjective
from safefit._gp.optimizers.base import Outcome, Problem
from safefit._gp.optimizers.newton.trust_region import Array, TrustRegion
from safefit._torch.results import OptimizationResult, OptimizationStatus, make_result

NAME = "trust-region Newton"
SETTINGS = ("parameters", "bounds", "callback", "timeout_sec")
# With more, as in a deep kernel, the matrix of second derivatives costs more than it saves.
MOST_COORDINATES = 256


def is_left_to_safefit(problem: Problem) -> bool:
    """Tell the fit of an exact GP for which the user has chosen no optimiser, method or options."""
    is_default = (
        problem.request.routine is None and not problem.closure_kwargs and problem.settings.keys() <= {*SETTINGS}
    )
    return is_default and isinstance(problem.objective, ExactObjective)


class Search:
    """Follows the descents of one fit, which share its count of steps and its time limit.

    Attributes:
        stopped_by: Why no more descents should begin, or "" while they may.
    """

    def __init__(self, problem: Problem) -> None:
        self._problem, self._started = problem, time.monotonic()
        self._callback, self._timeout = problem.settings.get("callback"), problem.settings.get("timeout_sec")
        self._is_watched = self._callback is not None or problem.checkpointer.is_on
        self.steps, self.stopped_by = 0, ""

    def follow(
        self,
        descent: TrustRegion,
        write: Callable[[Array], object],
        to_beat: float = math.inf,
        shown: Callable[[float], float] = float,
    ) -> None:
        """Run a descent to its end, or until the fit is stopped. The model is written only if something looks at it.

        Args:
            write: Puts the model at a point.
            to_beat: The loss of an earlier descent. Points that are no better are not shown or saved.
            shown: Turns the descent's loss into that of the whole fit.
        """
        for _ in descent.steps():
            if (is_shown := descent.loss < to_beat) and self._is_watched:
                descent.settle()
            self._agree_on(self._show(descent.point, shown(descent.loss), write) if is_shown else "")
            if self.stopped_by:
                return

    def adopt(self, point: Array, loss: float, write: Callable[[Array], object]) -> None:
        """Count the end of a descent that was not shown as one step."""
        self._agree_on(self._show(point, loss, write) or self.stopped_by)

    def _show(self, point: Array, loss: float, write: Callable[[Array], object]) -> str:
        self.steps += 1
        self._problem.run.advance(float(loss))
        if not self._is_watched:
            return ""
        write(point)
        self._problem.checkpointer.save_if_due()
        return self._call_back(float(loss))

    def _agree_on(self, reason: str) -> None:
        """Stop all ranks if one has a reason to, or is out of time."""
        if self._timeout is not None and self._seconds() > self._timeout:
            reason = f"the time limit of {self._timeout} seconds was reached"
        self.stopped_by = max(self._problem.ranks.all_gather(reason))

    def outcome(self, loss: float, has_converged: bool = True) -> Outcome:
        stalled = "" if has_converged else "no step could lower the loss further"
        reason = self.stopped_by or stalled
        status = OptimizationStatus.STOPPED if reason else OptimizationStatus.SUCCESS
        # No user sees it, and importing BoTorch's class for it would take longer than the first fit.
        return Outcome(
            OptimizationResult(self.steps, loss, status, self._seconds(), reason or "the loss stopped falling")
        )

    def _call_back(self, loss: float) -> str:
        if self._callback is not None:
            result = make_result(self.steps, loss, OptimizationStatus.RUNNING, self._seconds())
            try:
                self._callback(self._problem.parameters, result)
            except StopIteration:  # SciPy's way for a callback to end a search.
                return "the callback raised StopIteration"
        return ""

    def _seconds(self) -> float:
        return time.monotonic() - self._started
