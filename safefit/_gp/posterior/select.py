"""The table of the kinds of factors."""

from gpytorch.models import ExactGP

from safefit._gp.exact.planner import Planner
from safefit._gp.posterior.factors import Factors
from safefit._gp.posterior.tiled import TiledFactors
from safefit._gp.upstream.models import mll_for
from safefit._gp.upstream.view import ModelView

# The first that serves the plan's solver is taken.
KINDS: tuple[type[Factors], ...] = (TiledFactors, Factors)


def factors_for(model: ExactGP, budget: int) -> Factors:
    """Plan the factors of an exact GP in evaluation mode. Nothing large is allocated yet."""
    planner = Planner(ModelView(mll_for(model)), budget, predicting=True)
    return next(kind for kind in KINDS if kind.serves(model, planner.solver))(model, planner)
