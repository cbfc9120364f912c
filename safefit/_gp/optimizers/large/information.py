"""The average-information matrix (Gilmour, Thompson and Cullis 1995), from any solver's factorisation.

With α = A⁻¹r, let vᵢ = ∂ᵢA α / √2 + ∂ᵢ(mean). The matrix is vᵢᵀ A⁻¹ vⱼ, which takes one block solve and no trace. For
the lengthscales and variances of RBF and Matérn kernels, v has a closed form. Any other parameter's is a forward
difference on a copy of the model: that needs no graph, and only shapes the steps. The gradient says where they end.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np
import torch
from gpytorch.means import Mean
from torch import Tensor

from safefit._core.run import Run
from safefit._gp.exact.loss import noise_and_residual, prior_for, systems_of
from safefit._gp.kernels.prior import Route, forward, lazy_kernel
from safefit._gp.kernels.stationary import StationaryTiles, recognise
from safefit._gp.optimizers.large.replica import Replica
from safefit._gp.optimizers.newton.space import Block, as_array
from safefit._gp.optimizers.newton.trust_region import Array
from safefit._gp.solvers.base import Factorization, Solver, System
from safefit._gp.upstream.models import likelihood_arguments
from safefit._torch.distributed import SINGLE_RANK, Ranks
from safefit._torch.precision import full_precision

_STEP = {torch.float64: 1e-4, torch.float32: 2e-2}


class Direction(NamedTuple):
    """One value of a parameter, in all the models of a batch at once, since none depends on another's.

    Attributes:
        coordinates: Each covariance matrix's own, or the one that they share.
        stretches: If it is the logarithm of a lengthscale of tuned tiles, the columns that it divides.
        is_variance: Whether it is the logarithm of a factor on tuned tiles.
        needs_product: Whether it moves the covariance in some other way.
    """

    coordinates: np.ndarray
    stretches: slice | None = None
    is_variance: bool = False
    needs_product: bool = False


class Information:
    """Adds up `matrix`, in nats, as the systems of one evaluation are factorised. It moves `replica` about."""

    @torch.no_grad()
    def __init__(self, replica: Replica, solver: Solver) -> None:
        self._replica, self._point = replica, replica.space.start
        self.matrix: Array | None = None
        self.directions = _directions_of(replica, solver)
        self._solutions: dict[int | None, Tensor] = {}

    def begin(self, point: Array, is_wanted: bool) -> None:
        """Start an evaluation of the model at `point`. Unless the matrix is wanted, it stays None."""
        self._point, self.matrix = point, np.zeros((len(point), len(point))) if is_wanted else None

    def has_room(self, solver: Solver, budget: int, with_guesses: bool = False) -> bool:
        """Tell whether its vectors fit in what the plan leaves, and in what the solver is not using just then."""
        if solver.tiling is None:
            return False
        model, count = solver.model, len(self.directions)
        needed = max(3 * count, 5 * model.features * any(each.stretches for each in self.directions))
        needed += with_guesses * (count + 1) * (2 + model.matrices // model.group)
        idle = solver.tiling.width * model.outputs if solver.is_exact else 3 * model.vectors
        return (needed - idle - 3 * model.features) * model.group * model.size * model.itemsize <= budget - solver.bytes

    def factorize(self, solver: Solver, run: Run, group: slice, system: System) -> Factorization:
        """Factorise one group's system, from its last solutions if the solver iterates, and add its part."""
        factorization = solver.factorize(system._replace(guesses=self._solutions.pop(group.start, None)))
        keeps = not solver.is_exact and self.has_room(solver, run.budget or 0, with_guesses=True)
        if self.matrix is not None:
            alpha = factorization.alpha(system.residual, run)
            images = self._images(solver, group, system, alpha)
            solved = factorization.rough_solve(images, run)
            with full_precision():
                parts = as_array(images.mT @ solved)
            places = np.stack([each.coordinates[group] for each in self.directions], -1)
            for own, part in zip(places, parts, strict=True):
                self.matrix[np.ix_(own, own)] += _nearest_definite(part)
            del images
            if keeps:
                self._solutions[group.start] = torch.cat([alpha.unsqueeze(-1), solved], -1)
        return factorization

    def forget(self) -> None:
        """Drop the last solutions."""
        self._solutions.clear()

    @full_precision()
    def _images(self, solver: Solver, group: slice, system: System, alpha: Tensor) -> Tensor:
        """Compute v for each direction, as columns."""
        tiles, space, column = system.tiles, self._replica.space, alpha.unsqueeze(-1)
        if any(each.stretches for each in self.directions):
            assert isinstance(tiles, StationaryTiles)
            tiles.ranks.all_reduce_(by_stretch := tiles.stretch_derivatives(alpha[0]))
        # From the replica, so that whatever it does differently from the model cancels.
        here = self._system_at(self._point, solver, group, tiles.ranks)
        if any(each.needs_product for each in self.directions):
            product = solver.matmul(here, column)
        images, length = alpha.new_empty(*alpha.shape, len(self.directions)), _STEP[alpha.dtype]
        for direction, image in zip(self.directions, images.unbind(-1), strict=True):
            if direction.stretches is not None:
                image.copy_(by_stretch[:, direction.stretches].sum(-1)).div_(-math.sqrt(2))
            elif direction.is_variance:
                image.copy_(system.residual - system.noise * alpha).div_(math.sqrt(2))
            else:
                own, point = direction.coordinates, self._point.copy()
                steps = np.where(point[own] + length <= space.upper[own], length, -length)
                point[own] += steps
                moved = self._system_at(point, solver, group, tiles.ranks)
                if direction.needs_product:
                    image.copy_((solver.matmul(moved, column) - product).squeeze(-1))
                else:
                    image.copy_((moved.noise - here.noise) * alpha)
                image.div_(math.sqrt(2)).add_(here.residual - moved.residual)
                image.div_(torch.from_numpy(steps[group]).to(alpha.dtype).to(alpha.device).unsqueeze(-1))
        return images

    def _system_at(self, point: Array, solver: Solver, group: slice, ranks: Ranks) -> System:
        mll = self._replica.mll
        self._replica.space.write(point)
        prior = prior_for(mll.model, solver, ranks)
        systems = systems_of(prior, *noise_and_residual(mll, prior, likelihood_arguments(mll.model), {}))
        return next(itertools.islice(systems, group.start, None))[1]


