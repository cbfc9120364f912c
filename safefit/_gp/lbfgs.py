"""SciPy's bounded minimisers over torch tensors, for fits that must not import BoTorch."""

import functools
import math
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from linear_operator.utils.errors import NanError, NotPSDError
from scipy import optimize
from threadpoolctl import ThreadpoolController
from torch import Tensor

from safefit._tensors.minimize import Bounds, Callback, Closure
from safefit._tensors.results import OptimizationResult, OptimizationStatus, make_result


def scipy_minimize(
    closure: Closure,
    parameters: dict[str, Tensor],
    bounds: Bounds,
    method: str = "L-BFGS-B",
    options: dict[str, Any] | None = None,
    callback: Callback | None = None,
    timeout_sec: float | None = None,
    patient: bool = True,
) -> OptimizationResult:
    """Minimise, and leave the parameters at the best point found.

    If `patient`, a trial point that cannot be factorised counts as a bad one, and the line search steps back.
    """
    started = time.monotonic()
    problem = _Problem(closure, list(parameters.values()), patient)
    steps, timed_out = 0, False

    def after_step(intermediate_result: Any) -> None:
        nonlocal steps, timed_out
        steps += 1
        runtime = time.monotonic() - started
        if callback is not None:
            callback(parameters, make_result(steps, problem.best_loss, OptimizationStatus.RUNNING, runtime))
        if timeout_sec is not None and runtime > timeout_sec:
            timed_out = True
            raise StopIteration

    limits = [_flat_bounds(parameters, bounds, side) for side in (0, 1)]
    start = np.clip(_flatten(problem.tensors), *limits)
    # The idle threads of SciPy's BLAS spin, and starve torch's.
    with _thread_pools().limit(limits=1, user_api="blas"):
        raw = optimize.minimize(
            problem,
            start,
            jac=True,
            method=method,
            bounds=optimize.Bounds(*limits) if np.isfinite(limits).any() else None,
            options=options,
            callback=after_step,
        )
    problem.assign(problem.best_point if problem.best_point is not None else start)
    if problem.best_point is None:
        status, message = OptimizationStatus.FAILURE, "the loss or its gradient is not finite at the starting point"
    elif timed_out:
        status, message = OptimizationStatus.STOPPED, f"the time limit of {timeout_sec} seconds was reached"
    elif str(raw.message).startswith("ABNORMAL"):
        status, message = OptimizationStatus.STOPPED, "the line search could not lower the loss further"
    else:
        status, message = OptimizationStatus.SUCCESS if raw.success else OptimizationStatus.STOPPED, str(raw.message)
    return make_result(steps, problem.best_loss, status, time.monotonic() - started, message)


class _Problem:
    def __init__(self, closure: Callable[[], Any], tensors: list[Tensor], patient: bool) -> None:
        self.tensors = tensors
        self.best_point: np.ndarray | None = None
        self.best_loss = math.nan
        self._closure = closure
        self._patient = patient

    def __call__(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        self.assign(point)
        try:
            loss, gradients = self._closure()
            value = loss.item()
            gradient = _flatten(
                [torch.zeros_like(t) if g is None else g for t, g in zip(self.tensors, gradients, strict=True)]
            )
        except (NanError, NotPSDError) as error:
            if isinstance(error, NotPSDError) and (self.best_point is None or not self._patient):
                raise
            value, gradient = math.nan, np.zeros_like(point)
        if not (math.isfinite(value) and np.isfinite(gradient).all()):
            # SciPy gives up on NaN and on infinity, but steps back from a value that is merely worse.
            worse = 0.0 if self.best_point is None else self.best_loss + 10 * (1 + abs(self.best_loss))
            return worse, np.zeros_like(point)
        if self.best_point is None or value < self.best_loss:
            self.best_point, self.best_loss = point.copy(), value
        return value, gradient

    @torch.no_grad()
    def assign(self, point: np.ndarray) -> None:
        pieces = torch.tensor(point).split([tensor.numel() for tensor in self.tensors])
        for tensor, piece in zip(self.tensors, pieces, strict=True):
            tensor.copy_(piece.view(tensor.shape).to(tensor.dtype))


def _flatten(tensors: list[Tensor]) -> np.ndarray:
    return np.concatenate([tensor.detach().cpu().double().numpy().ravel() for tensor in tensors])


def _flat_bounds(parameters: dict[str, Tensor], bounds: Bounds, side: int) -> np.ndarray:
    given = (bounds.get(name, (None, None))[side] for name in parameters)
    limits = ((-math.inf, math.inf)[side] if limit is None else limit for limit in given)
    return _flatten(
        [
            torch.as_tensor(limit, dtype=getattr(limit, "dtype", torch.float64)).expand(tensor.shape)
            for limit, tensor in zip(limits, parameters.values(), strict=True)
        ]
    )


@functools.cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController()  # Finding the libraries takes milliseconds, and SciPy's is loaded by now.
