"""The five drop-ins. Each reads BoTorch's arguments, and runs the search while its functions are `served`."""

import contextlib
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from botorch.acquisition import OneShotAcquisitionFunction
from botorch.optim import optimize
from torch import Tensor

from safefit._core.memory.sizes import MemoryLimit, parse_limit
from safefit._core.serving import left_to_upstream, upstream_function
from safefit._core.tracebacks import unpinning
from safefit._gp.acquisition.discrete import best_choices
from safefit._gp.acquisition.search import Search
from safefit._gp.acquisition.session import served
from safefit._gp.upstream.standins import renamed
from safefit._gp.upstream.threads import evaluation_lock, process_settings_kept

Result = tuple[Tensor, Tensor | None]
Function = TypeVar("Function", bound=Callable[..., Result])

_UPSTREAM: dict[str, Callable[..., Result]] = {}


def _drop_in(module: str) -> Callable[[Function], Function]:
    """Make a function an entry point, with the signature of its namesake in `module` and a `memory_limit`."""

    def decorate(function: Function) -> Function:
        _UPSTREAM[function.__name__] = upstream = upstream_function(module, function.__name__)
        theirs, limit = inspect.signature(upstream), inspect.signature(function).parameters["memory_limit"]
        entry: Any = unpinning(process_settings_kept()(evaluation_lock()(function)))
        entry.__signature__ = theirs.replace(
            parameters=sorted([*theirs.parameters.values(), limit], key=lambda parameter: parameter.kind)
        )
        return entry

    return decorate


@_drop_in("botorch.optim.optimize")
def optimize_acqf(*args: Any, memory_limit: MemoryLimit = None, **kwargs: Any) -> Result:
    """Optimise an acquisition function. It takes every argument of BoTorch's function of this name.

    The search is BoTorch's own. The differences are in how the function is evaluated:

    1. Each batch is split into chunks that fit in `memory_limit`, and these are halved if memory runs out all the
       same. The sizes come from trying a copy of the function. One that is no Module is tried only if `memory_limit`
       is given, as it may have state that a copy shares.
    2. Exact GPs predict from the lean factor that `safefit.predict` uses, and what an evaluation would repeat for the
       training rows and the baseline is done once.
    3. The caches that the call has made are dropped and memory is released at the end, also after an error.

    Args:
        args, kwargs: BoTorch's: `acq_function`, `bounds`, `q`, `num_restarts`, `raw_samples` and the rest.
        memory_limit: Extra working memory that the call may take on the device of `bounds`.

    Returns:
        The candidates and their acquisition values, as from BoTorch.

    Raises:
        MemoryBudgetError: If the raw samples do not fit, or the function cannot be evaluated even at one point.

    Example:
        candidates, value = safefit.optimize_acqf(
            qLogExpectedImprovement(model, y.max()), bounds, q=4, num_restarts=10, raw_samples=512, memory_limit="2G"
        )
    """
    return _search_within_bounds("optimize_acqf", args, kwargs, memory_limit)


@_drop_in("botorch.optim.optimize")
def optimize_acqf_mixed(*args: Any, memory_limit: MemoryLimit = None, **kwargs: Any) -> Result:
    """Optimise an acquisition function once for each setting of some fixed features, and keep the best.

    It takes every argument of BoTorch's function of this name, and differs from it as `safefit.optimize_acqf` does.

    Args:
        args, kwargs: BoTorch's: `acq_function`, `bounds`, `q`, `num_restarts`, `fixed_features_list` and the rest.
        memory_limit: Extra working memory that the call may take on the device of `bounds`.

    Returns:
        The candidates and their acquisition value, as from BoTorch.

    Raises:
        MemoryBudgetError: If the raw samples do not fit, or the function cannot be evaluated even at one point.

    Example:
        candidates, value = safefit.optimize_acqf_mixed(function, bounds, 2, 10, [{0: 0.0}, {0: 1.0}], raw_samples=512)
    """
    return _search_within_bounds("optimize_acqf_mixed", args, kwargs, memory_limit)


@_drop_in("botorch.optim.optimize_mixed")
def optimize_acqf_mixed_alternating(*args: Any, memory_limit: MemoryLimit = None, **kwargs: Any) -> Result:
    """Optimise an acquisition function by alternating steps in its discrete and its continuous features.

    It takes every argument of BoTorch's function of this name, and differs from it as `safefit.optimize_acqf` does.

    Args:
        args, kwargs: BoTorch's: `acq_function`, `bounds`, `discrete_dims`, `cat_dims` and the rest.
        memory_limit: Extra working memory that the call may take on the device of `bounds`.

    Returns:
        The candidates and their acquisition value, as from BoTorch.

    Raises:
        MemoryBudgetError: If the raw samples do not fit, or the function cannot be evaluated even at one point.

    Example:
        candidate, value = safefit.optimize_acqf_mixed_alternating(function, bounds, {0: [0, 1, 2]}, memory_limit="1G")
    """
    return _search_within_bounds("optimize_acqf_mixed_alternating", args, kwargs, memory_limit)


