"""What a search asks of the model between evaluations, where no chunk of t-batches bounds it."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
from botorch.optim import initializers
from torch import Tensor
from torch.nn import Module

from safefit._gp.acquisition.room import Room
from safefit._gp.acquisition.search import Search
from safefit._gp.upstream.acquisition import extent_of, is_module, parts_of
from safefit._gp.upstream.standins import renamed, standing_in
from safefit._torch.peaks import CeilingReached

_MEANS_AT_ONCE, _COPIES_FOR_A_MEAN = 256, 16
# A new baseline has a joint posterior, and as many as this many samples from that to prune it by.
_BASELINE_SAMPLES, _BASELINE_COPIES = 2048, 16
_BASELINE_REMEDY = (
    "Each candidate joins the baseline, whose joint posterior does not fit. Raise memory_limit, or prune it."
)


@contextlib.contextmanager
def best_points_found_in_chunks(room: Room) -> Iterator[None]:
    """For `sample_around_best`, BoTorch takes the mean from a joint posterior at the whole baseline or training set."""
    upstream = initializers.sample_points_around_best

    def around_best(acq_function: Any, *args: Any, **kwargs: Any) -> Tensor | None:
        model = getattr(acq_function, "model", None)
        if not (isinstance(model, Module) and room.models):
            return upstream(acq_function, *args, **kwargs)
        size = room.for_tensors(0, 0.5) // (_COPIES_FOR_A_MEAN * sum(gp.train_targets.nbytes for gp in room.models))
        means = functools.partial(_means, model.posterior, max(1, min(_MEANS_AT_ONCE, int(size))))
        with standing_in(model, "posterior", means):
            return upstream(acq_function, *args, **kwargs)

    with renamed(initializers, "sample_points_around_best", around_best):
        yield


def _means(posterior: Any, size: int, X: Tensor) -> SimpleNamespace:
    return SimpleNamespace(mean=torch.cat([posterior(points).mean for points in X.split(size, -2)], -2))


@contextlib.contextmanager
def baseline_guarded(function: Any, search: Search, room: Room) -> Iterator[None]:
    """Stop `set_X_pending` before it passes the budget, if the function has a baseline so large that it might."""
    size = max(extent_of(parts_of(function))[1::2]) if search.later_pending and is_module(function) else 0
    values = sum(gp.train_targets.nbytes // gp.train_inputs[0].size(-2) for gp in room.models)
    length = size + _BASELINE_SAMPLES + max((gp.train_inputs[0].size(-2) for gp in room.models), default=0)
    bound = _BASELINE_COPIES * size * length * max(8, values)
    if not size or bound <= room.for_tensors(0):
        yield
        return
    own: Callable[..., None] = function.set_X_pending

    def set_pending(*args: Any, **kwargs: Any) -> None:
        room.tracker.ceiling = room.for_tensors(0)
        try:
            with room.models_kept(), room.tracker:
                own(*args, **kwargs)
        except CeilingReached as stop:
            raise room.refuse(room.budget - room.free + max(bound, 2 * stop.reached), _BASELINE_REMEDY) from None

    with standing_in(function, "set_X_pending", set_pending):
        yield
