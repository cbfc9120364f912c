"""A GP's own predictions, a chunk at a time."""

from typing import Any

import torch
from gpytorch import Module as GPyTorchModule
from gpytorch import settings
from gpytorch.likelihoods import Likelihood
from gpytorch.mlls import MarginalLogLikelihood
from gpytorch.models import IndependentModelList
from torch import Tensor

from safefit._core.memory.sizes import Limit
from safefit._core.reporting.results import Prediction
from safefit._core.run import Run
from safefit._gp.posterior.chunks import ChunkedPrediction
from safefit._gp.posterior.deep import needs_single_samples, sample_by_sample
from safefit._gp.posterior.factors import Moments
from safefit._gp.posterior.inputs import Inputs
from safefit._gp.posterior.lending import Loan, evaluating, lent_factors
from safefit._gp.posterior.predictor import PlainList, predictor_of
from safefit._gp.upstream.interruptions import active_dims_kept
from safefit._gp.upstream.models import device_of, dtype_of
from safefit._gp.upstream.private import is_ensemble, is_linear
from safefit._gp.upstream.threads import evaluation_lock, process_settings_kept
from safefit._gp.upstream.wrappers import warn_if_inside_transforms
from safefit._torch.accelerator import pool_of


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
        moments = _Moments(model, likelihood if noisy else None, noisy, variance, loan)
        is_deep = needs_single_samples(model, likelihood if noisy else None, run.budget or 0)
        chunked = ChunkedPrediction(
            moments.of_single_samples if is_deep else moments, inputs, loan, run, device, moments.small_chunks_are_cheap
        )
        results = chunked.moments(
            (noisy, variance, is_deep, id(likelihood), settings.num_likelihood_samples.value()), is_ensemble(model)
        )
    return Prediction(results[0], results[1] if variance else None)


class _Moments:
    def __init__(self, model: GPyTorchModule, likelihood: Likelihood, noisy: bool, variance: bool, loan: Loan) -> None:
        self.model, self.loan = model, loan
        self._likelihood, self._noisy = likelihood, noisy
        # The mean of a log-normal depends on the variance, and so does that of most observations.
        transforms = [getattr(module, "outcome_transform", None) for module in model.modules()]
        nonlinear = any(transform is not None and not is_linear(transform) for transform in transforms)
        self._variance, self._solves = variance, variance or nonlinear or (noisy and not loan.factors)
        # An iterative solve, or a factor that is made again, takes nearly as long for one point as for many.
        self.small_chunks_are_cheap = not self._solves or all(
            each.is_final or not each.row_bytes for each in loan.factors
        )

    def __call__(self, points: list[Tensor], trial: bool) -> list[Tensor]:
        """Compute the mean, and the variance if asked. A trial has the right shapes, but skips the solves."""
        solves, variance = self._solves, self._variance
        self.loan.compute(Moments.MARGINAL if solves and not trial else Moments.MEAN)
        with (
            active_dims_kept(self.model),
            settings.skip_posterior_variances(not solves and not hasattr(self.model, "posterior")),
        ):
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

    def of_single_samples(self, points: list[Tensor], trial: bool) -> list[Tensor]:
        return sample_by_sample(lambda: self(points, trial))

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
