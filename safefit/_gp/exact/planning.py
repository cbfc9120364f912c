"""Choosing an engine and its sizes for an exact GP. This is arithmetic, and touches no tensor."""

import enum
import math
from collections.abc import Iterator
from dataclasses import dataclass

from safefit._gp.exact.priors import Route
from safefit._gp.exact.solver_settings import CHOLESKY_IS_AS_FAST, GPYTORCH_CHOLESKY_SIZE
from safefit._gp.exact.tiles import Tiling
from safefit._memory.host import HOST_MARGIN, POOLED_BELOW
from safefit._memory.sizes import GIB, MIB
from safefit._tensors.probing import Growth

# The order of matrix from which the lean engine is the faster. The one for accelerators is a guess.
_LEAN_FROM = {Route.STATIONARY: 450, Route.KERNEL: 1200, Route.FORWARD: 2000}
_LEAN_FROM_ON_ACCELERATOR = 2500
SMALL = min(_LEAN_FROM.values())

# Counts of live arrays, measured. Upstream's are of the whole matrix, on top of what the kernel makes.
_UPSTREAM_COPIES, _TYPICAL_KERNEL_COPIES = 5, 4
_RBF_TILE_COPIES, _MATERN_TILE_COPIES, _TILE_BACKWARD_COPIES = 3, 5, 5
_FEATURE_COPIES, _CG_COPIES = 8, 15
# The host's allocator and BLAS keep buffers of their own, and freed tiles are not always reused.
_HOST_TILE_SLACK = 2
_NARROWEST, _LOWEST_RANK = 16, 8
_NO_TILES = Tiling(0, 0)


class Structure(enum.Enum):
    NONE = enum.auto()
    LOW_RANK = enum.auto()
    KRONECKER = enum.auto()
    ITERATIVE = enum.auto()  # Fast products, but no exact log-determinant.


class Method(enum.Enum):
    UPSTREAM = "upstream's closure"
    STRUCTURE = "the model's own structure"
    CHOLESKY = "lean Cholesky"
    ITERATIVE = "matrix-free CG"


@dataclass(frozen=True)
class Survey:
    """A model, in numbers.

    Attributes:
        outputs: Rows of a covariance matrix for each point.
        matrices: How many covariance matrices the batch has.
        route: Where tiles come from, or None if it has none. Then `obstacle` may say why.
        covariance: What evaluating the covariances of the whole batch allocates.
        bytes_a_point: What the model's forward pass allocates, besides.
        predicting: Whether the factors of the whole batch are to be kept, for predictions.
    """

    points: int
    outputs: int
    matrices: int
    features: int
    itemsize: int
    on_host: bool
    rank: int
    chose_iterative: bool = False
    upstream_iterates: bool = False
    vectors: int = 11
    route: Route | None = None
    predicting: bool = False
    event_dimensions: int = 1
    is_rbf: bool = False
    obstacle: str = ""
    structure: Structure = Structure.NONE
    covariance: Growth | None = None
    bytes_a_point: float = 0.0

    @property
    def size(self) -> int:
        return self.points * self.outputs

    @property
    def kept(self) -> int:
        """How many matrices have their factors in memory at once."""
        return self.matrices if self.predicting else self.group

    @property
    def group(self) -> int:
        """How many matrices are worked on at once."""
        return 1 if self.route is Route.STATIONARY else self.matrices


@dataclass(frozen=True)
class Engine:
    """`exact` says whether its loss is that of a Cholesky factorisation, to rounding.

    Of its `bytes`, `transient_bytes` are free again once its factors are made.
    """

    method: Method
    bytes: int
    exact: bool = True
    tiling: Tiling = _NO_TILES
    rank: int = 0
    transient_bytes: int = 0


def ladder(model: Survey, budget: int) -> Iterator[Engine]:
    """Every engine that is right for the model, best first. `budget` only keeps tiles from crowding out the rest."""
    upstream = Engine(Method.UPSTREAM, _upstream_bytes(model))
    structured = model.structure is not Structure.NONE and model.size > GPYTORCH_CHOLESKY_SIZE
    if model.route is None and (structured or model.upstream_iterates):
        exact = model.structure in (Structure.LOW_RANK, Structure.KRONECKER)
        if not exact and not model.upstream_iterates:
            yield upstream
        yield Engine(Method.STRUCTURE, _structure_bytes(model) if structured else upstream.bytes, exact)
    elif model.route is None:
        yield upstream
    elif model.predicting:
        if not model.chose_iterative or model.size <= CHOLESKY_IS_AS_FAST:
            yield from (_cholesky(model, tiling) for tiling in _tilings(model))
        yield from _iterative_engines(model, budget)
    else:
        if structured:
            yield Engine(Method.STRUCTURE, _structure_bytes(model))
        if not model.chose_iterative:
            lean_from = _LEAN_FROM[model.route] if model.on_host else _LEAN_FROM_ON_ACCELERATOR
            if model.size < lean_from and not model.upstream_iterates:
                yield upstream
            yield from (_cholesky(model, tiling) for tiling in _tilings(model))
        yield from _iterative_engines(model, budget)


