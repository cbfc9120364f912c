"""Proving that a model's posterior is that of BoTorch's `SingleTaskGP`, with nothing overridden."""

import inspect
from typing import Any

import botorch.settings
import torch
from botorch.acquisition.objective import ScalarizedPosteriorTransform
from botorch.models import ModelListGP, SingleTaskGP
from botorch.models.transforms import Standardize
from botorch.models.transforms import input as transforms
from gpytorch import settings
from gpytorch.kernels import GridKernel, InducingPointKernel, Kernel
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood, GaussianLikelihood
from gpytorch.likelihoods.noise_models import HomoskedasticNoise
from torch import Tensor
from torch.nn import Module

_METHODS = ("posterior", "forward", "__call__", "transform_inputs", "_get_test_prior_mean_and_covariances")
_POINTWISE = {
    getattr(transforms, name, None)
    for name in (
        "AffineInputTransform",
        "ChainedInputTransform",
        "FilterFeatures",
        "InputStandardize",
        "Log10",
        "Normalize",
        "NumericToCategoricalEncoding",
        "OneHotToNumeric",
        "Round",
        "Warp",
    )
}
_TRANSFORMS_TAKE_X = "X" in inspect.signature(ScalarizedPosteriorTransform.forward).parameters


def is_single_task(model: Any) -> bool:
    """Tell whether it is one unbatched GP for each output, with a Gaussian posterior on the scale of the outcomes."""
    if not isinstance(model, SingleTaskGP) or not all(has_method_of(SingleTaskGP, model, name) for name in _METHODS):
        return False
    outcomes = getattr(model, "outcome_transform", None)
    if outcomes is not None:
        is_plain = type(outcomes) is Standardize and outcomes._outputs is None and bool(outcomes._is_trained)
        if not (is_plain and outcomes.means.shape == outcomes.stdvs.shape == (1, model.num_outputs)):
            return False
    inputs = model.train_inputs[0] if model.train_inputs and model.train_targets is not None else None
    if inputs is None or not inputs.numel() or inputs.dtype not in (torch.float32, torch.float64):
        return False
    # `batch_shape` does not follow `set_train_data`.
    if not inputs.shape[:-2] == model.train_targets.shape[:-1] == (model.num_outputs,) * (model.num_outputs > 1):
        return False
    if model.num_outputs > 1 and not all(torch.equal(inputs[0], each) for each in inputs[1:]):
        return False
    has_own_strategy = any(isinstance(module, InducingPointKernel | GridKernel) for module in model.modules())
    return not (model.batch_shape or model._is_ensemble or has_own_strategy) and isinstance(model.covar_module, Kernel)


def has_plain_noise(model: Any) -> bool:
    """Tell whether each training row has a finite target, and independent noise that is stored and not computed."""
    likelihood, targets = model.likelihood, model.train_targets
    if type(likelihood) is FixedNoiseGaussianLikelihood:
        has_noise = likelihood.noise_covar.noise.shape == targets.shape
    else:
        has_noise = type(likelihood) is GaussianLikelihood and type(likelihood.noise_covar) is HomoskedasticNoise
    return has_noise and targets.dtype == model.train_inputs[0].dtype and bool(targets.isfinite().all())


def has_method_of(kind: type, item: object, name: str) -> bool:
    """Tell whether neither the item nor its class overrides a method of `kind`."""
    return name not in vars(item) and getattr(type(item), name, None) is getattr(kind, name, None)


def is_pointwise(model: Any) -> bool:
    """Tell whether its input transform treats each point by itself."""
    pending = [model.input_transform] if hasattr(model, "input_transform") else []
    for transform in pending:
        if type(transform) not in _POINTWISE or "forward" in vars(transform):
            return False
        pending += transform.values() if type(transform) is transforms.ChainedInputTransform else []
    return True


def affine_inputs(model: Any) -> tuple[Tensor, Tensor] | None:
    """Give the offset and the divisor of each column, if its input transform does no more than apply those."""
    transform = getattr(model, "input_transform", None)
    if type(transform) not in (transforms.Normalize, transforms.InputStandardize) or not is_pointwise(model):
        return None
    own: Any = transform
    like, columns = model.train_inputs[0], getattr(own, "indices", None)
    if own.reverse or not (own.transform_on_eval and own.transform_on_fantasize) or own.offset.dim() > 2:
        return None
    offset, divisor = like.new_zeros(like.size(-1)), like.new_ones(like.size(-1))
    for whole, values in ((offset, own.offset), (divisor, own.coefficient)):
        whole[slice(None) if columns is None else columns] = values.to(like).flatten()
    return offset, divisor


def members_of(model: Module) -> list[Module]:
    """List the models whose outputs stand side by side in this one's posterior."""
    is_list = isinstance(model, ModelListGP) and has_method_of(ModelListGP, model, "posterior")
    return list(model.models) if is_list else [model]  # type: ignore[arg-type]


def settings_are_usual() -> bool:
    """Tell whether `posterior` is asked for the whole posterior, with no gradients for the training data."""
    unusual = (settings.prior_mode, settings.skip_posterior_variances, botorch.settings.propagate_grads)
    return not any(setting.on() for setting in unusual)


def transformed_posterior(posterior: Any, transform: Any, X: Tensor) -> Any:
    """Apply a posterior transform, if there is one, as this version of BoTorch does."""
    if transform is None:
        return posterior
    return transform(posterior=posterior, X=X) if _TRANSFORMS_TAKE_X else transform(posterior)
