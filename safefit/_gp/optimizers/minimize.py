"""SciPy's bounded minimisers over torch tensors, for fits that must not import BoTorch."""

import contextlib
import functools
import math
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from linear_operator.utils.errors import NanError, NotPSDError
from scipy import optimize
from torch import Tensor

from safefit._gp.optimizers.best import BestPoint
from safefit._gp.optimizers.coordinates import Coordinates
from safefit._torch.accelerator import computing_device, widest_dtype
from safefit._torch.blas import scipy_threads
from safefit._torch.minimize import Bounds, Callback, Closure
from safefit._torch.results import OptimizationResult, OptimizationStatus, make_result

_LOGARITHMIC_REACH = 3.0


def scipy_minimize(
    closure: Closure,
    parameters: dict[str, Tensor],
    bounds: Bounds,
    on_best: Callable[[], object],
    method: str = "L-BFGS-B",
    options: dict[str, Any] | None = None,
    callback: Callback | None = None,
    timeout_sec: float | None = None,
    patient: bool = True,
    reach: np.ndarray | float = math.inf,
    stop: Callable[[], bool] = bool,
) -> OptimizationResult:
    """Minimise, and leave the parameters at the best point found.

    If `patient`, a trial point that cannot be factorised counts as a bad one, and the line search steps back. So
    does one that is further than `reach` from the best in any coordinate, and it is not evaluated. `stop`
    is asked after each step, and `on_best` is called at each point that is the best yet.
    """
    started = time.monotonic()
    problem = _Function(closure, list(parameters.values()), patient, reach, on_best)
    steps, timed_out = 0, False

    def after_step(intermediate_result: object) -> None:
        nonlocal steps, timed_out
        steps += 1
        runtime = time.monotonic() - started
        if callback is not None:
            callback(parameters, make_result(steps, problem.best.loss, OptimizationStatus.RUNNING, runtime))
        if timeout_sec is not None and runtime > timeout_sec:
            timed_out = True
        if timed_out or stop():
            raise StopIteration

    limits = [_flat_bounds(parameters, bounds, side) for side in (0, 1)]
    start = np.clip(_flatten(problem.tensors), *limits)
    with scipy_threads(1), contextlib.ExitStack() as on_exit:
        on_exit.callback(
            lambda: _assign(problem.tensors, start) if problem.best.point is None else problem.best.restore()
        )
        raw = optimize.minimize(
            problem,
            start,
            jac=True,
            method=method,
            bounds=optimize.Bounds(*limits) if np.isfinite(limits).any() else None,
            options=options,
            callback=after_step,
        )
    if problem.best.point is None:
        status, message = OptimizationStatus.FAILURE, "the loss or its gradient is not finite at the starting point"
    elif timed_out:
        status, message = OptimizationStatus.STOPPED, f"the time limit of {timeout_sec} seconds was reached"
    elif str(raw.message).startswith("ABNORMAL"):
        status, message = OptimizationStatus.STOPPED, "the line search could not lower the loss further"
    else:
        status, message = OptimizationStatus.SUCCESS if raw.success else OptimizationStatus.STOPPED, str(raw.message)
    loss = math.nan if problem.best.point is None else problem.best.loss
    return make_result(steps, loss, status, time.monotonic() - started, message)


def scaled_minimize(
    closure: Closure,
    coordinates: Coordinates,
    bounds: Bounds,
    on_best: Callable[[], object],
    callback: Callback | None = None,
    **settings: Any,
) -> OptimizationResult:
    """Run `scipy_minimize` in well-scaled coordinates, for losses whose every evaluation is dear."""

    def in_coordinates() -> tuple[Tensor, list[Tensor | None]]:
        coordinates.write_values()
        loss, _ = closure()
        coordinates.read_gradients()
        return loss, [free.grad for free in coordinates.free.values()]

    def after_step(_: object, result: OptimizationResult) -> None:
        if callback is not None:
            callback(coordinates.parameters, result)

    # A wild trial value of the noise or of a lengthscale can make one evaluation cost as much as the whole fit.
    reach = _flatten(
        [
            torch.full_like(free, _LOGARITHMIC_REACH if coordinates.charts[name].logarithmic else math.inf)
            for name, free in coordinates.free.items()
        ]
    )
    limits = coordinates.free_bounds(bounds)
    try:
        return scipy_minimize(
            in_coordinates, coordinates.free, limits, on_best, callback=after_step, reach=reach, **settings
        )
    finally:
        coordinates.write_values()


class _Function:
    def __init__(
        self,
        closure: Closure,
        tensors: list[Tensor],
        patient: bool,
        reach: np.ndarray | float,
        on_best: Callable[[], object],
    ) -> None:
        self.tensors = tensors
        self._point = point = np.empty(sum(tensor.numel() for tensor in tensors))
        self.best = BestPoint(point.copy, functools.partial(_assign, tensors))
        self._closure, self._patient, self._reach, self._on_best = closure, patient, reach, on_best

    def __call__(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        if self.best.point is not None and (abs(point - self.best.point) > self._reach).any():
            return self._worse(point)
        self._point[:] = point
        _assign(self.tensors, point)
        try:
            loss, gradients = self._closure()
            value = loss.item()
            gradient = _flatten(
                [torch.zeros_like(t) if g is None else g for t, g in zip(self.tensors, gradients, strict=True)]
            )
        except (NanError, NotPSDError) as error:
            if isinstance(error, NotPSDError) and (self.best.point is None or not self._patient):
                raise
            value, gradient = math.nan, np.zeros_like(point)
        if not (math.isfinite(value) and np.isfinite(gradient).all()):
            return self._worse(point)
        if self.best.offer(value):
            self._on_best()
        return value, gradient

    def _worse(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        """Make up a loss that SciPy steps back from. It would give up on NaN or infinity."""
        return 0.0 if self.best.point is None else self.best.loss + 1 + abs(self.best.loss), np.zeros_like(point)


@torch.no_grad()
def _assign(tensors: list[Tensor], point: np.ndarray) -> None:
    values = torch.tensor(point, dtype=widest_dtype(tensors[0].device), device="cpu").to(tensors[0].device)
    for tensor, piece in zip(tensors, values.split([each.numel() for each in tensors]), strict=True):
        tensor.copy_(piece.view(tensor.shape))


def _flatten(tensors: list[Tensor]) -> np.ndarray:
    """Join the tensors where they are, so that the host waits for a device only once."""
    joined = torch.cat([tensor.detach().reshape(-1).to(computing_device(tensors)) for tensor in tensors])
    return joined.cpu().double().numpy()


def _flat_bounds(parameters: dict[str, Tensor], bounds: Bounds, side: int) -> np.ndarray:
    given = (bounds.get(name, (None, None))[side] for name in parameters)
    limits = ((-math.inf, math.inf)[side] if limit is None else limit for limit in given)
    return _flatten(
        [
            torch.as_tensor(limit, dtype=getattr(limit, "dtype", torch.float64)).cpu().expand(tensor.shape)
            for limit, tensor in zip(limits, parameters.values(), strict=True)
        ]
    )
