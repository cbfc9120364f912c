"""Working through test points in chunks whose size is measured on the way."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from safefit._core.backoff import Chunks, with_backoff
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
        trials_are_exact: Whether a trial gives the true moments. The probe then runs on the points themselves, and
            none of its work is wasted.
    """

    def __init__(
        self, work: Work, inputs: Inputs, loan: Loan, run: Run, device: torch.device, trials_are_exact: bool
    ) -> None:
        assert run.budget is not None
        self._work, self._inputs, self._loan, self._run, self._device = work, inputs, loan, run, device
        self._trials_are_exact, self._done = trials_are_exact, 0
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
        """Find from two small trials which axis of the moments runs along the points."""
        inputs = self._inputs
        if inputs.batch_shape and (
            is_ensemble or self._shapes(2, False)[0].size(0) != self._shapes(3, False)[0].size(0)
        ):
            inputs.flatten()  # The model has no batch of its own for X's to broadcast with.
        small, large = self._shapes(2), self._shapes(3)[0]
        self._axis = axis = next(axis for axis in range(large.dim()) if small[0].size(axis) != large.size(axis))
        self._stretch = small[0].size(axis) // 2  # Some input transforms turn each point into several.
        shape = (*large.shape[:axis], self._stretch * inputs.rows, *large.shape[axis + 1 :])
        self._results = [torch.empty(shape, dtype=moment.dtype, device="cpu") for moment in small]

    def _shapes(self, count: int, batched: bool = True) -> list[Tensor]:
        made: list[Tensor] = []
        self._least = self._probe.peak(lambda: made.extend(self._work(self._inputs.trial(count, batched), True)))
        return made

    def _chunk_size(self) -> Sized:
        """Grow to an efficient number of rows within the whole budget, and beyond that only while it is faster."""
        rows, probe = self._inputs.rows, self._probe
        efficient = min(rows, _FEWEST_EFFICIENT_ROWS) or 1
        # Even if all that three points took grew with the square of their number, so many would fit.
        solves = self._solve_bytes(3)
        times = probe.times_that_fit(self._least + 2 * solves)
        start = 1 if times < 1 else int(min(efficient, 3 * math.sqrt(times)))
        if start >= rows and times >= 1:
            return Sized(efficient, self._least)
        found = probe.most(self._try, efficient, start)
        if found.size < efficient or rows - self._done <= efficient:
            return found
        ample = _AMPLE_ON_HOST if self._run.pool is HOST else _AMPLE_ON_ACCELERATOR
        repeated = self._least - self._loan.held_bytes + sum(each.repeated_bytes for each in self._loan.factors)
        return probe.most(self._try, rows - self._done, efficient, ample=max(ample, 2 * repeated))

    def _try(self, count: int) -> None:
        inputs = self._inputs
        if self._trials_are_exact:
            if self._done < inputs.rows:
                self._store(self._work(inputs.chunk(self._done, min(inputs.rows, self._done + count)), False))
            return
        # This stands for the solves, and is never written to.
        reserved = torch.empty(self._solve_bytes(count), dtype=torch.uint8, device=self._device)
        with preserved_random_state(self._device):
            self._work(inputs.trial(count), True)
        del reserved

    def _solve_bytes(self, count: int) -> int:
        return 0 if self._trials_are_exact else count * sum(factors.row_bytes for factors in self._loan.factors)

    def _store(self, parts: list[Tensor]) -> None:
        for result, part in zip(self._results, parts, strict=True):
            result.narrow(self._axis, self._stretch * self._done, part.size(self._axis)).copy_(part.cpu())
        self._done += parts[0].size(self._axis) // self._stretch
