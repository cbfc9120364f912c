"""A GP's own predictions, a chunk at a time."""

import math
from typing import Any

import torch
from gpytorch import Module as GPyTorchModule
from gpytorch import settings
from gpytorch.likelihoods import Likelihood
from gpytorch.mlls import MarginalLogLikelihood
from gpytorch.models import IndependentModelList
from torch import Tensor

from safefit._core.backoff import Chunks, with_backoff
from safefit._core.errors import MemoryBudgetError
from safefit._core.memory.host import HOST, HOST_SLACK
from safefit._core.memory.sizes import GIB, MIB, Limit
from safefit._core.reporting.results import Prediction
from safefit._core.run import Run
from safefit._gp.posterior.factors import Moments
from safefit._gp.posterior.inputs import Inputs
from safefit._gp.posterior.lending import Loan, evaluating, lent_factors
from safefit._gp.posterior.predictor import PlainList, predictor_of
from safefit._gp.upstream.models import device_of, dtype_of
from safefit._gp.upstream.private import is_ensemble, is_linear
from safefit._gp.upstream.threads import evaluation_lock, process_settings_kept
from safefit._gp.upstream.wrappers import warn_if_inside_transforms
from safefit._torch.accelerator import pool_of, preserved_random_state
from safefit._torch.probing import Growth, growth_of
from safefit._torch.solves import SolveGuard, chunked_solves

# Larger chunks are no faster, unless what every chunk repeats is larger still.
_AMPLE_ON_HOST, _AMPLE_ON_ACCELERATOR = 12 * MIB, GIB
_FEWEST_EFFICIENT_ROWS = 256


@process_settings_kept()
@evaluation_lock()
def predict_gp(
    model: GPyTorchModule, X: object, noisy: bool, variance: bool, limit: Limit, progress: bool | str
) -> Prediction:
    likelihood = getattr(model, "likelihood", None)
    inner = None
    if isinstance(model, MarginalLogLikelihood):
        inner, model = model.model, predictor_of(model)
    else:
        warn_if_inside_transforms(model)
    if noisy and likelihood is None and not hasattr(model, "posterior"):
        raise ValueError("This model does not hold its likelihood. For observation_noise=True, pass its MLL instead.")
    device = device_of(model)
    inputs = Inputs(X, model, device, dtype_of(model))
    run = Run(pool_of(device), limit, progress=progress, is_fit=False)
    with (
        run,
        torch.no_grad(),
        settings.use_keops(False),
        evaluating(model, inner, likelihood),
        lent_factors(model, run) as loan,
    ):
        results = _in_chunks(_Moments(model, likelihood if noisy else None, noisy, loan), inputs, variance, run)
    return Prediction(results[0], results[1] if variance else None)


class _Moments:
    def __init__(self, model: GPyTorchModule, likelihood: Likelihood, noisy: bool, loan: Loan) -> None:
        self.model, self.loan = model, loan
        self._likelihood, self._noisy = likelihood, noisy
        # The mean of a log-normal depends on the variance, and so does that of most observations.
        transforms = [getattr(module, "outcome_transform", None) for module in model.modules()]
        nonlinear = any(transform is not None and not is_linear(transform) for transform in transforms)
        self._mean_needs_variance = nonlinear or (noisy and not loan.factors)

    def __call__(self, points: list[Tensor], variance: bool, trial: bool = False) -> list[Tensor]:
        """Compute the mean, and the variance if asked. A trial has the right shapes, but skips the solves."""
        solves = variance or self._mean_needs_variance
        self.loan.compute(Moments.MARGINAL if solves and not trial else Moments.MEAN)
        with settings.skip_posterior_variances(not solves and not hasattr(self.model, "posterior")):
            outputs = self._distributions(points)
            moments = [[getattr(output, name) for output in outputs] for name in ("mean", "variance")[: 1 + variance]]
        if isinstance(self.model, PlainList):  # BoTorch's members give a column already.
            moments = [
                [
                    part.squeeze(-1) if hasattr(m, "posterior") else part
                    for part, m in zip(parts, self.model.models, strict=True)
                ]
                for parts in moments
            ]
        return [torch.stack(parts, -1) if self._is_plain_list() else parts[0] for parts in moments]

    def _is_plain_list(self) -> bool:
        return isinstance(self.model, IndependentModelList | PlainList) and not hasattr(self.model, "posterior")

    def _distributions(self, points: list[Tensor]) -> list[Any]:
        if not self._is_plain_list():
            return [self._distribution(self.model, self._likelihood, points)]
        likelihoods = getattr(self.model, "likelihoods", None) or [member.likelihood for member in self.model.models]
        return [self._distribution(*pair, points) for pair in zip(self.model.models, likelihoods, strict=True)]

    def _distribution(self, model: GPyTorchModule, likelihood: Likelihood, points: list[Tensor]) -> Any:
        if hasattr(model, "posterior"):
            return model.posterior(points[0], **({"observation_noise": True} if self._noisy else {}))
        return likelihood(model(*points)) if self._noisy else model(*points)


