"""Measuring a model that is left to GPyTorch's algebra, by evaluating its loss on a scratch copy."""

import contextlib
import warnings

import torch
from gpytorch import settings
from gpytorch.models import ExactGP

from safefit._core.backoff import is_out_of_memory
from safefit._core.memory.host import HOST
from safefit._gp.objective import loss_function_of
from safefit._gp.solvers.dense import Dense, UpstreamAlgebra
from safefit._gp.upstream.caches import scratch_copy
from safefit._gp.upstream.view import ModelView
from safefit._torch.accelerator import preserved_random_state
from safefit._torch.peaks import CeilingReached

_FIRST_ROWS, _GROWTH = 8, 1.6
_MARGIN = 1.3
_UNSEEN_SHARE = 8  # Of an evaluation that was stopped, if fewer rows tell nothing of the rest.


def measured_bytes(view: ModelView, solver: UpstreamAlgebra, budget: int) -> int:
    """Find what one evaluation takes, without passing `budget`. A figure above that is extrapolated."""
    with preserved_random_state(view.device), torch.enable_grad(), solver.settings(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The fit gives them, if they concern it.
        try:
            return _peak(view, solver, budget)
        except CeilingReached as stop:
            reached = stop.reached
        except Exception as error:  # If the fault is the model's own, the fit will meet it again and raise it.
            return max(solver.bytes, budget + 1) if is_out_of_memory(error) else solver.bytes
        extrapolated = _extrapolated(view, solver, budget)
    least = max(_UNSEEN_SHARE * reached, solver.bytes) if extrapolated is None else _MARGIN * extrapolated
    return int(max(least, _MARGIN * max(reached, budget)))


def _extrapolated(view: ModelView, solver: UpstreamAlgebra, budget: int) -> float | None:
    """Take more and more rows for as long as they should fit, and continue the last three peaks as a parabola."""
    rows, points = _FIRST_ROWS, solver.model.points
    sizes: list[int] = []
    peaks: list[int] = []
    # GPyTorch would make a structure dense on few rows.
    alike = contextlib.nullcontext() if isinstance(solver, Dense) else settings.max_cholesky_size(0)
    with contextlib.suppress(CeilingReached, Exception), alike:  # Not every model runs on a part of its rows.
        while rows < points and (len(sizes) < 3 or _parabola(sizes, peaks, rows) <= budget):
            peaks.append(_peak(view, solver, budget, rows))
            sizes.append(rows)
            rows = int(rows * _GROWTH)
    return _parabola(sizes, peaks, points) if len(sizes) >= 3 else None


def _parabola(sizes: list[int], peaks: list[int], size: int) -> float:
    (first, second, third), (low, middle, high) = sizes[-3:], peaks[-3:]
    slope = max(0, high - middle) / (third - second)
    bend = max(0, slope - (middle - low) / (second - first)) / (third - first)
    return high + (size - third) * (slope + bend * (size - second))


def _peak(view: ModelView, solver: UpstreamAlgebra, budget: int, rows: int | None = None) -> int:
    if solver.model.on_host:
        HOST.trim()  # The holes that one size leaves do not fit the next.
    with solver.tracker(budget) as tracker:
        _evaluate(view, rows)
    return tracker.peak + budget - int(tracker.ceiling)


def _evaluate(view: ModelView, rows: int | None = None) -> None:
    mll = scratch_copy(view.mll).train()
    if rows is not None:
        model = mll.model
        inputs, targets = model.train_inputs, model.train_targets
        if isinstance(model, ExactGP):
            axis = -2 if targets.shape[-2:-1] == (inputs[0].size(-2),) != targets.shape[-1:] else -1
            kept = targets.narrow(axis, 0, rows * targets.size(axis) // inputs[0].size(-2))
            model.set_train_data(tuple(x[..., :rows, :] for x in inputs), kept, strict=False)
        else:  # BoTorch's pairwise model, whose targets are pairs of rows.
            count = max(1, rows * targets.size(-2) // inputs[0].size(-2))
            first = torch.arange(count, device=targets.device) % (rows - 1)
            pairs = torch.stack([first, first + 1], -1).expand(*targets.shape[:-2], -1, -1)
            model.set_train_data(inputs[0][..., :rows, :], pairs, strict=False)
    loss = loss_function_of(ModelView(mll))().sum()
    if leaves := [parameter for parameter in mll.parameters() if parameter.requires_grad]:
        torch.autograd.grad(loss, leaves, allow_unused=True)