def _upstream_bytes(model: Survey) -> int:
    matrix = model.matrices * model.size**2 * model.itemsize
    kernel = _TYPICAL_KERNEL_COPIES * matrix
    if model.covariance is not None and model.route is not Route.STATIONARY:
        kernel = max(kernel, int(model.covariance.at(model.points)))
    return (kernel + _UPSTREAM_COPIES * matrix) * (_HOST_TILE_SLACK if model.on_host and matrix < POOLED_BELOW else 1)


def _structure_bytes(model: Survey) -> int:
    assert model.covariance is not None
    vectors = model.matrices * model.size * model.itemsize * model.vectors * _CG_COPIES
    if model.structure is Structure.KRONECKER:
        eigenproblem = 8 * model.matrices * model.points**2 * 8  # GPyTorch solves it in float64.
        return int(model.covariance.at(model.points) + eigenproblem + vectors)
    passes = 3 if model.structure is Structure.LOW_RANK else 2
    return int(passes * model.covariance.at(model.points) + vectors)


def _tilings(model: Survey) -> list[Tiling]:
    """From the fastest to the smallest."""
    if model.on_host:
        widest, largest = (128 if model.size < 1500 else 256 if model.size < 10_000 else 512), 64 * MIB
    else:
        widest, largest = min(4096, 2 ** round(math.log2(max(256, model.size / 8)))), 2 * GIB
    tilings = []
    while widest >= _NARROWEST:
        width = min(model.points, max(1, widest // model.outputs))
        tilings.append(Tiling(min(model.points, width if model.route is Route.FORWARD else 4 * width), width))
        widest //= 2
    return [tiling for tiling in tilings if _tile_bytes(model, tiling) <= largest] or tilings[-1:]


def _tile_bytes(model: Survey, tiling: Tiling) -> int:
    tile = model.group * tiling.height * tiling.width * model.outputs**2 * model.itemsize
    if model.route is Route.STATIONARY or model.covariance is None:
        work: float = (_RBF_TILE_COPIES if model.is_rbf else _MATERN_TILE_COPIES) * tile
    elif model.route is Route.FORWARD or model.structure is not Structure.NONE:
        work = model.covariance.at(tiling.height + tiling.width) + 4 * _TILE_BACKWARD_COPIES * tile
    else:
        work = model.covariance.quadratic * tiling.height * tiling.width + model.covariance.linear * tiling.height
        work += model.covariance.constant + _TILE_BACKWARD_COPIES * tile
    return int(work * (_HOST_TILE_SLACK if model.on_host else 1))


def _common_bytes(model: Survey, tiling: Tiling) -> int:
    """The model's own forward and backward pass, the features and their gradients, and one tile."""
    numbers = model.matrices * (model.points * (model.features + 2) * _FEATURE_COPIES + 12 * model.size)
    held = int(numbers * model.itemsize + 2 * model.bytes_a_point * model.points)
    return held + _tile_bytes(model, tiling) + (HOST_MARGIN if model.on_host else 0)


def _cholesky(model: Survey, tiling: Tiling) -> Engine:
    width = tiling.width * model.outputs
    triangle = model.size * (model.size + width) // 2
    workspace = (model.size + 2 * min(model.size, 2048)) * width
    transient = model.group * workspace * model.itemsize + _common_bytes(model, tiling)
    needed = model.kept * triangle * model.itemsize + transient
    return Engine(Method.CHOLESKY, needed, tiling=tiling, transient_bytes=transient)


def _iterative_engines(model: Survey, budget: int) -> Iterator[Engine]:
    tilings = _tilings(model)
    # No matrix product here is large, so on the host a tile is best kept to what the processor's cache holds.
    largest = min(budget / 3, 24 * MIB) if model.on_host else budget / 3
    tilings = [tiling for tiling in tilings if _tile_bytes(model, tiling) <= largest] or tilings[-1:]
    rank = model.rank
    while rank > _LOWEST_RANK:
        yield _iterative(model, tilings[0], rank)
        rank = max(_LOWEST_RANK, rank * 3 // 4)
    yield from (_iterative(model, tiling, rank) for tiling in tilings)


def _iterative(model: Survey, tiling: Tiling, rank: int) -> Engine:
    bases = model.kept * model.size * rank * model.itemsize
    vectors = model.group * model.size * _CG_COPIES * model.vectors * model.itemsize
    among_landmarks = _tile_bytes(model, Tiling(rank // model.outputs, rank // model.outputs))
    landmarks = model.group * 8 * rank**2 * 8 + max(0, among_landmarks - _tile_bytes(model, tiling))
    common = _common_bytes(model, tiling)
    # The preconditioner is finished before the vectors are made.
    needed = bases + max(vectors, landmarks) + common
    return Engine(Method.ITERATIVE, needed, False, tiling, rank, needed - bases - vectors - common // 2)