def _in_chunks(moments: _Moments, inputs: Inputs, variance: bool, run: Run) -> list[Tensor]:
    shapes: dict[int, list[Tensor]] = {}

    def trial(count: int, batched: bool = True) -> None:
        shapes[count] = moments(inputs.trial(count, batched), variance, trial=True)

    def measure() -> Growth:
        if inputs.batch_shape and _treats_batches_as_rows(moments, inputs):
            inputs.flatten()
        trial(1)  # This fills the caches.
        return growth_of(trial, 2)

    def give_up() -> None:
        raise run.ran_out("Free some memory.")

    rows_before = inputs.rows
    guard = SolveGuard(device := device_of(moments.model))
    with preserved_random_state(device), chunked_solves(device.type != "cpu"):
        growth = with_backoff(measure, give_up, run.pool)
    small, large = shapes[2][0].shape, shapes[4][0].shape
    axis = next(axis for axis in range(len(small)) if small[axis] != large[axis])
    stretch = small[axis] // 2  # Some input transforms turn each point into several.
    shape = (*small[:axis], stretch * inputs.rows, *small[axis + 1 :])
    results = [torch.empty(shape, dtype=moment.dtype, device="cpu") for moment in shapes[2]]
    chunks = Chunks(run, *_chunk_size(growth, moments, run))

    def chunk(start: int, stop: int) -> list[Tensor]:
        with guard.covering(size=stop - start):
            return moments(inputs.chunk(start, stop), variance)

    for start, parts in chunks.map(inputs.rows, chunk):
        for result, part in zip(results, parts, strict=True):
            result.narrow(axis, stretch * start, part.size(axis)).copy_(part.cpu())
    if not inputs.is_flat:
        return results
    batch = list(range(len(inputs.batch_shape)))
    results = [result.unflatten(axis, (*inputs.batch_shape, stretch * rows_before)) for result in results]
    return [result.movedim([axis + index for index in batch], batch) for result in results]


def _treats_batches_as_rows(moments: _Moments, inputs: Inputs) -> bool:
    """Tell whether the model has no batch of its own for X's to broadcast with."""
    if is_ensemble(moments.model):
        return True
    two, four = (moments(inputs.trial(count, batched=False), False, trial=True)[0] for count in (2, 4))
    return len(two) != len(four)


def _chunk_size(growth: Growth, moments: _Moments, run: Run) -> tuple[int, int]:
    """Choose the rows of a chunk, and estimate and the bytes of one row."""
    assert run.budget is not None
    growth = growth._replace(linear=growth.linear + sum(factor.row_bytes for factor in moments.loan.factors))
    held = moments.loan.held_bytes
    spare = (run.budget - held) / (HOST_SLACK if run.pool is HOST else 1)
    ample = max(_AMPLE_ON_HOST if run.pool is HOST else _AMPLE_ON_ACCELERATOR, 4 * growth.constant)
    allowed = min(spare, max(ample, growth.at(_FEWEST_EFFICIENT_ROWS)))
    # GPyTorch computes the covariance of each chunk with itself, which is waste once it outweighs the rest.
    most = max(_FEWEST_EFFICIENT_ROWS, growth.linear / growth.quadratic if growth.quadratic else math.inf)
    rows = 1
    while rows < min(most, 2**20) and growth.at(more := math.ceil(1.2 * rows)) <= allowed:
        rows = more
    if growth.at(1) > run.budget:
        raise MemoryBudgetError(int(growth.at(1)), run.budget, "Raise memory_limit or free some memory.")
    return rows, int(growth.at(1))
