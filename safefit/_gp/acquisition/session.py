"""One call of a drop-in: its budget, the functions that it serves, and putting everything back afterwards."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch.nn import Module

from safefit._core.errors import MemoryBudgetError, warn
from safefit._core.memory.sizes import Limit, format_bytes
from safefit._core.run import Run
from safefit._core.serving import left_to_upstream
from safefit._gp.acquisition.evaluation import Evaluator, Proxy
from safefit._gp.acquisition.garbage import FantasyCollector
from safefit._gp.acquisition.models import Models
from safefit._gp.acquisition.search import Search
from safefit._gp.acquisition.sizing import Room, Sizer
from safefit._gp.upstream.acquisition import is_module, state_restored_on
from safefit._gp.upstream.standins import standing_in
from safefit._torch.accelerator import pool_of

_CURRENT: ContextVar["Session | None"] = ContextVar("safefit_acquisition", default=None)
_RAW_REMEDY = "Raise memory_limit, or lower raw_samples or q."


class Session:
    """Serves acquisition functions inside one budget.

    Attributes:
        functions: What to call in place of those that were given. A Module is itself, with `forward` stood in for.
        budget: The bytes that the factors leave for the search.
    """

    functions: list[Any]

    def __init__(self, run: Run, limit: Limit, models: Models, stack: contextlib.ExitStack) -> None:
        assert run.budget is not None
        self._run, self._limit, self._models, self._stack = run, limit, models, stack
        self._room = Room(run.pool, run.budget, models.held_bytes, models.refusal)
        self._served: dict[int, Any] = {}
        self.budget = run.budget - models.held_bytes
        self.evaluators: list[Evaluator] = []

    def serve(self, functions: list[Any], search: Search, stack: contextlib.ExitStack) -> None:
        """Set `functions`, which are served until `stack` is closed."""
        garbage = FantasyCollector(functions, self._run, self._models.members)
        for function in functions:
            if id(function) not in self._served and callable(function):
                is_tried = self._limit.given or is_module(function)
                sizer = Sizer(function, search, self._room, garbage, is_tried)
                self._served[id(function)] = self._in_chunks(function, sizer, garbage, stack)
                stack.callback(self._served.pop, id(function))
        self.functions = [self._served.get(id(function), function) for function in functions]

    def _in_chunks(self, function: Any, sizer: Sizer, garbage: FantasyCollector, stack: contextlib.ExitStack) -> Any:
        has_forward = is_module(function) and type(function).__call__ is Module.__call__
        evaluator = Evaluator(function.forward if has_forward else function, sizer, garbage, self._run, self._stack)
        self.evaluators.append(evaluator)
        if not has_forward:
            return Proxy(function, evaluator)
        stack.enter_context(standing_in(function, "forward", evaluator))
        return function


@contextlib.contextmanager
def session_for(functions: list[Any], device: torch.device, limit: Limit, search: Search) -> Iterator[Session]:
    """Serve `functions` inside the limit. A search that begins inside another shares the budget of that one."""
    if (outer := _CURRENT.get()) is not None:
        with contextlib.ExitStack() as stack:
            outer.serve(functions, search, stack)
            yield outer
        return
    models = Models(functions)
    run = Run(pool_of(device), limit, tidy=models.tidy, is_fit=False)
    with run, state_restored_on(MemoryBudgetError, functions), contextlib.ExitStack() as stack:
        assert run.budget is not None
        stack.enter_context(models.served(run, search.least_bytes()))
        session = Session(run, limit, models, stack)
        if (needed := Room(run.pool, run.budget, models.held_bytes).base + search.least_bytes()) > run.budget:
            raise MemoryBudgetError(Room.limit_for(needed), run.budget, _RAW_REMEDY)
        stack.callback(_CURRENT.reset, _CURRENT.set(session))
        session.serve(functions, search, stack)
        yield session
    if obstacle := next((each.sizer.obstacle for each in session.evaluators if each.sizer.obstacle), None):
        left_to_upstream(obstacle)
        if run.report.peak_bytes > run.budget:
            warn(
                f"The search took {format_bytes(run.report.peak_bytes)}, and {format_bytes(run.budget)} was allowed. "
                f"Its batches could not be sized: {obstacle}. Lower batch_limit or max_batch_size."
            )