def _directions_of(replica: Replica, solver: Solver) -> list[Direction]:
    mll, space, route = replica.mll, replica.space, solver.model.route
    prior = prior_for(mll.model, solver, SINGLE_RANK)
    batch = noise_and_residual(mll, prior, likelihood_arguments(mll.model), {})[0].shape[:-1]
    tuned = None
    if route is Route.STATIONARY:
        tuned = recognise(lazy_kernel(forward(mll.model, mll.model.train_inputs)).kernel)
    of_means = [part for module in mll.modules() if isinstance(module, Mean) for part in module.modules()]
    beside_kernel = {*of_means, *mll.likelihood.modules()}
    # The tiles of a structured covariance may hold some of the noise.
    has_plain_tiles = route in (Route.STATIONARY, Route.KERNEL, Route.FORWARD)

    directions = []
    for block in space.blocks.values():
        table = _coordinates_by_matrix(block, batch)
        is_tuned = tuned is not None and space.is_log[block.span].all()
        for index, own in enumerate(table.T):
            if tuned and is_tuned and block.parameter is tuned.base.raw_lengthscale:
                is_shared = block.parameter.size(-1) == 1
                directions.append(Direction(own, stretches=slice(None) if is_shared else slice(index, index + 1)))
            elif tuned and is_tuned and any(block.parameter is scale.raw_outputscale for scale in tuned.scales):
                directions.append(Direction(own, is_variance=True))
            else:
                directions.append(Direction(own, needs_product=not (has_plain_tiles and block.module in beside_kernel)))
    return directions


def _coordinates_by_matrix(block: Block, batch: torch.Size) -> np.ndarray:
    """Lay a parameter's coordinates out with a row for each covariance matrix, and its values for that as columns."""
    shape, coordinates = tuple(block.parameter.shape), np.arange(block.span.start, block.span.stop)
    own = getattr(block.module, "batch_shape", None)
    dimensions = len(batch) if own is None else len(own)
    leading = shape[:dimensions]
    if len(leading) > len(batch) or any(a not in (1, b) for a, b in zip(leading[::-1], batch[::-1], strict=False)):
        leading = ()
    table = coordinates.reshape(*leading, -1)
    return np.broadcast_to(table, (*batch, table.shape[-1])).reshape(-1, table.shape[-1])


def _nearest_definite(matrix: Array) -> Array:
    """Mend what a rough solve has left asymmetric, or slightly indefinite."""
    if not np.isfinite(matrix).all():
        return matrix
    # In units of its diagonal, so that a parameter with no effect gets none from the rounding of the others.
    roots = np.sqrt(np.abs(matrix.diagonal()))
    scales = np.outer(roots, roots)
    values, vectors = np.linalg.eigh((matrix + matrix.T) / np.where(scales > 0, 2 * scales, np.inf))
    return vectors * np.abs(values) @ vectors.T * scales
