"""Taking a model apart into arrays. One forward pass applies its fixed transforms, and shows what depends on what."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from gpytorch import settings
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from gpytorch.kernels import Kernel
from gpytorch.lazy import LazyEvaluatedKernelTensor
from gpytorch.mlls import ExactMarginalLogLikelihood
from gpytorch.models import ExactGP
from torch import Tensor
from torch.nn import Module

from safefit._gp.optimizers.newton.arrays.kernels import active_columns, class_of
from safefit._gp.optimizers.newton.graphs import is_affine, is_spread_from, leaves_of
from safefit._gp.optimizers.newton.space import Space, as_array
from safefit._gp.optimizers.newton.trust_region import Array
from safefit._gp.upstream.models import likelihood_arguments
from safefit._gp.upstream.parameters import before_warping
from safefit._gp.upstream.private import is_interleaved


class Warping(NamedTuple):
    """BoTorch's `Warp`, as the last of the input transforms.

    Attributes:
        features: Where its columns are among the kernel's.
        x: Those columns before they are warped, inside (0, 1).
    """

    module: Module
    features: list[int]
    x: Array


class Reading(NamedTuple):
    """A model in training mode, as arrays that broadcast over its batch and have its rows as their last axis.

    Attributes:
        tasks: Of a `MultitaskKernel`, or else 0.
        residual: The targets minus the mean, at the values that the space has found.
        design: For each parameter of the mean, by its id, the mean's derivative by each of one model's values.
        noises: The module and the name of each learned noise, and the rows that each of its values applies to.
    """

    batch: tuple[int, ...]
    kernel: Kernel
    tasks: int
    x: Array
    warping: Warping | None
    residual: Array
    design: dict[int, Array]
    fixed_noise: Array
    noises: list[tuple[Module, str, Array]]


def read(mll: ExactMarginalLogLikelihood, space: Space) -> Reading:
    """Read a model that is in training mode, and still has the values that the space found.

    Raises:
        NotImplementedError: If a part of it has no closed form.
    """
    model, targets = mll.model, mll.model.train_targets
    if class_of(mll) != "gpytorch.ExactMarginalLogLikelihood" or not isinstance(model, ExactGP):
        raise NotImplementedError("the loss is not the exact marginal likelihood")
    with torch.enable_grad(), settings.lazily_evaluate_kernels(True):
        prior = model(*model.train_inputs)
        lazy, tasks = _kernel_of(prior)
        if any(True for _ in model.added_loss_terms()) or leaves_of(targets) & space.blocks.keys():
            raise NotImplementedError("the loss has further terms")
        mean, targets = (prior.mean.flatten(-2), targets.flatten(-2)) if tasks else (prior.mean, targets)
        fixed_noise, noises = _noise_of(mll, targets.size(-1), tasks)
        of_noise = (fixed_noise.shape[:-1], *(getattr(module, name).shape[:-1] for module, name, _ in noises))
        batch = np.broadcast_shapes(*{prior.batch_shape, targets.shape[:-1], *of_noise})
        moving = (leaves_of(lazy.x1) | leaves_of(lazy.x2)) & space.blocks.keys()
        warping = _warping_of(model, lazy, moving) if moving else None
        design = _design_of(mean, space, batch)
    x, residual = as_array(lazy.x1).swapaxes(-1, -2), as_array(targets) - as_array(mean)
    if tasks:  # Each point becomes a row for each task, which is its last feature.
        labels = np.broadcast_to(np.arange(x.shape[-1] * tasks) % tasks, (*x.shape[:-2], 1, x.shape[-1] * tasks))
        x = np.concatenate([x.repeat(tasks, -1), labels], -2)
        warping = warping and warping._replace(x=warping.x.repeat(tasks, -1))
    if x.shape[-1] != targets.size(-1) or not np.isfinite(residual).all():
        raise NotImplementedError("some targets are missing")
    return Reading(batch, lazy.kernel, tasks, x, warping, residual, design, fixed_noise, noises)


def _kernel_of(prior: MultivariateNormal) -> tuple[LazyEvaluatedKernelTensor, int]:
    """Find the unevaluated kernel that is the covariance, and its number of tasks or 0."""
    is_multitask = type(prior) is MultitaskMultivariateNormal and is_interleaved(prior)
    lazy: Any = prior.lazy_covariance_matrix if is_multitask or type(prior) is MultivariateNormal else None
    is_lazy = type(lazy) is LazyEvaluatedKernelTensor
    if not is_lazy or lazy.params or lazy.last_dim_is_batch or not (lazy.x1 is lazy.x2 or lazy.x1.equal(lazy.x2)):
        raise NotImplementedError("the covariance is not that of one kernel")
    if is_multitask and class_of(lazy.kernel) != "gpytorch.MultitaskKernel":
        raise NotImplementedError("the covariance of the tasks is not a Kronecker product")
    return lazy, prior.event_shape[-1] if is_multitask else 0


def _noise_of(mll: ExactMarginalLogLikelihood, rows: int, tasks: int) -> tuple[Array, list[tuple[Module, str, Array]]]:
    likelihood, everywhere, none = mll.likelihood, np.ones((1, rows)), np.zeros(rows)
    first = getattr(likelihood, "noise_covar", likelihood)
    match class_of(likelihood), class_of(first), bool(tasks):
        case "gpytorch.GaussianLikelihood", "gpytorch.HomoskedasticNoise", False:
            return none, [(first, "raw_noise", everywhere)]
        case "gpytorch.FixedNoiseGaussianLikelihood", "gpytorch.FixedGaussianNoise", False:
            second = likelihood.second_noise_covar
            is_known = second is None or class_of(second) == "gpytorch.HomoskedasticNoise"
            if is_known and first.noise.shape[-1:] == (rows,) and not first.noise.requires_grad:
                return as_array(first.noise), [] if second is None else [(second, "raw_noise", everywhere)]
        case "gpytorch.HadamardGaussianLikelihood", "gpytorch.MultitaskHomoskedasticNoise", False:
            inputs = as_array(likelihood_arguments(mll.model)[0])
            if (column := 0 if inputs.shape[-1] == 1 else getattr(likelihood, "task_feature_index", None)) is not None:
                masks = np.arange(likelihood.num_tasks)[:, None] == inputs[..., None, :, column].astype(int)
                return none, [(first, "raw_noise", masks.astype(float))]
        case "gpytorch.MultitaskGaussianLikelihood", _, True if likelihood.rank == 0:
            shared = [(likelihood, "raw_noise", everywhere)] * likelihood.has_global_noise
            by_task = [(likelihood, "raw_task_noises", np.tile(np.eye(tasks), rows // tasks))]
            return none, shared + by_task * likelihood.has_task_noise
    raise NotImplementedError(f"{type(likelihood).__name__} has no closed form")


def _design_of(mean: Tensor, space: Space, batch: tuple[int, ...]) -> dict[int, Array]:
    leaves = leaves_of(mean)
    blocks = {key: block for key, block in space.blocks.items() if key in leaves}
    if not all(class_of(block.module) for block in blocks.values()):
        raise NotImplementedError("a method of the mean has been replaced")
    if all(is_spread_from(mean, block.value()) for block in blocks.values()):
        return {key: np.ones((1, mean.size(-1))) for key in blocks}
    if not is_affine(mean) or any(block.is_transformed for block in blocks.values()):
        raise NotImplementedError("the mean is not linear in the values of its parameters")
    # The gradient of weights · mean is linear in the weights, and its own derivative is a column of the Jacobian.
    weights, design = torch.zeros_like(mean, requires_grad=True), {}
    parameters = [block.parameter for block in blocks.values()]
    gradients = torch.autograd.grad((weights * mean).sum(), parameters, create_graph=True)
    for key, gradient in zip(blocks, gradients, strict=True):
        if gradient.numel() % math.prod(batch):
            raise NotImplementedError("the models of the batch share a parameter")
        totals = gradient.reshape(math.prod(batch), -1).sum(0)
        columns = [torch.autograd.grad(total, weights, retain_graph=True)[0] for total in totals]
        design[key] = as_array(torch.stack(columns, -2))
    return design


@torch.no_grad()
def _warping_of(model: ExactGP, lazy: LazyEvaluatedKernelTensor, moving: set[int]) -> Warping:
    chain = getattr(model, "input_transform", model)
    *fixed, warp = chain.values() if class_of(chain) == "botorch.ChainedInputTransform" else [chain]
    if class_of(warp) != "botorch.Warp" or warp.reverse or not moving <= set(map(id, warp.parameters())):
        raise NotImplementedError("the features are learned")
    x = model.train_inputs[0]
    for transform in fixed:
        x = transform(x)
    passed = active_columns(lazy.kernel, np.arange(x.size(-1))).tolist()
    indices = [index % x.size(-1) for index in warp.indices.tolist()]
    if any(passed.count(index) != 1 for index in indices):
        raise NotImplementedError("the kernel does not take each warped column once")
    features, warped = [passed.index(index) for index in indices], warp(x)[..., indices]
    if lazy.x1.size(-1) != len(passed) or not lazy.x1[..., features].equal(warped):
        raise NotImplementedError("the features are not the warped inputs")
    normalised, margin = before_warping(warp, x)
    inside = (normalised[..., indices] * (1 - 2 * margin) + margin).clamp(margin, 1 - margin)
    return Warping(warp, features, as_array(inside).swapaxes(-1, -2))
