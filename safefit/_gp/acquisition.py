"""The drop-in for `botorch.optim.optimize_acqf`."""

import contextlib
import functools
import importlib.util
import inspect
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import botorch
import scipy
import torch
from botorch.acquisition import AcquisitionFunction, OneShotAcquisitionFunction, qKnowledgeGradient
from botorch.generation.gen import gen_candidates_scipy
from botorch.optim import optimize
from botorch.optim.initializers import gen_one_shot_kg_initial_conditions
from packaging.version import Version
from torch import Tensor
from torch.nn import Module

from safefit._core.backoff import is_out_of_memory, with_backoff
from safefit._core.errors import MemoryBudgetError, warn
from safefit._core.memory.host import HOST, HOST_SLACK
from safefit._core.memory.reclaim import reclaim_everything
from safefit._core.memory.sizes import MIB, MemoryLimit, format_bytes, parse_limit
from safefit._core.run import Run
from safefit._core.tracebacks import unpinning
from safefit._gp.upstream.caches import collect_young, drop_caches, scratch_copy
from safefit._gp.upstream.threads import evaluation_lock, process_settings_kept
from safefit._torch.accelerator import pool_of, preserved_random_state
from safefit._torch.chunking import in_chunks
from safefit._torch.peaks import peak_of
from safefit._torch.solves import SolveGuard, chunked_solves, is_far_from_the_limit


def _botorchs_own() -> Callable[..., tuple[Tensor, Tensor | None]]:
    """Find BoTorch's function, even if its name now holds a wrapper that leads back to safefit's."""
    home: Any = optimize
    if getattr(home.optimize_acqf, "__globals__", None) is not vars(home):
        spec = home.__spec__
        spec.loader.exec_module(home := importlib.util.module_from_spec(spec))
    return home.optimize_acqf


_upstream = _botorchs_own()
_UPSTREAM = inspect.signature(_upstream)
# On the host, scoring more raw samples at once than this holds is no faster.
_AMPLE_ON_HOST = 128 * MIB
_TRIAL_BATCH = 8
_GARBAGE_SHARE, _MOST_GARBAGE = 0.2, 256 * MIB
_INNER_SAMPLES, _INNER_RESTARTS = 1024, 20  # BoTorch's defaults for the knowledge gradient.


