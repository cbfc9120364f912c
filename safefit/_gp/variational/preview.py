"""A sample of a loader's rows, taken so that the steps of a fit get the batches that they would have got anyway."""

import functools
from collections.abc import Iterator

from safefit._gp.loaders.batches import Batch, Batches
from safefit._gp.variational.noise import with_stored_noise
from safefit._gp.variational.objective import VariationalObjective
from safefit._gp.variational.sampling import fair_sample, sample_size

_SAMPLE_ROWS = 4096
# The first batches of a sorted loader say little about the rest, but a whole epoch may take longer than the fit.
_MOST_ROWS_READ = 2**18


def preview(objective: VariationalObjective, batches: Batches, on_record: bool) -> Batch:
    """Draw the same sample on every rank. `on_record` is as for `Batches.peeking`."""
    most = min(_MOST_ROWS_READ, max(_SAMPLE_ROWS, 3 * objective.mll.num_data))
    size = functools.partial(sample_size, objective, wanted=_SAMPLE_ROWS)

    def first_rows() -> Iterator[Batch]:
        rows = 0
        for batch in epoch():
            objective.run.show_progress()
            yield (batch := with_stored_noise(batch, objective.mll.likelihood))
            # What is read of a one-shot iterator stays in memory until the steps have had it.
            if (rows := rows + batch.rows) >= (size(batch) if batches.is_one_shot else most):
                return

    with batches.peeking(on_record) as epoch:
        return fair_sample(first_rows, size, objective.ranks)[0]
