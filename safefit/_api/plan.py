"""`plan`: what a fit would do, without running it."""

from safefit._api.frameworks import frameworks_for
from safefit._core.memory.sizes import MemoryLimit
from safefit._core.reporting.plan import Plan
from safefit._core.tracebacks import unpinning


@unpinning
def plan(
    model: object, X: object = None, y: object = None, memory_limit: MemoryLimit = None, *, eval_set: object = None
) -> Plan:
    """Say how a model would be fitted and how much memory that would take. The model is not changed.

    Args:
        model: A marginal log likelihood, an exact GP, or an XGBoost estimator.
        X: An estimator's table, file or batches, or a variational GP's DataLoader. An exact GP holds its data.
        y: An estimator's targets, or the name of their column, unless they are in its batches.
        memory_limit: As for `fit_gpytorch_mll`. An estimator's own is the default.
        eval_set: As for an estimator's `fit`.

    Returns:
        A `Plan`, with `strategy`, `details`, `device`, `estimated_bytes`, `limit_bytes` and `fallbacks`.

    Raises:
        MemoryBudgetError: If no way of fitting it stays inside the limit.
        TypeError: If the model is none of those.

    Example:
        print(safefit.plan(mll, memory_limit="64M"))
    """
    for framework in frameworks_for(model):
        if (made := framework.plan(model, X, y, eval_set, memory_limit)) is not None:
            return made
    raise TypeError(f"safefit.plan takes a GP, its MLL or an XGBoost estimator, not a {type(model).__name__}.")
