"""A bound on the memory of BoTorch's everyday functions on direct posteriors. A trial would double their time."""

from collections.abc import Callable
from typing import Any

from botorch import acquisition
from torch import Tensor
from torch.nn import Module

from safefit._gp.acquisition.posterior import DirectPosterior
from safefit._gp.acquisition.samples import direct_parts
from safefit._gp.upstream import monte_carlo
from safefit._gp.upstream.acquisition import extent_of, is_module

# From some t-batches to the bytes that all of them share, and the bytes for each.
Estimate = Callable[[Tensor], tuple[int, int]]

_ANALYTIC = (
    acquisition.ExpectedImprovement,
    acquisition.LogExpectedImprovement,
    acquisition.PosteriorMean,
    acquisition.ProbabilityOfImprovement,
    acquisition.UpperConfidenceBound,
)
_MONTE_CARLO = (
    acquisition.qExpectedImprovement,
    acquisition.qLogExpectedImprovement,
    acquisition.qLogNoisyExpectedImprovement,
    acquisition.qNoisyExpectedImprovement,
    acquisition.qProbabilityOfImprovement,
    acquisition.qSimpleRegret,
    acquisition.qUpperConfidenceBound,
)
_OBJECTIVES = (acquisition.IdentityMCObjective, acquisition.LinearMCObjective)
# Arrays that live at once for each point, backward pass included, by what their length is.
_FOR_ROWS, _FOR_SAMPLES, _FOR_COLUMNS, _FOR_POINTS, _SMALL_ARRAYS = 14, 24, 40, 30, 200
_BASELINE_WORKSPACE = 128 * 8


def estimate_for(function: Any, posteriors: dict[Module, DirectPosterior]) -> Estimate | None:
    """Make the estimate, if the function and its models consist of known parts only. Nothing stands in for it yet."""
    if type(function) not in (*_ANALYTIC, *_MONTE_CARLO) or not is_module(function) or "forward" in vars(function):
        return None
    parts = direct_parts(function, posteriors)
    if parts is None or not all(part.is_stationary for part in parts):
        return None
    samples = 0
    if type(function) in _MONTE_CARLO:
        is_known = type(function.objective) in _OBJECTIVES and not monte_carlo.has_constraints(function)
        if not (is_known and monte_carlo.sampling_method(function)):
            return None
        samples = function.sample_shape.numel()

    def estimate(X: Tensor) -> tuple[int, int]:
        pending, baseline = extent_of([function])
        q, shared, each = X.size(-2) + pending, 0, 0
        for part in parts:
            rows, columns = part.rows + baseline, max(part.columns, X.size(-1))
            for_baseline = part.rows * (baseline + _BASELINE_WORKSPACE * bool(baseline)) + 4 * rows * columns
            shared += part.outputs * (for_baseline + baseline**2 + 8 * samples * (baseline + q))
            for_point = _FOR_ROWS * rows + _FOR_SAMPLES * samples + _FOR_COLUMNS * columns + _FOR_POINTS * q
            each += part.outputs * q * (for_point + _SMALL_ARRAYS)
        return shared * X.element_size(), each * X.element_size()

    return estimate
