"""What the shared entry points do with GPs. The heavy modules load on first use."""

from gpytorch import Module as GPyTorchModule
from torch.nn import Module

from safefit._core.framework import Framework
from safefit._core.graph import Rule
from safefit._core.memory.sizes import Limit, MemoryLimit
from safefit._core.reporting.plan import Plan
from safefit._core.reporting.results import Prediction
from safefit._gp.upstream.caches import DropCaches, free_orphaned_strategies


class GaussianProcesses(Framework):
    def plan(self, model: object, X: object, y: object, eval_set: object, memory_limit: MemoryLimit) -> Plan | None:
        from safefit._gp.training import plan_of

        if not isinstance(model, GPyTorchModule):
            return None
        if y is not None or eval_set is not None:
            raise TypeError(
                "A GP's plan takes no y or eval_set. An exact GP holds its data, and a variational one takes X=loader."
            )
        return plan_of(model, X, memory_limit)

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
        from safefit._gp.posterior.marginals import predict_gp

        parts = model.modules() if isinstance(model, Module) else ()
        is_gp = any(isinstance(part, GPyTorchModule) or hasattr(type(part), "posterior") for part in parts)
        if not is_gp:
            return None
        if method is not None or out is not None:
            raise ValueError(
                "method= and out= are for XGBoost models. A GP returns its mean and variance: leave them out."
            )
        return predict_gp(model, X, noisy, variance, limit, progress)

    def release_rule(self) -> Rule:
        return DropCaches()

    def cpu_rule(self, copy: bool) -> Rule:
        return DropCaches()

    def break_cycles(self) -> bool:
        return free_orphaned_strategies()


FRAMEWORK = GaussianProcesses()
