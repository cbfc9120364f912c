"""One call of a drop-in: its budget, the functions that it serves, and putting everything back afterwards."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch
from botorch.generation import gen
from threadpoolctl import threadpool_limits
from torch.nn import Module

from safefit._core.errors import MemoryBudgetError, warn
from safefit._core.memory.sizes import Limit, format_bytes
from safefit._core.run import Run
from safefit._core.serving import left_to_upstream
from safefit._gp.acquisition.between import baseline_guarded, best_points_found_in_chunks
from safefit._gp.acquisition.estimate import estimate_for
from safefit._gp.acquisition.evaluation import Evaluator, Proxy
from safefit._gp.acquisition.garbage import FantasyCollector
from safefit._gp.acquisition.improvement import improving_directly
from safefit._gp.acquisition.models import Models
from safefit._gp.acquisition.reductions import reducing_directly
from safefit._gp.acquisition.room import Room
from safefit._gp.acquisition.samples import direct_parts, sampling_directly
from safefit._gp.acquisition.search import Search
from safefit._gp.acquisition.sizing import Sizer
from safefit._gp.upstream.acquisition import changed_by_a_search, is_module, parts_of, restored_after
from safefit._gp.upstream.sobol import lean_sobol
from safefit._gp.upstream.standins import renamed, standing_in
from safefit._torch.accelerator import pool_of
from safefit._torch.blas import scipy_threads

_CURRENT: ContextVar["Session | None"] = ContextVar("safefit_acquisition", default=None)
_SEARCH_REMEDY = "That is for the raw samples or SciPy's optimiser. Raise memory_limit, or lower raw_samples or q."


class Session:
    """Serves acquisition functions inside one budget.

    Args:
        stack: Lasts as long as the outermost call.
    """

    def __init__(self, run: Run, limit: Limit, models: Models, stack: contextlib.ExitStack) -> None:
        self._run, self._limit, self._models, self._stack = run, limit, models, stack
        self._served: dict[int, Any] = {}
        self.room = Room(run, models)
        self.obstacles: list[str] = []

    @contextlib.contextmanager
    def serving(self, functions: list[Any], search: Search) -> Iterator[list[Any]]:
        """Yield what to call in place of the functions. A Module is itself, with its `forward` stood in for."""
        garbage = FantasyCollector(functions, self._run, self._models.members)
        with contextlib.ExitStack() as stack:
            for function in functions:
                if id(function) not in self._served and callable(function) and type(function) is not Proxy:
                    self._served[id(function)] = self._serve(function, search, garbage, stack)
                    stack.callback(self._served.pop, id(function))
            yield [self._served.get(id(function), function) for function in functions]

    def _serve(self, function: Any, search: Search, garbage: FantasyCollector, stack: contextlib.ExitStack) -> Any:
        sizer = Sizer(function, search, self.room, garbage, estimate_for(function, self._models.posteriors))
        if not (self._limit.given or is_module(function)):
            sizer.obstacle = "a function that is no Module is tried only with a memory_limit"
        stack.callback(lambda: self.obstacles.extend(filter(None, [sizer.obstacle])))
        for part in filter(is_module, parts_of(function)):
            posteriors = direct_parts(part, self._models.posteriors)
            stack.enter_context(improving_directly(part, posteriors))
            stack.enter_context(sampling_directly(part, posteriors))
            stack.enter_context(reducing_directly(part))
        stack.enter_context(baseline_guarded(function, search, self.room))
        has_forward = is_module(function) and type(function).__call__ is Module.__call__
        evaluator = Evaluator(function.forward if has_forward else function, sizer, garbage, self._run, self._stack)
        if not has_forward:
            return Proxy(function, evaluator)
        stack.enter_context(standing_in(function, "forward", evaluator))
        return function


@contextlib.contextmanager
def served(functions: list[Any], device: torch.device, limit: Limit, search: Search) -> Iterator[tuple[list[Any], int]]:
    """Serve `functions` inside the limit. A search that begins inside another shares the budget of that one.

    Yields:
        What to call in place of the functions, and the bytes that the models' factors leave for the search.

    Raises:
        MemoryBudgetError: If the search does not fit. The functions are then as they were.
    """
    if (outer := _CURRENT.get()) is not None:
        with outer.serving(functions, search) as inner:
            yield inner, outer.room.free
        return
    models = Models(functions)
    run = Run(pool_of(device), limit, tidy=models.tidy, is_fit=False)
    with run, restored_after(MemoryBudgetError, changed_by_a_search(functions)), contextlib.ExitStack() as stack:
        stack.enter_context(models.served(run, search.least_bytes()))
        room = (session := Session(run, limit, models, stack)).room
        if search.least_bytes() > room.free:
            raise room.refuse(room.budget - room.free + search.least_bytes(), _SEARCH_REMEDY)
        stack.callback(_CURRENT.reset, _CURRENT.set(session))
        stack.enter_context(lean_sobol())
        if getattr(gen, "threadpool_limits", None) is threadpool_limits:
            stack.enter_context(renamed(gen, "threadpool_limits", _limit_threads))
        stack.enter_context(best_points_found_in_chunks(room))
        yield stack.enter_context(session.serving(functions, search)), room.free
    if session.obstacles:
        left_to_upstream(obstacle := session.obstacles[0])
        if (peak := run.report.peak_bytes) > room.budget:
            warn(
                f"The search took {format_bytes(peak)}, and {format_bytes(room.budget)} was allowed. Its batches "
                f"could not be sized: {obstacle}. Set init_batch_limit and batch_limit in options, or max_batch_size."
            )


def _limit_threads(limits: int, user_api: str) -> contextlib.AbstractContextManager[object]:
    """Limit BLAS as BoTorch does around each L-BFGS-B, without its milliseconds of searching for the libraries."""
    return scipy_threads(limits) if user_api == "blas" else threadpool_limits(limits, user_api)
