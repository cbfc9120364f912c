"""Choosing and running the optimiser of one fitting attempt."""

import math
import sys
from collections.abc import Callable, Iterator
from typing import Any

from linear_operator.settings import cholesky_max_tries
from torch import Tensor

from safefit._gp.arguments import Request, check_settings, wants_torch_optimizer
from safefit._gp.closures import BecameNoisy, WatchedClosure
from safefit._gp.coordinates import Coordinates
from safefit._gp.job import Job
from safefit._gp.lbfgs import scaled_minimize, scipy_minimize
from safefit._gp.models import bounds_of, is_botorch, is_variational, trainable, training_tensors
from safefit._gp.own_routines import botorch_takes_custom_losses, has_custom_loss
from safefit._gp.stepping import Stepping
from safefit._gp.team import RankStopped
from safefit._gp.turns import own_turn
from safefit._gp.variational.closed_form import ClosedFormFit
from safefit._gp.variational.guidance import guided_by_data
from safefit._gp.variational.objective import VariationalObjective
from safefit._gp.variational.sparse import as_sparse_gp
from safefit._tensors.minimize import Bounds, Callback
from safefit._tensors.results import OptimizationStatus, make_result

# GPyTorch's own number. Importing BoTorch raises it, until the jitter is a thousand times the least noise.
_FLOAT32_JITTER_TRIES = 3
_NOISY_OPTIONS = {"maxiter": 200, "maxls": 5, "ftol": 2e-5}


