"""`plan`: what a fit would do, without running it."""

import sys
from typing import Any

from safefit._memory.plan import Plan
from safefit._memory.sizes import MemoryLimit
from safefit._memory.tracebacks import unpinning


@unpinning
def plan(model: Any, X: Any = None, y: Any = None, memory_limit: MemoryLimit = None) -> Plan:
    """Say how a GP would be fitted and how much memory that would take. The model is not changed.

    Args:
        model: A marginal log likelihood, or an exact GP.
        X: For a variational GP, the DataLoader that it would be fitted on. An exact GP holds its data.
        y: Not used for a GP.
        memory_limit: As for `fit_gpytorch_mll`.

    Returns:
        An object with `strategy`, `details`, `device`, `estimated_bytes`, `limit_bytes` and `fallbacks`.

    Raises:
        MemoryBudgetError: If no way of fitting it stays inside the limit.
    """
    gpytorch = sys.modules.get("gpytorch")
    if gpytorch is None or not isinstance(model, gpytorch.Module):
        raise TypeError(f"safefit.plan takes a GP or its marginal log likelihood, not a {type(model).__name__}.")
    if y is not None:
        raise TypeError("A GP's plan takes no y. An exact GP holds its data, and a variational one takes X=loader.")
    from safefit._gp.job import Job
    from safefit._gp.models import mll_for

    return Job(mll_for(model), X, memory_limit).plan()
