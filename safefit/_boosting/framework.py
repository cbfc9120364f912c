"""What the shared entry points do with XGBoost's models. The heavy modules load on first use."""

from safefit._boosting.boosters import Release, ToCpu
from safefit._boosting.upstream import XGBModel
from safefit._core.framework import Framework
from safefit._core.graph import Rule
from safefit._core.memory.sizes import Limit, MemoryLimit, parse_limit
from safefit._core.reporting.plan import Plan
from safefit._core.reporting.results import Prediction
from safefit._tables.arrays import is_dask


class Boosting(Framework):
    def plan(self, model: object, X: object, y: object, eval_set: object, memory_limit: MemoryLimit) -> Plan | None:
        from safefit._boosting.planning.ladder import Ladder

        if not isinstance(model, XGBModel):
            return None
        if X is None:
            raise TypeError("An estimator's plan depends on its data. Call safefit.plan(model, X, y).")
        limit = parse_limit(getattr(model, "memory_limit", None) if memory_limit is None else memory_limit)
        arguments = {"X": X, "y": y, "eval_set": eval_set}
        if is_dask(X):
            from safefit._boosting.dask.plan import ClusterPlan

            return ClusterPlan(model, arguments, limit).fullest_worker
        return Ladder(model, arguments, limit).plan()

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
        from safefit._boosting.predict.chunks import predict_in_chunks

        return Prediction(predict_in_chunks(model, X, method, out, limit, progress), None)

    def plain_rule(self) -> Rule:
        from safefit._boosting.predict.plain import Plain

        return Plain()

    def release_rule(self) -> Rule:
        return Release()

    def cpu_rule(self, copy: bool) -> Rule:
        return ToCpu(copy)


FRAMEWORK = Boosting()
