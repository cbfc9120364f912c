"""Evaluating an acquisition function in chunks, beneath whichever search calls it."""

import contextlib
from collections.abc import Callable
from typing import Any

from torch import Tensor

from safefit._core.backoff import with_backoff
from safefit._core.run import Run
from safefit._gp.acquisition.garbage import FantasyCollector
from safefit._gp.acquisition.sizing import Sizer, needs_gradient
from safefit._torch.chunking import in_chunks
from safefit._torch.solves import SolveGuard, chunked_solves


class Evaluator:
    """Stands in for one function. BoTorch's own batch limits rest on the same fact: t-batches are independent.

    Args:
        evaluate: The function itself.
        stack: Lasts as long as the call.
    """

    def __init__(
        self,
        evaluate: Callable[..., Tensor],
        sizer: Sizer,
        garbage: FantasyCollector,
        run: Run,
        stack: contextlib.ExitStack,
    ) -> None:
        self._evaluate, self.sizer, self._garbage, self._run, self._stack = evaluate, sizer, garbage, run, stack
        self._guard: SolveGuard | None = None
        self._is_busy = self._covers_all_solves = False

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        X = args[0] if args else kwargs.get("X")
        if self._is_busy or len(args) + len(kwargs) != 1 or not isinstance(X, Tensor) or X.dim() < 2 or not X.numel():
            return self._evaluate(*args, **kwargs)
        self._is_busy = True
        try:
            return with_backoff(lambda: self._in_chunks(X), lambda: self._shrink(X), self._run.pool)
        finally:
            self._is_busy = False

    def _in_chunks(self, X: Tensor) -> Tensor:
        size, with_gradient = self.sizer.size_for(X), needs_gradient(X)

        def evaluate(chunk: Tensor) -> Tensor:
            self.sizer.collect()
            with self.sizer.room.models_kept():
                return self._evaluate(chunk)

        if X.is_cpu:
            return evaluate(X) if size is None or size >= len(X) else in_chunks(evaluate, size)(X)
        # On an accelerator the backward pass is taken in here too, where it can be guarded and tried again.
        if size is None and with_gradient and not self._covers_all_solves:
            self._stack.enter_context(chunked_solves(True))
            self._covers_all_solves = True
        self._guard = self._guard or SolveGuard(X.device)
        with self._guard.covering(self.sizer.kind_of(X), min(size or len(X), len(X))):
            return evaluate(X) if size is None else in_chunks(evaluate, size)(X)

    def _shrink(self, X: Tensor) -> None:
        if not self.sizer.halve(X) and self._garbage.always:
            raise self._run.ran_out("Free some memory, or lower q or the number of samples.")
        self._garbage.always = True


class Proxy:
    """Stands in for a function that has no `forward` to be replaced. BoTorch asks only that it be callable."""

    def __init__(self, function: Any, evaluator: Evaluator) -> None:
        vars(self).update(_function=function, _evaluator=evaluator)

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        return self._evaluator(*args, **kwargs)

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # BoTorch branches on `isinstance`.
        return self._function.__class__

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_function"), name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._function, name, value)

    def __eq__(self, other: object) -> bool:
        return other is self or self._function == other

    def __hash__(self) -> int:
        return hash(self._function)
