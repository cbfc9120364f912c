"""Working through test points in chunks whose size is measured on the way."""

import math
from collections.abc import Callable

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


class ChunkedPrediction:
    """Gathers the moments of all the points on the host.

    Args:
        small_chunks_are_cheap: If so, the probe runs on the points themselves, and none of its work is wasted.
            Otherwise it runs trials, and reserves room for their solves.
    """

    def __init__(
        self, work: Work, inputs: Inputs, loan: Loan, run: Run, device: torch.device, small_chunks_are_cheap: bool
    ) -> None:
        assert run.budget is not None
        self._work, self._inputs, self._loan, self._run, self._device = work, inputs, loan, run, device
        self._small_chunks_are_cheap, self._done = small_chunks_are_cheap, 0
        self._probe = Probe(run.pool, run.budget, loan.held_bytes, "Raise memory_limit or free some memory.")
        self._results: list[Tensor] = []
        self._axis, self._stretch, self._least = 0, 1, 0

    def moments(self, is_ensemble: bool) -> list[Tensor]:
        inputs, run, rows_before = self._inputs, self._run, self._inputs.rows

        def give_up() -> None:
            raise run.ran_out("Free some memory.")

        with chunked_solves(self._device.type != "cpu"):
            with preserved_random_state(self._device):
                with_backoff(lambda: self._lay_out(is_ensemble), give_up, run.pool)
            chunks = Chunks(run, *with_backoff(self._chunk_size, give_up, run.pool))
        guard, first = SolveGuard(self._device), self._done

        def chunk(start: int, stop: int) -> list[Tensor]:
            with guard.covering(size=stop - start):
                return self._work(inputs.chunk(first + start, first + stop), False)

        for _, parts in chunks.map(inputs.rows - first, chunk):
            self._store(parts)
        if not inputs.is_flat:
            return self._results
        axis, batch = self._axis, list(range(len(inputs.batch_shape)))
        shape = (*inputs.batch_shape, self._stretch * rows_before)
        return [each.unflatten(axis, shape).movedim([axis + index for index in batch], batch) for each in self._results]

    def _lay_out(self, is_ensemble: bool) -> None:
        """Find from small trials which axis of the moments runs along the points."""
        inputs = self._inputs
        if inputs.batch_shape and (is_ensemble or len(self._shapes(2, False)[0]) != len(self._shapes(3, False)[0])):
            inputs.flatten()  # The model has no batch of its own for X's to broadcast with.
        moments = self._shapes(3)
        shape = moments[0].shape
        axes = [axis for axis, size in enumerate(shape) if size % 3 == 0]
        if len(axes) > 1:
            axes = [axis for axis, size in enumerate(self._shapes(2)[0].shape) if size != shape[axis]]
        self._axis = axis = axes[0]
        self._stretch = shape[axis] // 3  # Some input transforms turn each point into several.
        whole = (*shape[:axis], self._stretch * inputs.rows, *shape[axis + 1 :])
        self._results = [torch.empty(whole, dtype=moment.dtype, device="cpu") for moment in moments]

    def _shapes(self, count: int, batched: bool = True) -> list[Tensor]:
        made: list[Tensor] = []
        peak = self._probe.peak(lambda: made.extend(self._work(self._inputs.trial(count, batched), True)))
        self._least = max(self._least, peak)
        return made

    def _chunk_size(self) -> Sized:
        """Grow to an efficient number of rows within the whole budget, and beyond that only while it is faster."""
        rows, probe = self._inputs.rows, self._probe
        efficient = min(rows, _FEWEST_EFFICIENT_ROWS) or 1
        times = probe.times_that_fit(self._least + 2 * self._solve_bytes(3))
        if rows <= min(efficient, 2 * math.sqrt(times)):  # Even if all that the trial took grew with the square.
            return Sized(efficient, self._least)
        try:
            found = probe.most(self._try, efficient, int(max(1, min(efficient, times))))
        except MemoryBudgetError:  # It grows much faster than the number of points.
            found = probe.most(self._try, efficient)
        if found.size < efficient or rows - self._done <= 2 * efficient:
            return found
        ample = _AMPLE_ON_HOST if self._run.pool is HOST else _AMPLE_ON_ACCELERATOR
        repeated = self._least - self._loan.held_bytes + sum(each.repeated_bytes for each in self._loan.factors)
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
        for result, part in zip(self._results, parts, strict=True):
            result.narrow(self._axis, self._stretch * self._done, part.size(self._axis)).copy_(part.cpu())
        self._done += parts[0].size(self._axis) // self._stretch
