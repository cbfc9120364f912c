"""The table of solvers."""

from dataclasses import replace

from safefit._gp.kernels.prior import Route
from safefit._gp.kernels.sizing import Survey
from safefit._gp.solvers.base import Solver
from safefit._gp.solvers.cg import ConjugateGradients
from safefit._gp.solvers.cholesky import Cholesky
from safefit._gp.solvers.dense import Dense
from safefit._gp.solvers.kronecker import Kronecker
from safefit._gp.solvers.low_rank import LowRank
from safefit._gp.solvers.structured import Structured

# The fastest first, among those that apply to one model.
SOLVERS: tuple[type[Solver], ...] = (Kronecker, LowRank, Structured, Dense, Cholesky, ConjugateGradients)


def ranked_solvers(model: Survey, budget: int) -> list[Solver]:
    """List every solver that is right for the model, the exact ones first. A plan takes the first that fits."""
    found = [each for kind in SOLVERS for each in kind.candidates(model, budget)]
    if model.route is Route.STATIONARY and model.covariance is not None:
        # Tuned tiles hold several copies of the inputs, and the kernel's own tiles none.
        general = replace(model, route=Route.KERNEL)
        found += [each for kind in (Cholesky, ConjugateGradients) for each in kind.candidates(general, budget)]
    return sorted(found, key=lambda solver: not solver.is_exact)
