"""Private names of GPyTorch and BoTorch, under names of our own. tests/gp/upstream fails when one of them changes."""

import copy

from gpytorch import Module as GPyTorchModule
from gpytorch.distributions import MultivariateNormal
from gpytorch.likelihoods import _GaussianLikelihoodBase as GaussianLikelihoodBase
from gpytorch.likelihoods import _OneDimensionalLikelihood as OneDimensionalLikelihood  # noqa: F401
from gpytorch.mlls import ExactMarginalLogLikelihood
from gpytorch.mlls._approximate_mll import _ApproximateMarginalLogLikelihood as ApproximateMLL  # noqa: F401
from gpytorch.priors import Prior
from gpytorch.variational import _VariationalDistribution as VariationalDistribution
from gpytorch.variational import _VariationalStrategy as VariationalStrategyBase
from torch import Size, Tensor
from torch.nn import Module


def q_of(module: Module) -> VariationalDistribution:
    """Return the module that holds a variational strategy's q(u), or None for any other module."""
    return module._modules.get("_variational_distribution")


def own_jitter(strategy: VariationalStrategyBase) -> object:
    """Return the jitter that was set on a strategy, or None if it follows GPyTorch's setting."""
    return vars(strategy).get("_jitter_val")


def own_priors(module: GPyTorchModule) -> list[Prior]:
    """List the priors that are registered on the module itself."""
    return [prior for prior, *_ in module._priors.values()]


def unchecked_log_prob(prior: Prior, value: Tensor) -> Tensor:
    """Compute a log density without checking the support, for which the host would wait. Outside, it is not finite."""
    unchecked = copy.copy(prior)
    vars(unchecked)["_validate_args"] = False
    if (base := vars(prior).get("base_dist")) is not None:
        vars(unchecked)["base_dist"] = base = copy.copy(base)
        base._validate_args = False
    return unchecked.log_prob(value)


def has_added_loss(module: Module) -> bool:
    """Tell whether added loss terms are registered on the module itself."""
    return bool(getattr(module, "_added_loss_terms", None))


def with_priors(mll: ExactMarginalLogLikelihood, log_density: Tensor, arguments: tuple[Tensor, ...]) -> Tensor:
    """Add the MLL's log priors and added loss terms to `log_density`, in place."""
    return mll._add_other_terms(log_density, arguments)


def noise_variances(likelihood: GaussianLikelihoodBase, shape: Size, keywords: dict[str, Tensor]) -> Tensor:
    """Compute the diagonal of the noise's covariance for targets of this shape, with tasks interleaved."""
    return likelihood._shaped_noise_covar(shape, **keywords).diagonal(dim1=-1, dim2=-2)


def is_interleaved(distribution: MultivariateNormal) -> bool:
    """Tell whether the tasks of each point are consecutive rows of the covariance."""
    return getattr(distribution, "_interleaved", True)


def raw_train_inputs(model: Module) -> Tensor | None:
    """Return the training inputs that BoTorch has put aside, while it holds transformed ones in evaluation mode."""
    return vars(model).get("_original_train_inputs") if getattr(model, "_has_transformed_inputs", False) else None


def is_batched(model: Module) -> bool:
    """Tell whether a BoTorch model keeps its outputs, or the members of an ensemble, in a batch."""
    return bool(getattr(model, "_aug_batch_shape", None))


def is_ensemble(model: Module) -> bool:
    """Tell whether a BoTorch model's batch is an ensemble."""
    return getattr(model, "_is_ensemble", False)


def is_linear(outcome_transform: Module) -> bool:
    """Tell whether an outcome transform keeps a Gaussian posterior Gaussian."""
    return bool(outcome_transform._is_linear)


def has_statistics(outcome_transform: Module) -> bool:
    """Tell whether a transform that learns from the targets has seen any."""
    return all(getattr(module, "_is_trained", True) for module in outcome_transform.modules())


def is_default_marker(value: object) -> bool:
    """Tell BoTorch's `DEFAULT`, without importing it."""
    return type(value).__name__ == "_DefaultType"
