"""What the shared entry points ask of a framework."""

import contextlib
from collections.abc import Callable
from contextlib import AbstractContextManager

from safefit._core.graph import Rule
from safefit._core.memory.pool import Pool
from safefit._core.memory.sizes import Limit, MemoryLimit
from safefit._core.reporting.plan import Plan
from safefit._core.reporting.results import Prediction


class Framework:
    """One library's part in `plan`, `predict`, `to_cpu`, `release` and `scope`. The defaults take none."""

    def plan(self, model: object, X: object, y: object, eval_set: object, memory_limit: MemoryLimit) -> Plan | None:
        """Plan the fit of a model, or return None if it is not one that this framework fits."""
        return None

    def predict(
        self,
        model: object,
        X: object,
        noisy: bool,
        variance: bool,
        limit: Limit,
        progress: bool | str,
        method: str | None = None,
        out: object = None,
    ) -> Prediction | None:
        """Predict inside the limit, or return None if the model is not one that this framework predicts from."""
        return None

    def release_rule(self) -> Rule:
        """Make the rule that drops its objects' caches."""
        return Rule()

    def cpu_rule(self, copy: bool) -> Rule:
        """Make the rule that moves its objects to the CPU, in place or into a copy."""
        return Rule()

    def plain_rule(self) -> Rule:
        """Make the rule that turns a copy's objects into those of upstream's classes."""
        return Rule()

    def accelerators(self) -> list[Pool]:
        """List the devices on which it may hold memory, without starting any."""
        return []

    def scope(self) -> AbstractContextManager[Callable[[], tuple[str, ...]]]:
        """Guard a user's own code. Afterwards, the function that this gives names what holds memory from inside."""
        return contextlib.nullcontext(tuple)

    def break_cycles(self) -> bool:
        """Break the cycles that run through native code, unseen by the collector, and say whether there were any."""
        return False
