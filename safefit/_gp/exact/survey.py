"""Finding out, on a few rows of a scratch copy, which solvers are right for a model and what they would allocate."""

import dataclasses
from collections.abc import Sequence
from types import UnionType
from typing import Any

import torch
from gpytorch import kernels
from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels.keops.keops_kernel import KeOpsKernel
from gpytorch.lazy import LazyEvaluatedKernelTensor
from gpytorch.mlls import ExactMarginalLogLikelihood
from gpytorch.models import ExactGP
from gpytorch.settings import num_trace_samples, use_keops
from linear_operator import operators
from torch import Tensor

from safefit._core.backoff import is_out_of_memory
from safefit._gp.exact.loss import noise_and_residual
from safefit._gp.kernels.prior import Prior, Route, forward, lazy_kernel
from safefit._gp.kernels.sizing import Structure, Survey
from safefit._gp.kernels.stationary import recognise
from safefit._gp.kernels.tiles import Tiling
from safefit._gp.upstream.caches import scratch_copy
from safefit._gp.upstream.models import likelihood_arguments
from safefit._gp.upstream.private import has_added_loss, is_interleaved
from safefit._gp.upstream.settings import preconditioner_rank, upstream_iterates, user_chose_iterative
from safefit._gp.upstream.view import ModelView
from safefit._torch.accelerator import preserved_random_state
from safefit._torch.precision import full_precision
from safefit._torch.probing import growth_of

_STEP = 8
_TRIAL_TILING = Tiling(2 * _STEP, _STEP)


