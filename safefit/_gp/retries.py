"""What happens when an attempt at a fit goes wrong. Errors leave the model as it was; Ctrl-C keeps the progress."""

import contextlib
import itertools
import math
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from linear_operator.utils.errors import NanError, NotPSDError
from torch import Tensor

from safefit._gp.arguments import Request
from safefit._gp.job import Job
from safefit._gp.models import is_botorch, whole_of
from safefit._gp.own_routines import fit_by_botorchs_retries
from safefit._gp.routines import Routine
from safefit._gp.team import Team
from safefit._memory.errors import warn
from safefit._tensors.results import OptimizationStatus
from safefit._tensors.state import restore, snapshot


def fit_with_retries(job: Job, mll: Any, routine: Routine, request: Request) -> Any:
    """BoTorch's restarts from the priors; then float64; then the best point at which a line search stalled."""
    if request.closure is not None or not job.can_widen(mll):
        return _Attempts(job, mll, routine, request).run(accept_stalled=True)
    attempts = _Attempts(job, mll, routine, request)
    try:
        return attempts.run(accept_stalled=False)
    except Exception as error:
        if not (isinstance(error, NotPSDError) or (_all_attempts_failed(error) and attempts.broke_down)):
            raise
    try:
        job.widen(mll)
        return _Attempts(job, mll, routine, request).run(accept_stalled=True)
    except Exception:
        job.convert(mll, torch.float64, torch.float32)
        raise


class _Attempts:
    def __init__(self, job: Job, mll: Any, routine: Routine, request: Request) -> None:
        self._job, self._mll, self._routine, self._request = job, mll, routine, request
        self._worth_keeping: dict[str, Tensor] = {}
        self._stalled_loss = math.inf
        self.broke_down = False  # BoTorch also gives up over warnings that more precision would not help with.
        self._whole = whole_of(mll, *job.networks)

    def run(self, accept_stalled: bool) -> Any:
        mll = self._mll
        try:
            if not is_botorch(mll.model):
                with _rolled_back_on_error(self._whole):
                    self._attempt(mll)
            else:  # BoTorch rolls the MLL back itself.
                with _rolled_back_on_error(torch.nn.ModuleList(self._job.networks)):
                    return fit_by_botorchs_retries(mll, optimizer=self._attempt, **self._request.retry_options)
        except KeyboardInterrupt:
            restore(self._whole, self._worth_keeping)
            self._job.keeper.save_alone()
            mll.eval()
            raise
        except Exception as error:
            if not (accept_stalled and _all_attempts_failed(error) and self._worth_keeping):
                raise
            restore(self._whole, self._worth_keeping)
            self._job.run.loss = self._stalled_loss
            self._job.run.end("stopped", "the line search could not lower the loss further")
            self._job.run.fall_back(
                "No attempt converged: each line search stalled on rounding errors. The best point found was kept. "
                "Standardising the targets or allowing more noise usually helps."
            )
        return mll.eval()

    def _attempt(self, mll: Any, closure: None = None) -> Any:
        try:
            with _reasons_to_retry_shared(self._job.team):
                result = self._routine(mll)
        except (NotPSDError, NanError):
            self.broke_down = True
            raise
        except KeyboardInterrupt:
            if self._routine.closure is not None:
                self._routine.closure.return_to_best()
            self._worth_keeping = snapshot(self._whole)
            raise
        self.broke_down |= getattr(result, "status", None) == OptimizationStatus.FAILURE
        if str(getattr(result, "message", "")).startswith("ABNORMAL") and result.fval < self._stalled_loss:
            self._worth_keeping, self._stalled_loss = snapshot(self._whole), float(result.fval)
        return result


@contextlib.contextmanager
def _rolled_back_on_error(module: torch.nn.Module) -> Iterator[None]:
    before = snapshot(module)
    try:
        yield
    except Exception:
        restore(module, before)
        raise


@contextlib.contextmanager
def _reasons_to_retry_shared(team: Team) -> Iterator[None]:
    """BoTorch restarts a fit after an OptimizationWarning, so every rank has to give those of all."""
    home = sys.modules.get("botorch.exceptions.warnings")
    if team.size == 1 or home is None:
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
    for text in dict.fromkeys(itertools.chain(*team.gather(own))):
        warn(text, home.OptimizationWarning)


def _all_attempts_failed(error: Exception) -> bool:
    return type(error).__name__ == "ModelFittingError"
