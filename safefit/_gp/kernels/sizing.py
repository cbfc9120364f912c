"""An exact GP in numbers, and what its tiles take. This is arithmetic, and touches no tensor."""

import enum
import math
from dataclasses import dataclass

import torch

from safefit._core.memory.host import HOST_MARGIN, HOST_SLACK, POOLED_BELOW
from safefit._core.memory.sizes import GIB, MIB
from safefit._gp.kernels.prior import Route
from safefit._gp.kernels.stationary import RBF
from safefit._gp.kernels.tiles import Tiling
from safefit._gp.upstream.settings import GPYTORCH_CHOLESKY_SIZE
from safefit._torch.probing import Growth

# Counts of live arrays, measured.
_RBF_TILE_COPIES, _MATERN_TILE_COPIES, _TILE_BACKWARD_COPIES, _VECTOR_COPIES = 3, 5, 5, 12
_GRID_COPIES = 20
_MEASURED_TILE_COPIES = 1  # What a solver holds beside a tile whose own peak is known.
_TUNED_FEATURE_COPIES, _PREDICTING_FEATURE_COPIES, _LEARNED_FEATURE_COPIES = 8, 3, 3
# The host's allocator and BLAS keep buffers of their own, and freed tiles are not always reused.
HOST_TILE_SLACK = 2
_NARROWEST = 16
_THIN = 0.6  # With more columns for each row, a root is costlier than the matrix itself.
_MOST_ENTRIES = 2**30  # cuBLAS counts in 32 bits.


class Structure(enum.Enum):
    NONE = enum.auto()
    LOW_RANK = enum.auto()
    KRONECKER = enum.auto()
    GRID = enum.auto()
    INTERPOLATED = enum.auto()  # Fast products, but no exact log-determinant.


@dataclass(frozen=True)
class Survey:
    """A model, in numbers.

    Attributes:
        outputs: Rows of a covariance matrix for each point.
        matrices: How many covariance matrices the batch has.
        rank: Of the preconditioner, where there is room.
        vectors: How many right-hand sides an iterative solve takes at once.
        route: Where tiles come from, or None if it has none. Then `obstacle` may say why.
        predicting: Whether the factors of the whole batch are to be kept, for predictions.
        smoothness: Of the kernel, if it has tuned tiles.
        covariance: What evaluating the covariances of the whole batch allocates.
        tile: What a square tile holds at once, with its backward pass in a fit, if that was measured.
        bytes_per_point: What the model's forward pass allocates, besides.
        data: The factor over the points, as a model of its own, if the covariance is a Kronecker product.
        root_columns: How many columns the covariance's root has, if it is of low rank. Otherwise 0.
        root_row: What computing rows of that root allocates, for the whole batch.
        inducing_points: How many the root is made from, if any.
        factors: The orders of the Kronecker factors that GPyTorch's own algebra would decompose.
        grid_points: How many its kernels interpolate from.
        learns_features: Whether the kernel's inputs need a gradient.
        trial_bytes: If the survey itself had to be stopped, what would let it finish. Otherwise 0.
    """

    points: int
    outputs: int
    matrices: int
    features: int
    itemsize: int
    device: torch.device
    rank: int
    chose_iterative: bool = False
    upstream_iterates: bool = False
    vectors: int = 11
    route: Route | None = None
    predicting: bool = False
    event_dimensions: int = 1
    smoothness: float | None = None
    obstacle: str = ""
    structure: Structure = Structure.NONE
    covariance: Growth | None = None
    tile: Growth | None = None
    bytes_per_point: float = 0.0
    data: "Survey | None" = None
    root_columns: int = 0
    root_row: Growth | None = None
    inducing_points: int = 0
    factors: tuple[int, ...] = ()
    grid_points: int = 0
    learns_features: bool = False
    trial_bytes: int = 0

    @property
    def size(self) -> int:
        """The order of one covariance matrix."""
        return self.points * self.outputs

    @property
    def on_host(self) -> bool:
        return self.device.type == "cpu"

    @property
    def is_structured(self) -> bool:
        """Whether it has a structure, and is large enough for that to pay."""
        return self.structure is not Structure.NONE and self.size > GPYTORCH_CHOLESKY_SIZE

    @property
    def has_own_solver(self) -> bool:
        """Whether it is a Kronecker product or of so low a rank that one of safefit's solvers uses that."""
        is_thin = self.route is None or self.root_columns < _THIN * self.size
        return self.data is not None or (self.root_columns > 0 and is_thin)

    @property
    def group(self) -> int:
        """How many matrices are worked on at once."""
        return 1 if self.route is Route.STATIONARY else self.matrices

    @property
    def kept(self) -> int:
        """How many matrices have their factors in memory at once."""
        return self.matrices if self.predicting else self.group

    @property
    def block_bytes(self) -> int:
        """The size of one block of right-hand sides."""
        return self.group * self.size * self.vectors * self.itemsize