@_drop_in("botorch.optim.optimize")
def optimize_acqf_list(*args: Any, memory_limit: MemoryLimit = None, **kwargs: Any) -> Result:
    """Find one candidate for each of several acquisition functions, with the earlier candidates pending.

    It takes every argument of BoTorch's function of this name, and differs from it as `safefit.optimize_acqf` does.

    Args:
        args, kwargs: BoTorch's: `acq_function_list`, `bounds`, `num_restarts`, `raw_samples` and the rest.
        memory_limit: Extra working memory that the call may take on the device of `bounds`.

    Returns:
        The candidates and their acquisition values, as from BoTorch.

    Raises:
        MemoryBudgetError: If the raw samples do not fit, or a function cannot be evaluated even at one point.

    Example:
        candidates, values = safefit.optimize_acqf_list([first, second], bounds, 10, 512, memory_limit="1G")
    """
    return _search_within_bounds("optimize_acqf_list", args, kwargs, memory_limit)


@_drop_in("botorch.optim.optimize")
def optimize_acqf_discrete(*args: Any, memory_limit: MemoryLimit = None, **kwargs: Any) -> Result:
    """Find the best of a set of choices, one after another if q > 1.

    It takes every argument of BoTorch's function of this name, and differs from it as `safefit.optimize_acqf` does.
    The choices are never copied: each takes one byte, whatever `X_avoid` and the constraints are.

    Args:
        args, kwargs: BoTorch's: `acq_function`, `q`, `choices`, `max_batch_size`, `unique` and the rest.
        memory_limit: Extra working memory that the call may take on the device of `choices`.

    Returns:
        The chosen rows and their acquisition values, as from BoTorch.

    Raises:
        MemoryBudgetError: If the function cannot be evaluated even at one point.

    Example:
        candidates, values = safefit.optimize_acqf_discrete(function, q=4, choices=table, memory_limit="256M")
    """
    upstream, limit = _UPSTREAM["optimize_acqf_discrete"], parse_limit(memory_limit)
    call = inspect.signature(upstream).bind(*args, **kwargs)
    call.apply_defaults()
    given = call.arguments
    if not isinstance(choices := given["choices"], Tensor):
        return _unserved(upstream, args, kwargs)
    with served([given["acq_function"]], choices.device, limit, Search.among(given)) as (functions, _):
        (given["acq_function"],) = functions
        return best_choices(given) or upstream(*call.args, **call.kwargs)


def _search_within_bounds(name: str, args: tuple[Any, ...], kwargs: dict[str, Any], memory_limit: object) -> Result:
    upstream, limit = _UPSTREAM[name], parse_limit(memory_limit)
    call = inspect.signature(upstream).bind(*args, **kwargs)
    given = call.arguments
    several = next((key for key in ("acq_function_list", "acq_function_sequence") if given.get(key)), None)
    functions = given[several] if several else [given.get("acq_function")]
    options = given.get("options") or {}
    if not (isinstance(given["bounds"], Tensor) and isinstance(options, Mapping) and isinstance(functions, Iterable)):
        return _unserved(upstream, args, kwargs)
    functions = list(functions)
    search = Search.within_bounds(call, functions)
    with contextlib.ExitStack() as stack:
        functions, budget = stack.enter_context(served(functions, given["bounds"].device, limit, search))
        if any(isinstance(function, OneShotAcquisitionFunction) for function in functions):
            # Their starting points come from a search of its own, which looks this name up when it begins.
            stack.enter_context(renamed(optimize, "optimize_acqf", optimize_acqf))
        if several:
            given[several] = functions
        elif "acq_function" in given:
            (given["acq_function"],) = functions
        if limits := search.batch_limits(budget):
            given["options"] = {**limits, **options}
        return upstream(*call.args, **call.kwargs)


def _unserved(upstream: Callable[..., Result], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Result:
    """Pass on a call whose arguments are not of BoTorch's types. It says what is wrong."""
    left_to_upstream("its arguments are not of the types that BoTorch documents")
    return upstream(*args, **kwargs)
