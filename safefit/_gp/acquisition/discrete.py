"""The best of a table of choices, in memory that does not grow with the table."""

from collections.abc import Callable
from typing import Any

import torch
from botorch.acquisition import OneShotAcquisitionFunction
from botorch.exceptions import OptimizationWarning
from torch import Tensor

from safefit._core.errors import warn
from safefit._core.memory.sizes import MIB

_WORKSPACE = MIB  # For the copies and comparisons of one block of rows.


def best_choices(given: dict[str, Any]) -> tuple[Tensor, Tensor | None] | None:
    """Choose as BoTorch's `optimize_acqf_discrete` does, by a mask where that copies the choices.

    Returns:
        The chosen rows and their values. None for a call that has no choice to make, or is not of the usual shapes:
        BoTorch says what is wrong with it.
    """
    function, q, choices, most = (given[name] for name in ("acq_function", "q", "choices", "max_batch_size"))
    avoided = given["X_avoid"] if given["unique"] else None
    has_sizes = all(type(size) is int and size > 0 for size in (q, most))
    are_tables = all(isinstance(rows, Tensor) and rows.dim() == 2 for rows in (choices, avoided) if rows is not None)
    if isinstance(function, OneShotAcquisitionFunction) or not (has_sizes and are_tables and choices.numel()):
        return None
    allowed = _allowed(choices, avoided, given["inequality_constraints"] or [])
    if not (count := int(allowed.count_nonzero())):
        return None
    if given["unique"] and count < q:
        message = (
            f"Requested {q=} candidates from fully discrete search space, but only {count} possible choices remain."
        )
        warn(message, OptimizationWarning)
        q = count

    pending, rows, values = function.X_pending if q > 1 else None, [], []
    for _ in range(q):
        row, value = _best(function, choices, allowed, most)
        rows.append(choices[row : row + 1])
        values.append(value)
        if given["unique"]:
            allowed[row] = False
        if q > 1:  # After the last one too, as a function may draw random numbers here, or keep the points.
            function.set_X_pending(torch.cat(rows if pending is None else [pending, *rows], -2))
    if q > 1:
        function.set_X_pending(pending)
    if not given.get("return_acq_values", True):
        return torch.cat(rows), None
    return torch.cat(rows), torch.stack(values) if q > 1 else values[0]


def _allowed(choices: Tensor, avoided: Tensor | None, constraints: list[tuple[Tensor, Tensor, float]]) -> Tensor:
    allowed = torch.ones(len(choices), dtype=torch.bool, device=choices.device)
    if avoided is None and not constraints:
        return allowed
    size = max(
        1, _WORKSPACE // (choices.size(1) * max(2 * choices.element_size(), len(() if avoided is None else avoided)))
    )
    for start in range(0, len(choices), size):
        rows, mask = choices[start : start + size], allowed[start : start + size]
        if avoided is not None:
            mask &= ~(rows.unsqueeze(1) == avoided).all(-1).any(-1)
        for columns, weights, least in constraints:
            mask &= (rows[:, columns] * weights).sum(-1) >= least
    return allowed


@torch.no_grad()
def _best(function: Callable[[Tensor], Tensor], choices: Tensor, allowed: Tensor, most: int) -> tuple[int, Tensor]:
    """Find the first of the allowed rows with the highest value. As in `argmax`, NaN is the highest."""
    size = min(most, max(1, _WORKSPACE // (choices.size(1) * choices.element_size())))
    best: tuple[int, Tensor] | None = None
    for start in range(0, len(choices), size):
        rows = allowed[start : start + size].nonzero().squeeze(1) + start
        if len(rows):
            values = function(choices[rows].unsqueeze(-2))
            value = values[index := values.argmax()]
            if best is None or bool(torch.stack([best[1], value]).argmax()):
                best = int(rows[index]), value.clone()
    assert best is not None
    return best
