"""What a sample of the loader's rows adds to a fit by minibatch steps."""

import contextlib
from collections.abc import Iterator, Mapping

from safefit._gp.keeper import Keeper
from safefit._gp.objectives import Objective
from safefit._gp.variational.diagnosis import warn_if_constant
from safefit._gp.variational.objective import VariationalObjective
from safefit._gp.variational.preview import preview

# A fit that the user's settings cut shorter than this is not expected to have learned anything yet.
_FEWEST_STEPS_TO_JUDGE = 100
_MAY_STOP_ONE_RANK = ("timeout_sec", "callback", "stopping_criterion")


@contextlib.contextmanager
def guided_by_data(
    objective: Objective | None, keeper: Keeper, name: str, settings: Mapping[str, object]
) -> Iterator[None]:
    """Check what the steps inside have learned. It does nothing unless a variational GP is fitted from a loader.

    Args:
        name: Of the MLL, among those that `keeper` saves.
        settings: The user's, for BoTorch's `fit_gpytorch_mll_torch`.
    """
    if not isinstance(objective, VariationalObjective) or objective.batches is None:
        yield
        return
    steps_before = objective.run.steps
    yield
    long_enough = not settings or objective.run.steps - steps_before >= _FEWEST_STEPS_TO_JUDGE
    # A rank that has stopped alone cannot start a pass with the others.
    together = objective.team.size == 1 or not any(map(settings.get, _MAY_STOP_ONE_RANK))
    if long_enough and together and not isinstance(objective.batches.loader, Iterator):
        warn_if_constant(objective, preview(objective, on_record=False))
