"""L-BFGS-B in well-scaled coordinates, for a loss that is estimated.

The probe vectors are fixed, so the loss is smooth. A line search stalls once it is down to their error.
"""

from safefit._gp.arguments import SCIPY_SETTINGS
from safefit._gp.optimizers.base import Optimizer, Outcome, Problem
from safefit._gp.optimizers.closure import Closure
from safefit._gp.optimizers.coordinates import Coordinates
from safefit._gp.optimizers.minimize import scaled_minimize

_OPTIONS = {"maxiter": 200, "maxls": 5, "ftol": 2e-5}


class ScaledLBFGS(Optimizer):
    name, accepts = "L-BFGS-B", SCIPY_SETTINGS

    def applies(self, problem: Problem) -> bool:
        return True

    def run(self, problem: Problem) -> Outcome:
        closure, settings = Closure(problem), problem.settings_besides_the_search_space()
        self.name = str(settings.get("method", self.name))
        if self.name == "L-BFGS-B":
            settings["options"] = _OPTIONS | (settings.get("options") or {})
        coordinates = Coordinates(problem.view.mll, closure.parameters)
        return Outcome(
            scaled_minimize(closure, coordinates, problem.bounds, problem.checkpointer.save_if_due, **settings)
        )