def outline(view: ModelView) -> Survey:
    """Describe a model from its shapes alone."""
    mll, model = view.mll, view.model
    inputs, targets = model.train_inputs[0], model.train_targets
    points = inputs.size(-2)
    tasks = getattr(mll.likelihood, "num_tasks", 1) if targets.shape[-2:-1] == (points,) != targets.shape[-1:] else 1
    size = points * tasks
    has_keops = any(isinstance(module, KeOpsKernel) for module in model.modules())
    return Survey(
        points=points,
        outputs=tasks,
        matrices=max(1, inputs.shape[:-2].numel(), targets.numel() // size if isinstance(model, ExactGP) else 1),
        features=inputs.size(-1),
        itemsize=view.dtype.itemsize,
        device=view.device,
        vectors=num_trace_samples.value() + 1,
        rank=preconditioner_rank(size),
        chose_iterative=user_chose_iterative(size, has_keops),
        upstream_iterates=upstream_iterates(size),
    )


def survey(view: ModelView) -> Survey:
    """Describe a model from a trial on a few rows."""
    shapes = outline(view)
    if obstacle := _obstacle_in_types(view):
        return dataclasses.replace(shapes, obstacle=obstacle)
    found: dict[str, Any] = {}
    try:
        with preserved_random_state(view.device), torch.no_grad(), use_keops(False):
            model, likelihood = scratch_copy((view.model, view.mll.likelihood))
            _try_out(ExactMarginalLogLikelihood(likelihood, model).train(), found)
    except NotImplementedError as error:
        found["obstacle"] = str(error)
    except Exception as error:  # If the fault is the model's own, the fit will meet it again and raise it.
        if is_out_of_memory(error):
            raise
        found["obstacle"] = f"it does not run on part of its rows ({type(error).__name__}: {error})"
    return dataclasses.replace(shapes, **found)


def _obstacle_in_types(view: ModelView) -> str:
    mll, model = view.mll, view.model
    if view.custom_fit:
        return f"{type(model).__name__} has a fitting routine of its own"
    if type(mll).forward is not ExactMarginalLogLikelihood.forward or not isinstance(model, ExactGP):
        return f"{type(mll).__name__} is not the exact marginal likelihood"
    if not all(_is_upstreams(mll.likelihood, name) for name in ("marginal", "__call__")):
        return f"{type(mll.likelihood).__name__} computes its own marginal"
    return "some targets are NaN" if bool(model.train_targets.isnan().any()) else ""


def _is_upstreams(item: object, method: str) -> bool:
    return str(getattr(getattr(item, method), "__module__", "")).startswith(("gpytorch.", "botorch."))


def _try_out(mll: ExactMarginalLogLikelihood, found: dict[str, Any]) -> None:
    """Fill in `found` for as long as the model allows."""
    model = mll.model

    def sample(count: int) -> list[Tensor]:
        spread = torch.linspace(0, model.train_inputs[0].size(-2) - 1, count, dtype=torch.float64, device="cpu").long()
        return [x[..., spread.to(x.device), :] for x in model.train_inputs]

    inputs = sample(3 * _STEP)
    whole = forward(model, inputs)
    lazy = lazy_kernel(whole)
    found["structure"] = structure = _structure_of(model, whole if lazy is None else None, lazy)
    found["covariance"] = growth_of(lambda n: _evaluated(forward(model, sample(n)), structure), _STEP)
    if structure in (Structure.LOW_RANK, Structure.INTERPOLATED):
        raise NotImplementedError("it has a structure of its own, which is kept")
    if not is_interleaved(whole):
        raise NotImplementedError("its tasks are not interleaved")

    if lazy is not None and not lazy.params and (stationary := recognise(lazy.kernel)) is not None:
        route = Route.STATIONARY
        found["smoothness"] = stationary.smoothness
    else:
        route = Route.FORWARD if lazy is None else Route.KERNEL
        _require_same_in_tiles(model, inputs, whole, route)
    # The forward route makes its mean chunk by chunk, so only the linear part of its growth is held at once.
    per_point = growth_of(lambda n: forward(model, sample(n)), _STEP).linear
    prior = Prior(model, inputs, route, _TRIAL_TILING, whole).stretched_to(model.train_inputs[0].size(-2))
    noise, _ = noise_and_residual(mll, prior, likelihood_arguments(model), {})
    features = inputs[0].size(-1) if lazy is None else lazy.x1.size(-1)
    matrices = noise.shape[:-1].numel()
    found["event_dimensions"] = len(prior.event_shape)
    found.update(route=route, outputs=prior.outputs, matrices=matrices, features=features, bytes_per_point=per_point)


def _structure_of(model: ExactGP, whole: MultivariateNormal, lazy: LazyEvaluatedKernelTensor) -> Structure:
    covariance = (whole.lazy_covariance_matrix if lazy is None else lazy).evaluate_kernel()
    if isinstance(covariance, operators.LowRankRootLinearOperator):
        return Structure.LOW_RANK
    if isinstance(covariance, operators.KroneckerProductLinearOperator) and not _has(model, kernels.GridKernel):
        return Structure.LOW_RANK if _has(model, kernels.InducingPointKernel) else Structure.KRONECKER
    if _has(model, kernels.GridKernel | kernels.InducingPointKernel):
        return Structure.INTERPOLATED
    return Structure.NONE


def _has(model: ExactGP, kind: type | UnionType) -> bool:
    return any(isinstance(module, kind) for module in model.modules())


def _evaluated(distribution: MultivariateNormal, structure: Structure) -> object:
    covariance = distribution.lazy_covariance_matrix
    return covariance.to_dense() if structure is Structure.NONE else covariance.evaluate_kernel()


@full_precision()
def _require_same_in_tiles(model: ExactGP, inputs: Sequence[Tensor], whole: MultivariateNormal, route: Route) -> None:
    evaluated_in_tiles = model.modules() if route is Route.FORWARD else lazy_kernel(whole).kernel.modules()
    if any(map(has_added_loss, evaluated_in_tiles)):
        raise NotImplementedError("a loss term is added while its covariance is computed")
    if route is Route.FORWARD and not _is_upstreams(model, "__call__"):
        raise NotImplementedError(f"{type(model).__name__} overrides __call__")
    expected = (whole.lazy_covariance_matrix if route is Route.FORWARD else lazy_kernel(whole)).to_dense()
    prior = Prior(model, inputs, route, _TRIAL_TILING, whole)
    ((_, tiles),) = prior.groups(expected.shape[:-2], expected.dtype)
    expected = expected.reshape(-1, *expected.shape[-2:])
    pairs = [(tiles.block(r, c), expected[:, tiles.lines(r), tiles.lines(c)]) for r, c in tiles.lower_triangle()]
    slack = 20 * torch.finfo(expected.dtype).eps ** 0.5
    mean_differs = (prior.mean - whole.mean).abs().max() > slack * whole.mean.abs().max()
    if mean_differs or any((ours - theirs).abs().max() > slack * expected.abs().max() for ours, theirs in pairs):
        raise NotImplementedError("its covariance for two rows depends on the other rows")
