"""What the generator asks of a job, and of a family of them.

A family is a module with two functions. `draw(rng)` makes a Job from a `random.Random`, and touches no data. `warm()`
pays, on one thread, the costs that a process pays only once: both libraries' imports, and a tiny call of each kind.
"""

import dataclasses
import math
import random
from typing import Any

from benchmarks.harness import MIB
from safefit import MemoryBudgetError

LOWEST_LIMIT = 16 * MIB


@dataclasses.dataclass(frozen=True, kw_only=True)
class Job:
    """One call, to be made by upstream and by safefit, each in a fork of its own. Its fields describe it in the log."""

    limit: int

    def prepare(self, ours: bool) -> Any:
        """Make the data and the model, the same each time. This is not measured."""
        raise NotImplementedError

    def upstream(self, prepared: Any) -> Any:
        raise NotImplementedError

    def safefit(self, prepared: Any) -> Any:
        """Make the same call with `memory_limit=self.limit`."""
        raise NotImplementedError

    def answer(self, prepared: Any, result: Any) -> Any:
        """Reduce either library's result to something small that can be pickled. This is not measured."""
        return result

    def uncounted(self, result: Any) -> int:
        """Count the bytes of a result that the budget leaves out, such as predictions."""
        return 0

    def mismatch(self, ours: Any, theirs: Any, is_approximate: bool) -> str:
        """Say what is wrong with safefit's answer, or nothing. It `is_approximate` after a FallbackWarning."""
        raise NotImplementedError

    def remedied(self, error: MemoryBudgetError) -> list["Job"]:
        """Make a job for each remedy that the refusal names. All must succeed."""
        return [dataclasses.replace(self, limit=error.needed)]

    def __str__(self) -> str:
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self) if field.name != "limit"}
        return f"{type(self).__name__}({', '.join(f'{name}={value}' for name, value in values.items())})"


def log_uniform(rng: random.Random, low: float, high: float) -> int:
    return round(math.exp(rng.uniform(math.log(low), math.log(high))))


def draw_limit(rng: random.Random) -> int:
    """Draw a limit from 16 MiB to ample, most often a tight one."""
    return (2048 if rng.random() < 0.1 else log_uniform(rng, LOWEST_LIMIT // MIB, 400)) * MIB