@unpinning
@process_settings_kept()
@evaluation_lock()
def optimize_acqf(*args: Any, memory_limit: MemoryLimit = None, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
    """Optimise an acquisition function. It takes every argument of BoTorch's function of this name.

    It differs from BoTorch's in these ways:

    1. `init_batch_limit` and `batch_limit`, unless they are in `options`, are sized to fit in `memory_limit`, and are
       halved if memory runs out all the same. So is the knowledge gradient's `raw_inner_samples`. The sizes come from
       trying a copy of the function. One that is no Module is tried only if `memory_limit` is given, as it may have
       state that a copy shares. If the trial is left out or fails, the sizes start as BoTorch's.
    2. The models' caches are dropped and memory is released at the end, also after an error.

    Args:
        args, kwargs: BoTorch's: `acq_function`, `bounds`, `q`, `num_restarts`, `raw_samples` and the rest.
        memory_limit: Extra working memory that the call may take on the device of `bounds`.

    Returns:
        The candidates and their acquisition values, as from BoTorch.

    Raises:
        MemoryBudgetError: If the function cannot be evaluated even at one point within the limit.

    Example:
        candidates, value = safefit.optimize_acqf(
            qLogExpectedImprovement(model, y.max()), bounds, q=4, num_restarts=10, raw_samples=512, memory_limit="2G"
        )
    """
    call = _UPSTREAM.bind(*args, **kwargs)
    given = call.arguments
    limit, options = parse_limit(memory_limit), given.get("options") or {}
    sequence = given.get("acq_function_sequence") or [given["acq_function"]]
    if not (isinstance(given["bounds"], Tensor) and isinstance(options, Mapping) and isinstance(sequence, Iterable)):
        return _upstream(*args, **kwargs)  # It says what is wrong.
    functions, device = list(sequence), given["bounds"].device
    pending = [(function, getattr(function, "X_pending", None)) for function in functions if given.get("sequential")]

    # With any of these, BoTorch evaluates `batch_limit` points at once outside its search too.
    others = ("gen_candidates", "post_processing_func", "inequality_constraints", "equality_constraints")
    may_chunk = _restarts_are_one_problem() and not any(map(given.get, others))

    def tidy() -> None:
        drop_caches(functions)
        collect_young(())  # The fantasies of the last calls, in milliseconds.

    with Run(pool_of(device), limit, tidy=tidy, is_fit=False) as run:
        garbage = _FantasyCollector(functions, run)
        limits = _BatchLimits(given, dict(options), run, garbage)

        def attempt() -> tuple[Tensor, Tensor | None]:
            sized = dict(limits.sized_for(functions, tries_any=limit.given))
            if (inner := sized.pop("raw_inner_samples", _INNER_SAMPLES)) < _INNER_SAMPLES:
                given["ic_generator"] = functools.partial(_knowledge_gradient_starts, inner)
            if may_chunk and "batch_limit" in sized and sized["batch_limit"] < given["num_restarts"]:
                given["gen_candidates"] = functools.partial(_search_in_chunks, sized.pop("batch_limit"))
            if sized:
                given["options"] = {**sized, **options}
            with garbage.collected_between_calls(), chunked_solves(limits.may_solve_widely()):
                return _upstream(*call.args, **call.kwargs)

        def shrink() -> None:
            limits.halve()
            for function, points in pending:  # The attempt that failed may have left its first candidates pending.
                if getattr(function, "X_pending", None) is not points:
                    function.set_X_pending(points)
            drop_caches(functions)

        result = with_backoff(attempt, shrink, run.pool)
    if limits.obstacle and run.budget is not None and run.report.peak_bytes > run.budget:
        warn(
            f"optimize_acqf took {format_bytes(run.report.peak_bytes)}, and {format_bytes(run.budget)} was allowed. "
            f"Its batches could not be sized: {limits.obstacle}. Set init_batch_limit and batch_limit in options."
        )
    return result


optimize_acqf.__signature__ = _UPSTREAM.replace(  # type: ignore[attr-defined]
    parameters=sorted(
        [*_UPSTREAM.parameters.values(), inspect.signature(optimize_acqf).parameters["memory_limit"]],
        key=lambda parameter: parameter.kind,
    )
)


def _restarts_are_one_problem() -> bool:
    """Tell whether BoTorch's batched L-BFGS-B is off. A restart's path then depends on the rest of its batch."""
    return Version(botorch.__version__).release < (0, 18) or Version(scipy.__version__).release >= (1, 18)


def _search_in_chunks(size: int, starts: Tensor, function: AcquisitionFunction, **kwargs: Any) -> tuple[Tensor, Tensor]:
    """Search from all the starts together, as BoTorch would, and evaluate `size` of them at a time."""
    return gen_candidates_scipy(starts, in_chunks(function, size), **kwargs)  # type: ignore[arg-type]


def _knowledge_gradient_starts(inner_samples: int, *, options: dict[str, Any], **kwargs: Any) -> Tensor | None:
    """Generate the knowledge gradient's starting points.

    Among the call's own options, `raw_inner_samples` would reach SciPy and switch its batched optimiser off.
    """
    return gen_one_shot_kg_initial_conditions(options=options | {"raw_inner_samples": inner_samples}, **kwargs)


class _FantasyCollector:
    """Collects the fantasy models that each call of a look-ahead function leaves behind in a reference cycle."""

    def __init__(self, functions: list[AcquisitionFunction], run: Run) -> None:
        self.always = False
        self._functions, self._pool = list(filter(_is_module, functions)), run.pool
        self._allowed, self._floor = min(_GARBAGE_SHARE * (run.budget or 0), _MOST_GARBAGE), run.pool.used()

    def collect(self, *_: object) -> None:
        """Collect once there is more garbage than its share of the budget, and cheaply if that is enough."""
        if self.always or self._pool.used() > self._floor + self._allowed:
            collect_young(module for function in self._functions for module in function.modules())
            HOST.trim()
        if self._pool.used() > self._floor + self._allowed:
            reclaim_everything()
            self._floor = self._pool.used()
        self._floor = min(self._floor, self._pool.used())

    @contextlib.contextmanager
    def collected_between_calls(self) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            for function in self._functions:
                hooks.enter_context(Module.register_forward_pre_hook(function, self.collect))
            yield


class _BatchLimits:
    """Sizes the batch limits that the user left out of `options`.

    Attributes:
        obstacle: Why they could not be sized, if so.
    """

    def __init__(self, given: dict[str, Any], options: dict[str, Any], run: Run, garbage: _FantasyCollector) -> None:
        self._given, self._options, self._run, self._budget = given, options, run, run.budget or 0
        self._limits: dict[str, int] | None = None
        self._garbage = garbage
        self._slack = HOST_SLACK if run.pool is HOST else 1
        self.obstacle: str | None = None
        self._guard = SolveGuard(given["bounds"].device)

    def sized_for(self, functions: list[AcquisitionFunction], tries_any: bool) -> dict[str, int]:
        """Return the limits, which are measured at the first call. Unless `tries_any`, only Modules are tried."""
        if self._limits is None:
            if tries_any or all(map(_is_module, functions)):
                self._limits = self._probe(functions)
            else:
                self._limits, self.obstacle = {}, "a function that is no Module is tried only with a memory_limit"
        return self._limits

    def may_solve_widely(self) -> bool:
        """Tell whether a solve could pass cuBLAS's limit. Without a trial, or with starts of the user's, any could."""
        given, limits = self._given, self._limits or {}
        if not limits or self.obstacle or given.get("ic_generator") or given.get("gen_candidates"):
            return self._run.pool is not HOST
        # The trials had at least one point a call. Sampling around the best and inner searches score more at once.
        inner = self._options.get("raw_inner_samples", _INNER_SAMPLES) * (
            "raw_inner_samples" in (*limits, *self._options)
        )
        most = max(*limits.values(), inner, given["num_restarts"], self._options.get("init_batch_limit", 0))
        return not is_far_from_the_limit(self._guard.widest * most)

    def _probe(self, functions: list[AcquisitionFunction]) -> dict[str, int]:
        try:
            # What the function says of points that BoTorch never chose is of no use to the caller.
            with (
                preserved_random_state(self._given["bounds"].device),
                warnings.catch_warnings(action="ignore"),
                self._guard.covering(),
            ):
                each = [self._measure(function) for function in functions]
        except Exception as error:  # If the call itself is at fault, BoTorch will say so.
            if isinstance(error, MemoryError) or is_out_of_memory(error):
                raise
            self.obstacle = f"at a trial point, the function raised {error!r}"
            return {}
        return {name: min(limits.get(name, size) for limits in each) for name, size in each[0].items()}

    def _unsized(self) -> dict[str, int]:
        """Return BoTorch's own values for the limits that are open."""
        given, options = self._given, self._options
        if "batch_limit" in options:  # BoTorch takes it for init_batch_limit too.
            return {}
        # With nonlinear constraints, BoTorch takes one restart at a time.
        limits = {} if given.get("nonlinear_inequality_constraints") else {"batch_limit": given["num_restarts"]}
        if "init_batch_limit" not in options and given.get("raw_samples"):
            limits["init_batch_limit"] = given["raw_samples"]
        return limits

    def halve(self) -> None:
        limits = self._limits or (self._unsized() if self.obstacle else {})
        halved = {name: max(self._least(name), size // 2) for name, size in limits.items()}
        if halved == limits and self._garbage.always:
            raise self._run.ran_out("Free some memory, or lower q or the number of samples.")
        self._limits, self._garbage.always = halved, True

    def _least(self, name: str) -> int:
        return self._options.get("num_inner_restarts", _INNER_RESTARTS) if name == "raw_inner_samples" else 1

    def _measure(self, function: Any) -> dict[str, int]:
        """Try a scratch copy, so that the function's own samples and the candidates stay upstream's."""
        given, options, limits = self._given, self._options, self._unsized()
        if "batch_limit" in options:
            return {}
        twin, q = scratch_copy(function), given["q"]
        one_shot = isinstance(twin, OneShotAcquisitionFunction)
        q = twin.get_augmented_q_batch_size(q) if one_shot else q
        if given.get("sequential") and q > 1 and not one_shot:
            pending = getattr(twin, "X_pending", None), self._points(1, q - 1)[0]
            twin.set_X_pending(torch.cat([points for points in pending if points is not None], -2))
            q = 1

        def with_gradient(count: int) -> None:
            X = self._points(count, q).requires_grad_()
            if (values := twin(X)).requires_grad:
                torch.autograd.grad(values.sum(), X, allow_unused=True)

        score = torch.no_grad()(lambda count: twin(self._points(count, q)))
        start = self._run.pool.used()
        first = int(self._slack * peak_of(lambda: score(1)))  # This fills the caches.
        room = int((1 - _GARBAGE_SHARE) * self._budget) - min(first, max(0, self._run.pool.used() - start))
        if first > self._budget:
            raise MemoryBudgetError(first, self._budget, "Raise memory_limit, or lower q or the number of samples.")
        if "batch_limit" in limits:
            step = with_gradient if options.get("with_grad", True) else score
            limits["batch_limit"] = self._most(step, room, limits["batch_limit"])
        if "init_batch_limit" in limits:
            ample = min(room, _AMPLE_ON_HOST) if self._run.pool is HOST else room
            limits["init_batch_limit"] = self._most(score, max(ample, first), limits["init_batch_limit"], first)
        if isinstance(twin, qKnowledgeGradient) and not (options.get("raw_inner_samples") or given.get("ic_generator")):
            inner = torch.no_grad()(lambda count: getattr(twin.model.posterior(self._points(count, 1)), "mean", None))
            limits["raw_inner_samples"] = max(self._least("raw_inner_samples"), self._most(inner, room, _INNER_SAMPLES))
        return limits

    def _most(self, work: Callable[[int], object], room: int, wanted: int, one: int | None = None) -> int:
        """Count how many fit, if `one` bytes are enough for one.

        A second trial spreads what they share over several.
        """

        def trial(count: int) -> int:
            self._garbage.collect()
            return max(1, int(self._slack * peak_of(lambda: work(count))))

        most = 0 if one is None else room // max(1, one)
        if most < 2:
            most = room // trial(1)
        if 1 < most < wanted:
            count = min(most, _TRIAL_BATCH)
            most = room * count // trial(count)
        return max(1, min(wanted, most))

    def _points(self, count: int, q: int) -> Tensor:
        """Make trial points.

        They are the caller's own starting points if there are any, as those meet the constraints.
        """
        starts = self._given.get("batch_initial_conditions")
        if starts is not None and starts.shape[1:-1] == (q,):
            return starts.detach()[[index % len(starts) for index in range(count)]]
        lower, upper = self._given["bounds"].nan_to_num(posinf=1, neginf=0)
        points = lower + (upper - lower) * torch.rand(count, q, len(lower)).to(lower)
        for feature, value in (self._given.get("fixed_features") or {}).items():
            points[..., feature] = torch.as_tensor(value).flatten()[0].item()
        return points


def _is_module(function: object) -> bool:
    """Tell whether it is a Module whose `__init__` has run.

    BoTorch asks no more of a function than that it be callable.
    """
    return "_forward_pre_hooks" in getattr(function, "__dict__", ())