def tilings(model: Survey) -> list[Tiling]:
    """List the sizes of tile that are worth trying, from the fastest to the smallest."""
    if model.on_host:
        widest, largest = (128 if model.size < 1500 else 256 if model.size < 10_000 else 512), 64 * MIB
    else:
        widest, largest = min(4096, _widest_on_accelerator(model)), 2 * GIB
    found = _halvings(model, widest)
    return [tiling for tiling in found if tile_bytes(model, tiling) <= largest] or found[-1:]


def larger_tilings(model: Survey) -> list[Tiling]:
    """List the sizes above those of `tilings` that save an accelerator launches, the largest first."""
    if model.on_host:
        return []
    usual, most = tilings(model)[0], _MOST_ENTRIES // (model.group * model.outputs**2)
    found = _halvings(model, _widest_on_accelerator(model))
    return [each for each in found if usual.height * usual.width < each.height * each.width <= most]


def _widest_on_accelerator(model: Survey) -> int:
    """Tiles on the diagonal are computed whole, so with fewer than 8 panels much of the work would be wasted."""
    return 2 ** round(math.log2(max(256, model.size / 8)))


def _halvings(model: Survey, widest: int) -> list[Tiling]:
    found = []
    while widest >= _NARROWEST:
        width = min(model.points, max(1, widest // model.outputs))
        # Where the copies of its inputs outweigh a tile, a square one has the most entries for its bytes.
        is_square = model.route is Route.FORWARD or (model.route is Route.KERNEL and model.features > 4 * width)
        found.append(Tiling(min(model.points, width if is_square else 4 * width), width))
        widest //= 2
    return found


def tile_bytes(model: Survey, tiling: Tiling) -> int:
    """Estimate what computing one tile takes, and in a fit differentiating it."""
    tile = model.group * tiling.height * tiling.width * model.outputs**2 * model.itemsize
    if model.route is Route.STATIONARY or model.covariance is None:
        work: float = (_RBF_TILE_COPIES if model.smoothness == RBF else _MATERN_TILE_COPIES) * tile
        work += 2 * tiling.width * model.features * model.itemsize
    else:
        growth = model.tile or model.covariance
        copies = _MEASURED_TILE_COPIES if model.tile else _TILE_BACKWARD_COPIES
        if model.route is Route.FORWARD:
            work = growth.at(tiling.height + tiling.width) + copies * tile * (1 if model.tile else 4)
        else:
            work = growth.constant + growth.quadratic * tiling.height * tiling.width + copies * tile
            work += growth.linear * (tiling.height + tiling.width / 3)
    return int(work * (HOST_TILE_SLACK if model.on_host else 1))


def row_bytes(model: Survey) -> int:
    """Estimate what grows with the rows alone: the model's forward and backward pass, and vectors like its targets."""
    vectors = _VECTOR_COPIES * model.matrices * model.size * model.itemsize
    passes = (1 if model.predicting else 2) * model.bytes_per_point * model.points
    return int(vectors + passes) + _LEARNED_FEATURE_COPIES * model.learns_features * _features(model)


def feature_bytes(model: Survey) -> int:
    """Estimate the copies of the inputs that tuned tiles make."""
    copies = _PREDICTING_FEATURE_COPIES if model.predicting else _TUNED_FEATURE_COPIES
    return copies * _features(model) * (model.route is Route.STATIONARY)


def kept_feature_bytes(model: Survey) -> int:
    """Estimate the copies of the inputs that a prediction's factors keep: the kernel's, and those of tuned tiles."""
    own = min(int(model.bytes_per_point * model.points), _features(model))
    return own + 2 * _features(model) * (model.route is Route.STATIONARY)


def prior_bytes(model: Survey, tiling: Tiling) -> int:
    """Estimate the model's own forward and backward pass, the features and their gradients, and one tile."""
    return row_bytes(model) + feature_bytes(model) + tile_bytes(model, tiling) + HOST_MARGIN * model.on_host


def grid_bytes(model: Survey, columns: int) -> int:
    """Estimate what a product of the interpolation grid's matrix with so many columns takes. It goes by the FFT."""
    return _GRID_COPIES * model.matrices * model.grid_points * columns * model.itemsize


def with_holes(model: Survey, arrays: int, each: int = 0) -> int:
    """Add the holes that the host's allocator leaves between arrays of `each` bytes, unless it maps them apart."""
    return int(arrays * HOST_SLACK) if model.on_host and each < POOLED_BELOW else arrays


def _features(model: Survey) -> int:
    return model.matrices * model.points * (model.features + 2) * model.itemsize
