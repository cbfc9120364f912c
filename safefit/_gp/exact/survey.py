"""Finding out, on a few rows of a scratch copy, which solvers are right for a model and what they would allocate."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from gpytorch import kernels
from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels.keops.keops_kernel import KeOpsKernel
from gpytorch.lazy import LazyEvaluatedKernelTensor
from gpytorch.likelihoods import MultitaskGaussianLikelihood
from gpytorch.mlls import ExactMarginalLogLikelihood
from gpytorch.models import ExactGP
from gpytorch.settings import num_trace_samples, use_keops
from linear_operator import LinearOperator, operators, to_dense
from torch import Tensor

from safefit._core.backoff import is_out_of_memory
from safefit._core.memory.host import HOST_SLACK
from safefit._core.memory.sizes import MIB
from safefit._gp.exact.growth import GrowthTracker
from safefit._gp.exact.loss import noise_and_residual
from safefit._gp.exact.structures import agree, grid_of, interpolation_points, is_same_in_tiles, structure_of
from safefit._gp.kernels.kronecker import as_multitask
from safefit._gp.kernels.low_rank import inducing_kernel
from safefit._gp.kernels.prior import Covariance, Prior, Route, forward, lazy_kernel, route_by_type
from safefit._gp.kernels.sizing import Structure, Survey
from safefit._gp.kernels.stationary import recognise
from safefit._gp.kernels.tiles import Tiling
from safefit._gp.upstream.caches import scratch_copy
from safefit._gp.upstream.models import likelihood_arguments
from safefit._gp.upstream.private import has_added_loss, is_interleaved
from safefit._gp.upstream.settings import preconditioner_rank, upstream_iterates, user_chose_iterative
from safefit._gp.upstream.view import ModelView
from safefit._torch.accelerator import preserved_random_state
from safefit._torch.peaks import CeilingReached
from safefit._torch.probing import Growth

# Trials take one, two and three steps of rows. The short step is for a model of which many rows might be costly.
_STEP, _SHORT_STEP, _COSTLY = 8, 2, 8 * MIB
_AMPLE, _FAST_TILE = 8, 128 * MIB
_WIDE = 32  # From this many columns, copies of the inputs count.
# A trial that was stopped has shown only a part of its need.
_UNSEEN_SHARE, _UNSEEN_ARRAYS = 4, 20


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


def survey(view: ModelView, budget: int, predicting: bool = False) -> Survey:
    """Describe a model from trials on a few rows, which are stopped before they pass `budget`."""
    shapes = dataclasses.replace(outline(view), predicting=predicting, obstacle=_obstacle_in_types(view, predicting))
    if not isinstance(view.model, ExactGP):
        return shapes
    trial = _Trial(shapes, budget)
    try:
        with preserved_random_state(view.device), torch.no_grad(), use_keops(False), trial.tracker:
            model, likelihood = scratch_copy((view.model, view.mll.likelihood))
            trial.run(ExactMarginalLogLikelihood(likelihood, model).train(not predicting))
    except NotImplementedError as error:
        trial.found["obstacle"] = shapes.obstacle or str(error)
    except CeilingReached as stop:
        trial.found["obstacle"] = shapes.obstacle or "even a few of its rows do not fit"
        trial.found["trial_bytes"] = _UNSEEN_SHARE * stop.reached + _UNSEEN_ARRAYS * stop.pending
    except Exception as error:  # If the fault is the model's own, the fit will meet it again and raise it.
        if is_out_of_memory(error):
            raise
        cause = f"it does not run on part of its rows ({type(error).__name__}: {error})"
        trial.found["obstacle"] = shapes.obstacle or cause
    return dataclasses.replace(shapes, **trial.found)


def _obstacle_in_types(view: ModelView, predicting: bool) -> str:
    mll, model = view.mll, view.model
    if view.custom_fit and not predicting:
        return f"{type(model).__name__} has a fitting routine of its own"
    if type(mll).forward is not ExactMarginalLogLikelihood.forward or not isinstance(model, ExactGP):
        return f"{type(mll).__name__} is not the exact marginal likelihood"
    if not all(_is_upstreams(mll.likelihood, name) for name in ("marginal", "__call__")):
        return f"{type(mll.likelihood).__name__} computes its own marginal"
    return "some targets are NaN" if bool(model.train_targets.isnan().any()) else ""


def _is_upstreams(item: object, method: str) -> bool:
    return str(getattr(getattr(item, method), "__module__", "")).startswith(("gpytorch.", "botorch."))


class _Trial:
    """Fills in `found` for as long as the model allows. What opens a solver to it goes in last."""

    def __init__(self, shapes: Survey, budget: int) -> None:
        self._shapes, self._budget = shapes, budget
        self.found: dict[str, Any] = {}
        # Some kernels make several matrices for each column.
        worst = 16 * shapes.matrices * (3 * _STEP * shapes.outputs) ** 2 * shapes.features * shapes.itemsize
        self._step = _STEP if worst < _COSTLY else _SHORT_STEP
        self._tiling = Tiling(self._step, 2 * self._step)
        self.tracker = GrowthTracker(self._step, budget / HOST_SLACK if shapes.on_host else budget)

    def run(self, mll: ExactMarginalLogLikelihood) -> None:
        model, points, found = mll.model, self._shapes.points, self.found
        spread = torch.linspace(0, points - 1, 3 * self._step, dtype=torch.float64, device="cpu").long()
        inputs = [x[..., spread.to(x.device), :] for x in model.train_inputs]

        def first(count: int) -> list[Tensor]:
            return [x[..., :count, :] for x in inputs]

        with torch.set_grad_enabled(not self._shapes.predicting):
            whole = forward(model, inputs)
        lazy = lazy_kernel(whole)
        if lazy is not None:
            found["bytes_per_point"] = self.tracker.in_all(lambda count: forward(model, first(count))).linear
            found.update(features=lazy.x1.size(-1), learns_features=lazy.x1.requires_grad)
        may_tile = not self._shapes.obstacle and is_interleaved(whole)
        if may_tile and lazy is not None and (own := self._of_known_kernel(mll, inputs, whole, lazy)):
            found.update(own)
            return

        found["structure"], found["factors"] = structure, _ = structure_of(model, whole, points)
        found["grid_points"] = interpolation_points(model)
        found["covariance"] = growth = self.tracker.in_all(lambda n: _evaluated(forward(model, first(n)), structure))
        # The forward route makes its mean chunk by chunk, so only the linear part of its growth is held at once.
        found.setdefault("bytes_per_point", growth.linear)
        is_like_its_tiles = structure in (Structure.NONE, Structure.KRONECKER) or _is_root(lazy)
        if lazy is not None and (grid := grid_of(mll, self._shapes)) is not None:
            found["structure"], found["factors"], is_like_its_tiles = grid
        if not may_tile:
            raise NotImplementedError("its tasks are not interleaved")
        if not is_like_its_tiles:
            raise NotImplementedError("it has a structure of its own, which is kept")
        route = Route.FORWARD if lazy is None else Route.KERNEL
        if route is Route.FORWARD and not _is_upstreams(model, "__call__"):
            raise NotImplementedError(f"{type(model).__name__} overrides __call__")
        if any(map(has_added_loss, (model if lazy is None else lazy.kernel).modules())):
            raise NotImplementedError("a loss term is added while its covariance is computed")
        prior = Prior(model, inputs, route, self._tiling, whole)
        expected = (whole.lazy_covariance_matrix if lazy is None else lazy).to_dense()
        groups = prior.groups(expected.shape[:-2], expected.dtype)
        if not (agree(prior.mean, whole.mean) and is_same_in_tiles(groups, expected)):
            raise NotImplementedError("its covariance for two rows depends on the other rows")
        shapes = self._shapes_of(mll, prior) | (self._of_root(lazy) if _is_root(lazy) else {})
        if structure is Structure.NONE and self._has_room(growth):
            tile = None
        elif prior.covariance is None:
            tile = self._tile(lambda count: forward(model, first(count)).lazy_covariance_matrix, model.parameters())
        else:
            tile = self._tile_of(prior.covariance)
        found.update(shapes, route=route, tile=tile)

    def _of_known_kernel(
        self,
        mll: ExactMarginalLogLikelihood,
        inputs: Sequence[Tensor],
        whole: MultivariateNormal,
        lazy: LazyEvaluatedKernelTensor,
    ) -> dict[str, Any]:
        """Describe a model whose kernel is proven by its type to be tuned, sparse or multi-task. Else give nothing."""
        is_whole = lazy is whole.lazy_covariance_matrix
        is_homoskedastic = type(mll.likelihood) is MultitaskGaussianLikelihood
        multitask = as_multitask(lazy.kernel) if is_whole and is_homoskedastic else None
        kernel = lazy.kernel if multitask is None else multitask.data
        route = route_by_type(kernel, lazy.params)
        is_known = multitask is not None or route is Route.STATIONARY or (route is Route.LOW_RANK and is_whole)
        if not is_known or kernel.num_outputs_per_input(lazy.x1, lazy.x1) != 1:
            return {}
        general = Covariance(kernel, lazy.x1, lazy.params, Route.KERNEL)
        if not (described := self._of_sparse(general) if route is Route.LOW_RANK else self._of_kernel(general)):
            return {}
        # The shapes do not depend on the route, and the root of a sparse kernel is too costly to make for them.
        prior = Prior(mll.model, inputs, Route.KERNEL, self._tiling, whole)
        if multitask is None:
            return described | self._shapes_of(mll, prior)
        noise = mll.likelihood(prior.stretched_to(1).without_covariance()).lazy_covariance_matrix
        batch = torch.broadcast_shapes(noise.batch_shape, whole.batch_shape, mll.model.train_targets.shape[:-2])
        points, shapes = self._shapes.points, {"matrices": batch.numel(), **self.found}
        alone: dict[str, Any] = {
            "rank": preconditioner_rank(points),
            "chose_iterative": user_chose_iterative(points, False),
        }
        data = dataclasses.replace(self._shapes, outputs=1, **alone, **shapes, **described)
        return {"data": data, "outputs": prior.outputs, "matrices": batch.numel(), "event_dimensions": 2}

    def _of_sparse(self, covariance: Covariance) -> dict[str, Any]:
        inducing, x = inducing_kernel(covariance.kernel), covariance.x
        assert inducing is not None
        base, among = inducing.base_kernel, inducing.inducing_points
        if not self._has_tiles(Covariance(base, base(x).x1, {}, Route.KERNEL)):
            return {}
        row = self.tracker.in_all(lambda count: to_dense(base(x[..., :count, :], among)))
        return {"root_columns": among.size(-2), "inducing_points": among.size(-2), "root_row": row}

    def _of_kernel(self, covariance: Covariance) -> dict[str, Any]:
        stationary, x = None if covariance.params else recognise(covariance.kernel), covariance.x
        if stationary is None and not self._has_tiles(covariance):
            return {}
        described: dict[str, Any] = {"route": Route.KERNEL}
        if stationary is not None:
            described.update(route=Route.STATIONARY, smoothness=stationary.smoothness)
        if stationary is None or x.size(-1) >= _WIDE:
            growth = self.tracker.in_all(lambda count: covariance.between(*[x[..., :count, :]] * 2).to_dense())
            described.update(covariance=growth, tile=None if self._has_room(growth) else self._tile_of(covariance))
        return described

    def _has_tiles(self, covariance: Covariance) -> bool:
        if recognise(covariance.kernel) is not None:
            return True
        if any(has_added_loss(each) or isinstance(each, kernels.GridKernel) for each in covariance.kernel.modules()):
            return False
        return self._makes_up(covariance, covariance.between(covariance.x, covariance.x).to_dense())

    def _makes_up(self, covariance: Covariance, expected: Tensor) -> bool:
        return is_same_in_tiles(covariance.groups(expected.shape[:-2], expected.dtype, self._tiling), expected)

    def _of_root(self, lazy: LazyEvaluatedKernelTensor) -> dict[str, Any]:
        """Describe the root that a kernel gives, if that of some rows fits together with that of others."""
        covariance = Covariance(lazy.kernel, x := lazy.x1, lazy.params, Route.LOW_RANK)
        root = covariance.root
        assert root is not None
        try:
            if root.at(x[..., :1, :]).root.size(-1) != root.at(x).root.size(-1):
                return {}
        except NotImplementedError:
            return {}
        if not self._makes_up(covariance, lazy.to_dense()):
            return {}
        row = self.tracker.in_all(lambda count: root.at(x[..., :count, :]))
        return {"root_columns": root.at(x).root.size(-1), "root_row": row}

    def _shapes_of(self, mll: ExactMarginalLogLikelihood, prior: Prior) -> dict[str, Any]:
        model = mll.model
        arguments = (list(model.train_inputs),) if self._shapes.predicting else likelihood_arguments(model)
        noise, _ = noise_and_residual(mll, prior.stretched_to(self._shapes.points), arguments, {})
        shapes = {"outputs": prior.outputs, "matrices": noise.shape[:-1].numel()}
        return shapes | {"event_dimensions": len(prior.event_shape)}

    def _has_room(self, covariance: Growth) -> bool:
        """Tell whether all that the whole matrix makes fits so easily that its tiles need no closer look."""
        in_all = covariance.at(self._shapes.points)
        return in_all < _FAST_TILE and _AMPLE * in_all < self._budget

    def _tile_of(self, covariance: Covariance) -> Growth:
        """Measure a tile off the diagonal."""
        x = covariance.x.detach().requires_grad_(covariance.x.requires_grad)
        others = x.detach().flip(-2).requires_grad_(x.requires_grad)
        leaves = [x, others, *covariance.kernel.parameters()]
        return self._tile(lambda count: covariance.between(x[..., :count, :], others[..., :count, :]), leaves)

    def _tile(self, covariance: Callable[[int], LinearOperator], leaves: Iterable[Tensor]) -> Growth:
        """Measure what a tile holds at once, with its backward pass in a fit."""
        wanted = [] if self._shapes.predicting else [leaf for leaf in leaves if leaf.requires_grad]

        def work(count: int) -> None:
            with torch.set_grad_enabled(bool(wanted)):
                tile = covariance(count).to_dense()
            if tile.requires_grad:
                torch.autograd.grad(tile, wanted, torch.ones_like(tile), retain_graph=True, allow_unused=True)

        return self.tracker.at_once(work)


def _is_root(lazy: LazyEvaluatedKernelTensor | None) -> bool:
    if lazy is None or any(isinstance(each, kernels.InducingPointKernel) for each in lazy.kernel.modules()):
        return False
    return isinstance(lazy.evaluate_kernel(), operators.RootLinearOperator)


def _evaluated(distribution: MultivariateNormal, structure: Structure) -> object:
    lazy = lazy_kernel(distribution)
    covariance = distribution.lazy_covariance_matrix if lazy is None else lazy
    return covariance.to_dense() if structure is Structure.NONE else covariance.evaluate_kernel()
