"""Working through test points in chunks whose size is measured on the way."""

import contextlib
import math
from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from safefit._core.backoff import Chunks, with_backoff
from safefit._core.errors import MemoryBudgetError
from safefit._core.memory.host import HOST
from safefit._core.memory.sizes import GIB, MIB
from safefit._core.run import Run
from safefit._gp.posterior.inputs import Inputs
from safefit._gp.posterior.lending import Loan
from safefit._torch.accelerator import preserved_random_state
from safefit._torch.probing import Probe, Sized
from safefit._torch.solves import SolveGuard, chunked_solves

# From some points, and whether it is a trial: their moments. A trial has the right shapes, but may skip the solves.
Work = Callable[[list[Tensor], bool], list[Tensor]]

# Larger chunks are no faster, unless what every chunk repeats is larger still.
_AMPLE_ON_HOST, _AMPLE_ON_ACCELERATOR = 12 * MIB, GIB
_FEWEST_EFFICIENT_ROWS = 256
# GPyTorch's own algebra may factorise anew in every call, so that a small chunk takes as long as a large one.
_FEWEST_EFFICIENT_ROWS_UNTILED = 1024


class _Layout(NamedTuple):
    """What small trials show of a model's moments.

    Attributes:
        is_flat: Whether X's batches count as rows, as the model has none of its own for them to broadcast with.
        axis: The one that runs along the points.
        stretch: Its entries for each point. Some input transforms turn a point into several.
        bytes: The trials' peak, beside the factors.
    """

    is_flat: bool
    shape: torch.Size
    dtypes: list[torch.dtype]
    axis: int
    stretch: int
    bytes: int


