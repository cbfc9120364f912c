"""What happens when an attempt at a fit goes wrong. Errors leave the model as it was; Ctrl-C keeps the progress."""

import contextlib
import itertools
import math
import sys
import warnings
from collections.abc import Iterator

import torch
from linear_operator.utils.errors import NanError, NotPSDError
from torch.nn import ModuleList

from safefit._core.errors import warn
from safefit._gp.arguments import check_settings
from safefit._gp.optimizers.base import GiveWay, Problem
from safefit._gp.optimizers.best import BestPoint
from safefit._gp.optimizers.select import applicable, optimize
from safefit._gp.upstream.fitting import fit_with_restarts
from safefit._torch.distributed import Ranks
from safefit._torch.results import OptimizationStatus
from safefit._torch.state import restore, snapshot


def fit_with_retries(problem: Problem) -> None:
    """Fit, with BoTorch's restarts from the priors; then in float64; then keep the best stalled attempt."""
    if _fit_without_restarts(problem):
        return
    problem.training.prepare()
    optimizer, view, attempts = next(applicable(problem)), problem.view, _Attempts(problem)
    check_settings(problem.settings, optimizer.accepts, optimizer.name)
    may_upcast = problem.objective is not None and view.can_upcast
    try:
        return attempts.run(accept_stalled=not may_upcast)
    except Exception as error:
        if not (may_upcast and attempts.broke_down and (isinstance(error, NotPSDError) or _all_failed(error))):
            raise
    try:
        problem.training.upcast(view)
        problem.ruled_out.clear()
        _Attempts(problem).run(accept_stalled=True)
    except Exception:
        problem.training.convert(view, torch.float64, torch.float32)
        raise


def _fit_without_restarts(problem: Problem) -> bool:
    """Try the optimisers that look after the model themselves. A small fit would notice the time of BoTorch's loop."""
    # A callback may ask for a restart, with an OptimizationWarning.
    if problem.ranks.size > 1 or problem.request.retry_options or problem.settings.get("callback"):
        return False
    for optimizer in itertools.takewhile(lambda each: not each.needs_restarts, applicable(problem)):
        try:
            optimize(problem, optimizer)
            return True
        except GiveWay:
            problem.ruled_out.add(type(optimizer))
        except KeyboardInterrupt:
            problem.checkpointer.save_after_interrupt()
            problem.view.modules().eval()
            raise
    return False


class _Attempts:
    """The attempts in one precision.

    Attributes:
        broke_down: Whether one failed numerically. BoTorch also gives up over warnings that say nothing of the kind.
    """

    def __init__(self, problem: Problem) -> None:
        self._problem, self.broke_down, modules = problem, False, problem.view.modules()
        self._kept = BestPoint(lambda: snapshot(modules), lambda state: restore(modules, state))

    def run(self, accept_stalled: bool) -> None:
        view, run = self._problem.view, self._problem.run
        # BoTorch rolls its own MLL back.
        guarded = ModuleList(filter(None, [view.network])) if view.is_botorch else view.modules()
        before = snapshot(guarded)
        try:
            if view.is_botorch:
                fit_with_restarts(view.mll, optimizer=self._attempt, **self._problem.request.retry_options)
            else:
                self._attempt()
        except KeyboardInterrupt:
            self._kept.restore()
            self._problem.checkpointer.save_after_interrupt()
            view.modules().eval()
            raise
        except Exception as error:
            if not (accept_stalled and _all_failed(error) and self._kept.point):
                restore(guarded, before)
                raise
            self._kept.restore()
            run.loss = self._kept.loss
            run.end("stopped", "the line search could not lower the loss further")
            run.fall_back(
                "No attempt converged: each line search stalled on rounding errors. The best point found was kept. "
                "Standardising the targets or allowing more noise usually helps."
            )

    def _attempt(self, *_: object, **__: object) -> object:
        try:
            with _reasons_to_retry_shared(self._problem.ranks):
                result = optimize(self._problem)
        except (NotPSDError, NanError):
            self.broke_down = True
            raise
        except KeyboardInterrupt:
            self._kept.offer(-math.inf)  # BoTorch is about to roll it back.
            raise
        self.broke_down |= getattr(result, "status", None) == OptimizationStatus.FAILURE
        if str(getattr(result, "message", "")).startswith("ABNORMAL"):
            self._kept.offer(self._problem.run.loss or 0.0)
        return result


@contextlib.contextmanager
def _reasons_to_retry_shared(ranks: Ranks) -> Iterator[None]:
    """Give every rank the OptimizationWarnings of all, as BoTorch restarts a fit after one."""
    home = sys.modules.get("botorch.exceptions.warnings")
    if ranks.size == 1 or home is None:
        yield
        return
    given: list[warnings.WarningMessage] = []
    try:
        with warnings.catch_warnings(record=True) as given:
            yield
    finally:
        for each in given:
            if not issubclass(each.category, home.OptimizationWarning):
                warnings.warn_explicit(each.message, each.category, each.filename, each.lineno)
    own = [str(each.message) for each in given if issubclass(each.category, home.OptimizationWarning)]
    for text in dict.fromkeys(itertools.chain(*ranks.all_gather(own))):
        warn(text, home.OptimizationWarning)


def _all_failed(error: Exception) -> bool:
    return type(error).__name__ == "ModelFittingError"
