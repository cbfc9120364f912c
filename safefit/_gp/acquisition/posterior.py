"""The posterior of a `SingleTaskGP`, straight from its factor.

GPyTorch joins the training rows to every t-batch, and passes the result through layers of lazy operators. Here the
test points of all t-batches are the rows of one matrix, and nothing is done for the training rows twice.
"""

from typing import Any, NamedTuple

import torch
from botorch.posteriors import GPyTorchPosterior
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from gpytorch.means import ConstantMean, ZeroMean
from linear_operator.operators import BlockDiagLinearOperator, DenseLinearOperator
from torch import Tensor

from safefit._gp.acquisition.inverse import DenseInverse, Inverse
from safefit._gp.acquisition.kernels import Covariance, KernelCovariance, StationaryCovariance
from safefit._gp.kernels.prior import Route
from safefit._gp.kernels.stationary import Stationary, recognise
from safefit._gp.posterior.tiled import TiledFactors
from safefit._gp.upstream.private import noise_variances
from safefit._gp.upstream.single_task import (
    affine_inputs,
    has_plain_noise,
    is_pointwise,
    settings_are_usual,
    transformed_posterior,
)
from safefit._torch.precision import full_precision

_ROUTES, _CONSTANT_MEANS, _ROWS_AT_ONCE = (Route.STATIONARY, Route.KERNEL), (ConstantMean, ZeroMean), 128


class Moments(NamedTuple):
    """The posterior of t outputs at b t-batches of q points, on the scale of the outcomes.

    Attributes:
        mean: `t × b × q`.
        covariance: `t × b × q × q`.
        with_baseline: The covariance with m other points, `t × bq × m`.
    """

    mean: Tensor
    covariance: Tensor
    with_baseline: Tensor


class Conditioning(NamedTuple):
    """The training rows, then those of a baseline; and the weights that give a mean, and a baseline's covariances."""

    baseline: Tensor | None
    columns: Any
    weights: Tensor


