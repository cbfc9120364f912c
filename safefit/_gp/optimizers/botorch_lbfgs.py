"""BoTorch's own SciPy routine, so that its models follow upstream's path."""

from safefit._gp.arguments import SCIPY_SETTINGS
from safefit._gp.optimizers.base import Optimizer, Outcome, Problem
from safefit._gp.optimizers.user_routine import call_routine
from safefit._gp.upstream.private import is_batched


class BoTorchLBFGS(Optimizer):
    name, accepts = "L-BFGS-B", SCIPY_SETTINGS

    def applies(self, problem: Problem) -> bool:
        return problem.view.is_botorch and not problem.is_estimate

    def run(self, problem: Problem) -> Outcome:
        from botorch.optim.fit import fit_gpytorch_mll_scipy

        self.name = str(problem.settings.get("method", self.name))
        return call_routine(fit_gpytorch_mll_scipy, problem, is_batched(problem.view.model), needs_exact_loss=True)
