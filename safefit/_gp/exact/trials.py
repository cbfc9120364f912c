"""Measuring a model that is left to GPyTorch's algebra, by evaluating its loss on a scratch copy."""

import contextlib
import warnings

import torch
from gpytorch import settings
from gpytorch.models import ExactGP

from safefit._core.backoff import is_out_of_memory
from safefit._core.errors import MemoryBudgetError
from safefit._gp.objective import loss_function_of
from safefit._gp.solvers.dense import Dense, UpstreamAlgebra
from safefit._gp.upstream.caches import scratch_copy
from safefit._gp.upstream.view import ModelView
from safefit._torch.accelerator import pool_of, preserved_random_state
from safefit._torch.probing import Probe

_FIRST_ROWS = 16


def measured_bytes(view: ModelView, solver: UpstreamAlgebra, budget: int) -> int:
    """Find what one evaluation takes, without passing `budget`. A figure above that is extrapolated."""
    probe = Probe(pool_of(view.device), budget)
    with preserved_random_state(view.device), torch.enable_grad(), solver.settings(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The fit gives them, if they concern it.
        try:
            return probe.peak(lambda: _evaluate(view))
        except MemoryBudgetError as error:
            needed = max(error.needed, solver.bytes, budget + 1)
        except Exception as error:  # If the fault is the model's own, the fit will meet it again and raise it.
            return solver.bytes if not is_out_of_memory(error) else max(solver.bytes, budget + 1)
        # A stopped evaluation has shown only a part of its need, and fewer rows tell the rest, if it runs on them.
        alike = contextlib.nullcontext() if isinstance(solver, Dense) else settings.max_cholesky_size(0)
        with contextlib.suppress(Exception), alike:
            return max(needed, probe.need(lambda rows: _evaluate(view, rows), solver.model.points, _FIRST_ROWS))
        return needed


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