class ChunkedPrediction:
    """Gathers the moments of all the points on the host.

    Args:
        small_chunks_are_cheap: If so, the probe runs on the points themselves, and none of its work is wasted.
            Otherwise it runs trials, and reserves room for their solves.
    """

    _layout: _Layout

    def __init__(
        self, work: Work, inputs: Inputs, loan: Loan, run: Run, device: torch.device, small_chunks_are_cheap: bool
    ) -> None:
        assert run.budget is not None
        self._work, self._inputs, self._loan, self._run, self._device = work, inputs, loan, run, device
        self._small_chunks_are_cheap, self._done, self._least = small_chunks_are_cheap, 0, 0
        self._probe = Probe(run.pool, run.budget, loan.held_bytes, "Raise memory_limit or free some memory.")
        self._results: list[Tensor] = []
        self._is_untiled = any(factors.planner.solver.tiling is None for factors in loan.factors)

    def moments(self, question: Hashable, is_ensemble: bool) -> list[Tensor]:
        """Compute them. If the last call on this model had the same `question`, its trials are not repeated."""
        inputs, run, rows_before, notes = self._inputs, self._run, self._inputs.rows, self._loan.notes

        def give_up() -> None:
            raise run.ran_out("Free some memory.")

        with chunked_solves(self._device.type != "cpu"):
            if self._is_untiled and not inputs.batch_shape and 0 < inputs.rows <= _FEWEST_EFFICIENT_ROWS_UNTILED:
                with contextlib.suppress(MemoryBudgetError):
                    return with_backoff(self._all_at_once, give_up, run.pool)
            if (key := (question, inputs.point_shapes)) not in notes:
                notes.clear()
                with preserved_random_state(self._device):
                    notes[key] = with_backoff(lambda: self._laid_out(is_ensemble), give_up, run.pool)
            self._layout = is_flat, shape, dtypes, axis, stretch, _ = notes[key]
            if is_flat:
                inputs.flatten()
            shape = (*shape[:axis], stretch * inputs.rows, *shape[axis + 1 :])
            self._results = [torch.empty(shape, dtype=dtype, device="cpu") for dtype in dtypes]
            chunks = Chunks(run, *with_backoff(self._chunk_size, give_up, run.pool))
        guard, first = SolveGuard(self._device), self._done

        def chunk(start: int, stop: int) -> list[Tensor]:
            with guard.covering(size=stop - start):
                return self._work(inputs.chunk(first + start, first + stop), False)

        for _, parts in chunks.map(inputs.rows - first, chunk):
            self._store(parts)
        if not inputs.is_flat:
            return self._results
        batch, shape = list(range(len(inputs.batch_shape))), (*inputs.batch_shape, stretch * rows_before)
        return [each.unflatten(axis, shape).movedim([axis + index for index in batch], batch) for each in self._results]

    def _all_at_once(self) -> list[Tensor]:
        made: list[Tensor] = []
        self._probe.peak(lambda: made.extend(self._work(self._inputs.chunk(0, self._inputs.rows), False)))
        return [moment.cpu().contiguous() for moment in made]

    def _laid_out(self, is_ensemble: bool) -> _Layout:
        inputs = self._inputs
        if inputs.batch_shape and (is_ensemble or len(self._shapes(2, False)[0]) != len(self._shapes(3, False)[0])):
            inputs.flatten()
        moments = self._shapes(3)
        shape, dtypes = moments[0].shape, [moment.dtype for moment in moments]
        axes = [axis for axis, size in enumerate(shape) if size % 3 == 0]
        if len(axes) > 1:
            axes = [axis for axis, size in enumerate(self._shapes(2)[0].shape) if size != shape[axis]]
        beside = self._least - self._loan.held_bytes
        return _Layout(inputs.is_flat, shape, dtypes, axes[0], shape[axes[0]] // 3, beside)

    def _shapes(self, count: int, batched: bool = True) -> list[Tensor]:
        made: list[Tensor] = []
        peak = self._probe.peak(lambda: made.extend(self._work(self._inputs.trial(count, batched), True)))
        self._least = max(self._least, peak)
        return made

    def _chunk_size(self) -> Sized:
        """Grow to an efficient number of rows within the whole budget, and beyond that only while it is faster."""
        rows, probe, least = self._inputs.rows, self._probe, self._layout.bytes + self._loan.held_bytes
        efficient = min(rows, _FEWEST_EFFICIENT_ROWS_UNTILED if self._is_untiled else _FEWEST_EFFICIENT_ROWS) or 1
        times = probe.times_that_fit(least + 2 * self._solve_bytes(3))
        if rows <= min(
            efficient, 2 * math.sqrt(max(0, times - 1))
        ):  # Even if all that the trial took grew with the square.
            return Sized(efficient, least)
        try:
            found = probe.most(
                self._try, efficient, efficient if self._is_untiled else int(max(1, min(efficient, times)))
            )
        except MemoryBudgetError:  # It grows much faster than the number of points.
            found = probe.most(self._try, efficient)
        if self._is_untiled or found.size < efficient or rows - self._done <= 2 * efficient:
            return found
        ample = _AMPLE_ON_HOST if self._run.pool is HOST else _AMPLE_ON_ACCELERATOR
        repeated = self._layout.bytes + sum(each.repeated_bytes for each in self._loan.factors)
        return probe.most(self._try, rows - self._done, efficient, ample=max(ample, 2 * repeated))

    def _try(self, count: int) -> None:
        inputs = self._inputs
        if self._small_chunks_are_cheap:
            if self._done < inputs.rows:
                self._store(self._work(inputs.chunk(self._done, min(inputs.rows, self._done + count)), False))
            return
        # This stands for the solves, and is never written to.
        reserved = torch.empty(self._solve_bytes(count), dtype=torch.uint8, device=self._device)
        with preserved_random_state(self._device):
            self._work(inputs.trial(count), True)
        del reserved

    def _solve_bytes(self, count: int) -> int:
        return count * sum(factors.row_bytes for factors in self._loan.factors)

    def _store(self, parts: list[Tensor]) -> None:
        axis, stretch = self._layout.axis, self._layout.stretch
        for result, part in zip(self._results, parts, strict=True):
            result.narrow(axis, stretch * self._done, part.size(axis)).copy_(part.cpu())
        self._done += parts[0].size(axis) // stretch
