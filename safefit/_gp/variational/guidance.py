"""What a sample of the loader's rows adds to a fit by minibatch steps."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from safefit._gp.checkpoint import names
from safefit._gp.checkpoint.checkpointer import Checkpointer
from safefit._gp.objective import Objective
from safefit._gp.variational.diagnosis import warn_if_constant, warn_if_rounded
from safefit._gp.variational.initialization import initialize, is_untrained
from safefit._gp.variational.jitter import Jitter
from safefit._gp.variational.objective import VariationalObjective
from safefit._gp.variational.preview import preview

# A fit that the user's settings cut shorter than this is not expected to have learned anything yet.
_FEWEST_STEPS_TO_JUDGE = 100
_MAY_STOP_ONE_RANK = ("timeout_sec", "callback", "stopping_criterion")


@contextlib.contextmanager
def guided_by_data(
    objective: Objective | None, checkpointer: Checkpointer, settings: Mapping[str, Any]
) -> Iterator[None]:
    """Start an untrained model from the data, and check what the steps inside have learned.

    It does nothing unless a variational GP is fitted from a loader. An optimiser of the user's gets the model as it is.

    Args:
        settings: The user's, for BoTorch's `fit_gpytorch_mll_torch`.
    """
    if not isinstance(objective, VariationalObjective) or objective.batches is None:
        yield
        return
    batches, steps_before, sample = objective.batches, objective.run.steps, None
    with (jitter := Jitter(objective, checkpointer)).kept():
        is_ours = settings.get("optimizer") is None and settings.get("step_limit") != 0
        if (
            is_ours
            and checkpointer.recall(names.STEPS.format(objective.view.name)) is None
            and is_untrained(objective.mll)
        ):
            sample = preview(objective, batches, on_record=True)
            warn_if_rounded(sample)
            parameters = settings.get("parameters") or objective.view.trainable()
            bounded = settings.get("bounds") or {}
            initialize(objective, sample, [value for key, value in parameters.items() if key not in bounded])
            jitter.follow(sample)
        yield
        # A rank that has stopped alone cannot go on with the others.
        together = objective.ranks.size == 1 or not any(map(settings.get, _MAY_STOP_ONE_RANK))
        if together and not settings:  # A fit that was cut short may be taken further.
            jitter.try_default()
    long_enough = not settings or objective.run.steps - steps_before >= _FEWEST_STEPS_TO_JUDGE
    if together and long_enough and (sample is not None or not batches.is_one_shot):
        warn_if_constant(objective, sample or preview(objective, batches, on_record=False))