class Routine:
    """One attempt at fitting `mll`, in the form that BoTorch's retry loop calls as its `optimizer`."""

    def __init__(self, job: Job, mll: Any, request: Request) -> None:
        self._job = job
        self._mll = mll
        self._request = request
        self._given, self._settings = request.optimizer_and_settings()
        self._optimise, self._name = self._choose()
        if self._optimise != self._users:
            taker = Stepping.run if self._optimise == self._torch else self._plain_scipy
            check_settings(taker, self._settings, f"the fit by {self._name}")
        self.objective = job.objective(mll) if request.closure is None else None
        self.closure: WatchedClosure | None = None

    def __call__(self, mll: Any, closure: None = None) -> Any:
        run, settings = self._job.run, dict(self._settings)
        parameters = settings.get("parameters") or trainable(mll)
        kwargs = (self._request.closure_kwargs or {}) | (settings.pop("closure_kwargs", None) or {})
        source = self.objective or self._request.closure
        assert source is not None
        searches_lines = self._optimise != self._torch and self._job.loader is None
        self.closure = WatchedClosure(source, parameters, kwargs, run, remember_best=searches_lines)
        self.closure.when_worth_keeping = self._job.keeper.offer
        self._steps_before = run.steps
        try:
            result = self._optimise_together(settings)
        finally:
            run.strategy = f"{'your closure' if self.objective is None else self.objective.strategy}, {self._name}"
        if hasattr(result, "status"):  # A routine of the user's need not return anything.
            run.steps, run.loss = self._steps_before + int(result.step), float(result.fval)
            run.end(_status_of(result), _in_plain_words(result.message))
        return result

    def _optimise_together(self, settings: dict[str, Any]) -> Any:
        """Each rank draws its own restart from the priors, and a timeout or a callback may stop only one."""
        job, result = self._job, None
        job.share_state()
        try:
            result = self._optimise(**settings)
            first, _ = job.team.stop()
        except RankStopped as stopped:
            first = stopped.rank
        job.share_state(first)
        return job.team.broadcast(result, first)

    def _choose(self) -> tuple[Callable[..., Any], str]:
        upstream = sys.modules.get("botorch.optim.fit")
        if self._given is None and self._may_use_closed_form():
            return self._closed_form, "closed-form q(u) and L-BFGS on the collapsed bound"
        if self._given is None:
            by_torch = wants_torch_optimizer(self._settings) or self._is_large_variational()
        elif upstream is not None and self._given in (upstream.fit_gpytorch_mll_torch, upstream.fit_gpytorch_mll_scipy):
            by_torch = self._given is upstream.fit_gpytorch_mll_torch
        else:
            return self._users, getattr(self._given, "__name__", "your optimiser")
        if by_torch:
            return self._torch, "torch optimiser"
        return self._scipy, str(self._settings.get("method", "L-BFGS-B"))

    def _may_use_closed_form(self) -> bool:
        """It reads the loader from the start more than once, which an iterator does not allow."""
        loader, as_default = self._job.loader, not (self._settings or self._request.closure_kwargs)
        return as_default and not isinstance(loader, Iterator | None) and as_sparse_gp(self._mll) is not None

    def _closed_form(self) -> Any:
        gp = as_sparse_gp(self._mll)
        assert gp is not None
        assert isinstance(self.objective, VariationalObjective)
        fit, run = ClosedFormFit(gp, self.objective, self._job.keeper, self._job.name_of(self._mll)), self._job.run
        if not fit.applies():
            return self._torch()
        status, message = fit.run()
        return make_result(run.steps - self._steps_before, run.loss or 0.0, status, 0.0, message)

    def _is_large_variational(self) -> bool:
        if not is_variational(self._mll):
            return False
        if self._job.loader is not None or self._request.closure is not None:
            return True
        data = training_tensors(self._mll.model)
        return bool(data) and self._job.team.total(len(data[-1])) > self._request.full_batch_limit

    def _users(self, **settings: Any) -> Any:
        assert self._given is not None
        return self._through_botorch(self._given, settings, builds_own_closure=is_botorch(self._mll.model))

    def _scipy(self, **settings: Any) -> Any:
        assert self.closure is not None
        if self.objective is None or not self.objective.noisy:
            self.closure.needs_exact_loss = True
            try:
                return (self._botorch_scipy if is_botorch(self._mll.model) else self._plain_scipy)(**settings)
            except BecameNoisy:
                self.closure.return_to_best()
                self.closure.needs_exact_loss = False
        return self._noisy_scipy(**settings)

    def _noisy_scipy(self, parameters: object = None, bounds: Bounds | None = None, **settings: Any) -> Any:
        """The probe vectors are fixed, so the loss is smooth. A line search stalls once it is down to their error."""
        assert self.closure is not None
        if settings.get("method", "L-BFGS-B") == "L-BFGS-B":
            settings["options"] = _NOISY_OPTIONS | (settings.get("options") or {})
        coordinates = Coordinates(self._mll, self.closure.parameters)
        return scaled_minimize(self.closure, coordinates, {**bounds_of(self._mll), **(bounds or {})}, **settings)

    def _botorch_scipy(self, **settings: Any) -> Any:
        from botorch.optim.fit import fit_gpytorch_mll_scipy

        batch_shape = getattr(self._mll.model, "_aug_batch_shape", None)
        return self._through_botorch(fit_gpytorch_mll_scipy, settings, builds_own_closure=bool(batch_shape))

    def _through_botorch(self, routine: Callable[..., Any], settings: dict[str, Any], builds_own_closure: bool) -> Any:
        assert self.closure is not None
        request = self._request
        upstream_passes_closure = request.closure or request.closure_kwargs is not None or self._job.loader is not None
        if not builds_own_closure or upstream_passes_closure or not botorch_takes_custom_losses():
            return routine(self._mll, closure=self.closure, **settings)
        if has_custom_loss(self._mll):
            return routine(self._mll, closure=None, **settings)
        with self.closure.as_custom_loss_of(self._mll):
            return routine(self._mll, closure=None, **settings)

    def _plain_scipy(
        self,
        parameters: dict[str, Tensor] | None = None,
        bounds: Bounds | None = None,
        method: str = "L-BFGS-B",
        options: dict[str, Any] | None = None,
        callback: Callback | None = None,
        timeout_sec: float | None = None,
    ) -> Any:
        closure = self.closure
        assert closure is not None
        limits = {**bounds_of(self._mll), **(bounds or {})}
        # In float32, a matrix that cannot be factorised says more about the precision than about the point.
        patient = not self._job.can_widen(self._mll) or self.objective is None

        def evaluate() -> Any:
            with own_turn(self._job.team.size):
                tries = cholesky_max_tries.value()
                with cholesky_max_tries(tries if patient else min(tries, _FLOAT32_JITTER_TRIES)):
                    return closure()

        return scipy_minimize(evaluate, closure.parameters, limits, method, options, callback, timeout_sec, patient)

    def _torch(self, **settings: Any) -> Any:
        assert self.closure is not None
        self.closure.when_worth_keeping = bool  # It saves between its steps.
        stepping = Stepping(self._job, self._mll, self.closure, getattr(self.objective, "batches", None))
        try:
            with guided_by_data(self.objective, self._job.keeper, self._job.name_of(self._mll), settings):
                return stepping.run(**settings)
        finally:
            self._name = stepping.name
            self._steps_before -= stepping.taken_before


def _status_of(result: Any) -> str:
    if result.status != OptimizationStatus.FAILURE:
        return "stopped" if result.status == OptimizationStatus.STOPPED else "finished"
    # BoTorch says FAILURE of a batch whenever one member ends at `maxiter` or in a stalled line search.
    return "stopped" if str(result.message).startswith("Batched") and math.isfinite(result.fval) else "failed"


def _in_plain_words(message: str | None) -> str:
    text = (message or "done").removeprefix("`torch_minimize` stopped ").rstrip(". ")
    if text.startswith("CONVERGENCE"):
        return "the gradient vanished" if "GRADIENT" in text else "the loss stopped falling"
    for connective in ("because ", "due to ", "after "):
        text = text.removeprefix(connective)
    return text.replace("`", "")