class DirectPosterior:
    """Stands in for the `posterior` of a model that `is_single_task` and is in evaluation mode.

    Args:
        inverse: From factors that `serve`. A model that `needs_no_survey` may go without, and gets a dense one.
    """

    @torch.no_grad()
    @full_precision()
    def __init__(self, model: Any, inverse: Inverse | None = None) -> None:
        self._model, self._upstream = model, model.posterior
        self.outputs, self.has_pointwise_inputs = model.num_outputs, is_pointwise(model)
        self._train_x = train_x = model.train_inputs[0].detach()[(0,) * (self.outputs > 1)]
        self.rows, self.columns, self.affine = len(train_x), train_x.size(1), affine_inputs(model)
        self.has_affine_inputs = self.affine is not None or not hasattr(model, "input_transform")
        stationary = _smooth_stationary(model)
        self.is_stationary = stationary is not None
        self.kernel: Covariance = (
            StationaryCovariance(stationary, train_x, self.outputs)
            if stationary
            else KernelCovariance(model.covar_module, self.outputs)
        )
        self.constant = self._prior_mean(train_x[:1]) if type(model.mean_module) in _CONSTANT_MEANS else None
        features = self.kernel.features(train_x)
        columns = self.kernel.fixed(features)
        self.inverse = inverse or self._dense_inverse(features, columns)
        self._last = self._plain = Conditioning(None, columns, self.inverse.alpha)
        self.outcome_scale = train_x.new_zeros(1, 1, 1), train_x.new_ones(1, 1, 1)
        if (standardize := getattr(model, "outcome_transform", None)) is not None:
            shift, spread = (each.reshape(-1, 1, 1).to(train_x) for each in (standardize.means, standardize.stdvs))
            self.outcome_scale = shift, spread
        self._squared_spread = self.outcome_scale[1].square()

    @staticmethod
    def serves(factors: TiledFactors) -> bool:
        model = factors.model
        is_one_type = all(alpha.dtype == model.train_inputs[0].dtype for _, _, alpha in factors.groups)
        has_shape = tuple(factors.batch_shape) == (model.num_outputs,) * (model.num_outputs > 1)
        return is_one_type and has_shape and factors.planner.solver.model.route in _ROUTES

    @staticmethod
    def needs_no_survey(model: Any) -> bool:
        """Tell whether the types of its parts prove what a survey would find."""
        outputs = (model.num_outputs,) * (model.num_outputs > 1)
        has_shape = all(getattr(part, "batch_shape", ()) in ((), outputs) for part in model.modules())
        return has_shape and _smooth_stationary(model) is not None and has_plain_noise(model)

    def _dense_inverse(self, features: Tensor, columns: Any) -> Inverse:
        targets = self._model.train_targets
        covariance = self.kernel.cross(features, columns)
        noise = noise_variances(self._model.likelihood, targets.shape, {}).reshape(-1, self.rows)
        covariance.diagonal(dim1=1, dim2=2).copy_(self.kernel.own(features, 1).flatten(1) + noise)
        return DenseInverse(covariance, targets.reshape(self.outputs, -1, 1) - self._prior_mean(self._train_x))

    def __deepcopy__(self, memo: object) -> "DirectPosterior":
        return self  # The copies that are tried share the model.

    def __call__(
        self,
        X: Tensor,
        output_indices: list[int] | None = None,
        observation_noise: bool | Tensor = False,
        posterior_transform: Any = None,
    ) -> Any:
        x = self.inputs(X) if output_indices is None and observation_noise is False else None
        if x is None:
            return self._upstream(X, output_indices, observation_noise, posterior_transform)
        *batch, q, _ = x.shape
        mean, covariance, _ = self.moments(x)
        if self.outputs == 1:
            normal = MultivariateNormal(mean.view(*batch, q), DenseLinearOperator(covariance.view(*batch, q, q)))
        else:
            blocks = DenseLinearOperator(covariance.transpose(0, 1).reshape(*batch, -1, q, q))
            mean = mean.permute(1, 2, 0).reshape(*batch, q, -1)
            normal = MultitaskMultivariateNormal(mean, BlockDiagLinearOperator(blocks), interleaved=False)
            x = x.unsqueeze(-3)
        return transformed_posterior(GPyTorchPosterior(normal), posterior_transform, x)

    def inputs(self, X: object) -> Tensor | None:
        """Transform test points. None if they, or the settings in force, are for the model's own code to deal with."""
        if not isinstance(X, Tensor) or X.dim() < 2 or self._model.training or not settings_are_usual():
            return None
        like = self._train_x
        if self.affine is not None and (X.size(-1), X.dtype, X.device) == (self.columns, like.dtype, like.device):
            x = (X - self.affine[0]) / self.affine[1]  # BoTorch's checks take longer than the rest of this posterior.
        else:
            x = self._model.transform_inputs(X)
        return x if x.numel() and (x.size(-1), x.dtype, x.device) == (like.size(-1), like.dtype, like.device) else None

    def moments(self, x: Tensor, baseline: Tensor | None = None) -> Moments:
        """Compute the moments at transformed points, `... × q × d`. The baseline's points are not transformed."""
        given = self.conditioning(baseline)
        q, rows = x.size(-2), x.flatten(0, -2)
        features = self.kernel.features(rows)
        cross = self.kernel.cross(features, given.columns)
        if baseline is None:
            mean, with_baseline = torch.bmm(cross, given.weights), cross.new_empty(*cross.shape[:2], 0)
        else:
            cross, prior = cross.split([self.rows, len(baseline)], -1)
            mean, explained = torch.bmm(cross, given.weights).split([1, len(baseline)], -1)
            with_baseline = prior - explained
        mean = mean + (self._prior_mean(rows) if self.constant is None else self.constant)
        covariance = self.kernel.own(features, q) - self.inverse.explained(cross, q)
        (shift, spread), squared = self.outcome_scale, self._squared_spread
        mean, covariance = torch.addcmul(shift, mean, spread), covariance * squared.unsqueeze(1)
        with_baseline = with_baseline if baseline is None else with_baseline * squared
        return Moments(mean.view(self.outputs, -1, q), covariance, with_baseline)

    def conditioning(self, baseline: Tensor | None) -> Conditioning:
        if baseline is None:
            return self._plain
        return self._last if self._last.baseline is baseline else self._with(baseline)

    @torch.no_grad()
    def _with(self, baseline: Tensor) -> Conditioning:
        known = self._last.baseline
        if known is None or not torch.equal(known, baseline):
            self._last = self._plain  # The old weights go before the new are made.
            x, kernel = self._model.transform_inputs(baseline), self.kernel
            weights = self._plain.weights.new_empty(self.outputs, self.rows, 1 + len(x))
            weights[..., :1] = self._plain.weights
            for rows, columns in zip(x.split(_ROWS_AT_ONCE), weights[..., 1:].split(_ROWS_AT_ONCE, -1), strict=True):
                columns.copy_(self.inverse.solve(kernel.cross(kernel.features(rows), self._plain.columns)).mT)
            self._last = Conditioning(None, kernel.fixed(kernel.features(torch.cat([self._train_x, x]))), weights)
        self._last = self._last._replace(baseline=baseline)
        return self._last

    def _prior_mean(self, rows: Tensor) -> Tensor:
        x = rows if self.outputs == 1 else rows.expand(self.outputs, -1, -1)
        return self._model.mean_module(x).expand(self.outputs, -1).unsqueeze(-1)


def _smooth_stationary(model: Any) -> Stationary | None:
    """The cusp of Matérn ½ would show how distances are rounded, so that is left to GPyTorch's kernel."""
    stationary = recognise(model.covar_module)
    return stationary if stationary is not None and stationary.smoothness > 0.5 else None
