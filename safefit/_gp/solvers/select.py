"""The table of solvers."""

from safefit._gp.kernels.sizing import Survey
from safefit._gp.solvers.base import Solver
from safefit._gp.solvers.cg import ConjugateGradients
from safefit._gp.solvers.cholesky import Cholesky
from safefit._gp.solvers.dense import Dense
from safefit._gp.solvers.structured import Structured

# The fastest first, among those that apply to one model.
SOLVERS: tuple[type[Solver], ...] = (Structured, Dense, Cholesky, ConjugateGradients)


def ranked_solvers(model: Survey, budget: int) -> list[Solver]:
    """List every solver that is right for the model, the exact ones first. A plan takes the first that fits."""
    return sorted((each for kind in SOLVERS for each in kind.candidates(model, budget)), key=lambda s: not s.is_exact)
