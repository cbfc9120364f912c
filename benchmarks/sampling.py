"""Thompson sampling of 4 points from a GP on 500 rows of 6 columns, in float64."""

import re
import warnings

import torch
from botorch.generation import MaxPosteriorSampling
from botorch.models import SingleTaskGP
from botorch.test_functions import Hartmann
from gpytorch.mlls import ExactMarginalLogLikelihood

import safefit
from benchmarks.harness import Cost, Rows, compared, fresh, measured


def rows(exact: int = 5000, linear: int = 50_000) -> Rows:
    state = fresh(_fitted)
    theirs, _, expected = fresh(_choose, state, exact, None)
    ours, error, chosen = fresh(_choose, state, exact, "160M")
    outcome = error or f"exact, and {'the same' if chosen == expected else 'other'} points"
    yield f"Thompson sampling, {exact:,} candidates, 160 MiB", str(theirs), f"{compared(ours, theirs)}; {outcome}"
    ours, error, _ = fresh(_choose, state, linear, "256M")
    matrix = f"Not run: one covariance matrix is {8 * linear**2 / 2**30:.1f} GiB"
    yield f"Thompson sampling, {linear:,} candidates, 256 MiB", matrix, f"{ours}; {error or 'exact'}"


def _model() -> SingleTaskGP:
    torch.manual_seed(0)
    X = torch.rand(500, 6, dtype=torch.float64)
    return SingleTaskGP(X, Hartmann(negate=True)(X).unsqueeze(-1))


def _fitted() -> dict[str, list[float]]:
    model = _model()
    safefit.fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
    return {name: parameter.tolist() for name, parameter in model.named_parameters()}


@torch.no_grad()
def _choose(state: dict[str, list[float]], count: int, limit: str | None) -> tuple[Cost, str, list[list[float]]]:
    """With no limit, it is BoTorch's class. The text is the error that the warning states, if there is one."""
    model = _model().initialize(**{name: torch.tensor(value, dtype=torch.float64) for name, value in state.items()})
    candidates = torch.rand(count, 6, dtype=torch.float64)
    strategy = safefit.MaxPosteriorSampling(model, memory_limit=limit) if limit else MaxPosteriorSampling(model)
    strategy(candidates[:20], num_samples=4)  # The imports.
    safefit.release(model)
    with warnings.catch_warnings(record=True, action="always") as caught, measured() as cost:
        chosen = strategy(candidates, num_samples=4)
    stated = re.search(r"covariances are off by .* standard deviations", " ".join(str(each.message) for each in caught))
    return cost, stated[0] if stated else "", chosen.tolist()
