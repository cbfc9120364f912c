"""A sample of a loader's rows, taken so that the steps of a fit get the batches that they would have got anyway."""

import copy
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from safefit._gp.loaders.batches import Batch, Batches
from safefit._gp.loaders.reader import Reader
from safefit._gp.upstream.models import device_of
from safefit._gp.variational.noise import with_stored_noise
from safefit._gp.variational.objective import VariationalObjective
from safefit._gp.variational.sampling import fair_sample, sample_size
from safefit._torch.state import random_state, restore_random_state

SAMPLE_ROWS = 4096
# The first batches of a sorted loader say little about the rest, but a whole epoch may take longer than the fit.
_MOST_ROWS_READ = 2**18


def preview(objective: VariationalObjective, on_record: bool) -> Batch:
    """The same sample on every rank. The random generators are left as they were.

    Args:
        on_record: Whether checkpoints count this pass, as they must if steps follow: a loader may have state.
    """
    batches = objective.batches
    assert batches is not None
    if isinstance(batches.loader, Iterator):
        head = _read_ahead(objective, batches)
        return fair_sample(lambda: head, lambda batch: sample_size(objective, batch, SAMPLE_ROWS), objective.ranks)[0]
    twin, device = copy.copy(batches), device_of(objective.mll)
    twin.reader = batches.reader if on_record else Reader(batches.loader)
    generators = _generators_of(batches.loader)
    before = random_state(device, generators)
    try:
        return fair_sample(
            lambda: _first_rows(objective, twin, min(_MOST_ROWS_READ, max(SAMPLE_ROWS, 3 * objective.mll.num_data))),
            lambda batch: sample_size(objective, batch, SAMPLE_ROWS),
            objective.ranks,
        )[0]
    finally:
        restore_random_state(before, device, generators)


def _read_ahead(objective: VariationalObjective, batches: Batches) -> list[Batch]:
    """The first batches of a one-shot iterator, which the fit will be given again."""
    seen: list[Any] = []

    def recorded() -> Iterator[Any]:
        for raw in batches.loader:
            seen.append(raw)
            yield raw

    twin = copy.copy(batches)
    twin.reader = Reader(recorded())
    remaining = _first_rows(objective, twin, SAMPLE_ROWS)
    head = [next(remaining)]
    rows, wanted = head[0].rows, sample_size(objective, head[0], SAMPLE_ROWS)
    while rows < wanted and (batch := next(remaining, None)) is not None:
        head.append(batch)
        rows += batch.rows
    if not batches.rows_read:  # A second attempt is already inside its epoch, and goes on from here.
        again = itertools.chain((seen.pop(0) for _ in range(len(seen))), batches.loader)
        batches.reader = Reader(again, batches.reader.keeps_place)
    return head


def _first_rows(objective: VariationalObjective, batches: Batches, most: int) -> Iterator[Batch]:
    rows = 0
    for batch in batches.epoch():
        objective.run.show_progress()
        yield with_stored_noise(batch, objective.mll.likelihood)
        if (rows := rows + batch.rows) >= most:
            return


def _generators_of(loader: Iterable[Any]) -> list[Any]:
    return Reader(loader)._generators
