"""`plan`: what a fit would do, without running it."""

from typing import Any

from safefit._memory.plan import Plan
from safefit._memory.sizes import MemoryLimit, parse_limit
from safefit._memory.tracebacks import unpinning
from safefit._models import loaded_classes


@unpinning
def plan(model: Any, X: Any = None, y: Any = None, memory_limit: MemoryLimit = None, *, eval_set: Any = None) -> Plan:
    """Say how a model would be fitted and how much memory that would take. The model is not changed.

    Args:
        model: A marginal log likelihood, an exact GP, or an XGBoost estimator.
        X: An estimator's table or batches, or a variational GP's DataLoader. An exact GP holds its data.
        y: An estimator's targets, unless they are in its batches.
        memory_limit: As for `fit_gpytorch_mll`. An estimator's own is the default.
        eval_set: As for an estimator's `fit`.

    Returns:
        An object with `strategy`, `details`, `device`, `estimated_bytes`, `limit_bytes` and `fallbacks`.

    Raises:
        MemoryBudgetError: If no way of fitting it stays inside the limit.
    """
    if isinstance(model, loaded_classes("xgboost.XGBModel")):
        from safefit._boosting.data import Data
        from safefit._boosting.planner import Planner
        from safefit._boosting.tables import is_dask

        if X is None:
            raise TypeError("An estimator's plan depends on its data. Call safefit.plan(model, X, y).")
        limit = parse_limit(getattr(model, "memory_limit", None) if memory_limit is None else memory_limit)
        arguments = {"X": X, "y": y, "eval_set": eval_set}
        if is_dask(X):
            from safefit._boosting.cluster.fit import ClusterFit

            return ClusterFit(model, arguments, None, None).plan(limit)
        return Planner(model, Data(model, arguments), limit).plan()
    if not isinstance(model, loaded_classes("gpytorch.Module")):
        raise TypeError(f"safefit.plan takes a GP, its MLL or an XGBoost estimator, not a {type(model).__name__}.")
    if y is not None or eval_set is not None:
        raise TypeError(
            "A GP's plan takes no y or eval_set. An exact GP holds its data, and a variational one takes X=loader."
        )
    from safefit._gp.job import Job
    from safefit._gp.models import mll_for

    return Job(mll_for(model), X, memory_limit).plan()
