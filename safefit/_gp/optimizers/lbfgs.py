"""SciPy's L-BFGS-B on the raw parameters of a plain GPyTorch model (Byrd et al. 1995)."""

from collections.abc import Sequence

from linear_operator.settings import cholesky_max_tries
from torch import Tensor

from safefit._gp.arguments import SCIPY_SETTINGS
from safefit._gp.optimizers.base import Optimizer, Outcome, Problem
from safefit._gp.optimizers.closure import Closure
from safefit._gp.optimizers.minimize import scipy_minimize
from safefit._gp.upstream.threads import evaluation_lock

# GPyTorch's own number. Importing BoTorch raises it, until the jitter is a thousand times the least noise.
_FLOAT32_JITTER_TRIES = 3


class LBFGS(Optimizer):
    name, accepts = "L-BFGS-B", SCIPY_SETTINGS

    def applies(self, problem: Problem) -> bool:
        return not problem.is_estimate

    def run(self, problem: Problem) -> Outcome:
        self.name = str(problem.settings.get("method", self.name))
        closure, settings = Closure(problem, needs_exact_loss=True), problem.settings_besides_the_search_space()
        # In float32, a matrix that cannot be factorised says more about the precision than about the point.
        patient = not problem.view.can_upcast or problem.objective is None

        def evaluate() -> tuple[Tensor, Sequence[Tensor | None]]:
            with evaluation_lock(problem.ranks.size):
                tries = cholesky_max_tries.value()
                with cholesky_max_tries(tries if patient else min(tries, _FLOAT32_JITTER_TRIES)):
                    return closure()

        on_best = problem.checkpointer.save_if_due
        return Outcome(
            scipy_minimize(evaluate, closure.parameters, problem.bounds, on_best, patient=patient, **settings)
        )
