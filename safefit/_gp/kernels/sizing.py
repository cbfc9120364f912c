"""An exact GP in numbers, and what its tiles take. This is arithmetic, and touches no tensor."""

import enum
import math
from dataclasses import dataclass

import torch

from safefit._core.memory.host import HOST_MARGIN
from safefit._core.memory.sizes import GIB, MIB
from safefit._gp.kernels.prior import Route
from safefit._gp.kernels.stationary import RBF
from safefit._gp.kernels.tiles import Tiling
from safefit._gp.upstream.settings import GPYTORCH_CHOLESKY_SIZE
from safefit._torch.probing import Growth

# Counts of live arrays, measured.
_RBF_TILE_COPIES, _MATERN_TILE_COPIES, _TILE_BACKWARD_COPIES, _FEATURE_COPIES = 3, 5, 5, 8
# The host's allocator and BLAS keep buffers of their own, and freed tiles are not always reused.
HOST_TILE_SLACK = 2
_NARROWEST = 16
_MOST_ENTRIES = 2**30  # cuBLAS counts in 32 bits.


class Structure(enum.Enum):
    NONE = enum.auto()
    LOW_RANK = enum.auto()
    KRONECKER = enum.auto()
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
        bytes_per_point: What the model's forward pass allocates, besides.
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
    bytes_per_point: float = 0.0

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
        found.append(Tiling(min(model.points, width if model.route is Route.FORWARD else 4 * width), width))
        widest //= 2
    return found


def tile_bytes(model: Survey, tiling: Tiling) -> int:
    """Estimate what computing and differentiating one tile takes."""
    tile = model.group * tiling.height * tiling.width * model.outputs**2 * model.itemsize
    if model.route is Route.STATIONARY or model.covariance is None:
        work: float = (_RBF_TILE_COPIES if model.smoothness == RBF else _MATERN_TILE_COPIES) * tile
    elif model.route is Route.FORWARD or model.structure is not Structure.NONE:
        work = model.covariance.at(tiling.height + tiling.width) + 4 * _TILE_BACKWARD_COPIES * tile
    else:
        work = model.covariance.quadratic * tiling.height * tiling.width + model.covariance.linear * tiling.height
        work += model.covariance.constant + _TILE_BACKWARD_COPIES * tile
    return int(work * (HOST_TILE_SLACK if model.on_host else 1))


def prior_bytes(model: Survey, tiling: Tiling) -> int:
    """Estimate the model's own forward and backward pass, the features and their gradients, and one tile."""
    numbers = model.matrices * (model.points * (model.features + 2) * _FEATURE_COPIES + 12 * model.size)
    held = int(numbers * model.itemsize + 2 * model.bytes_per_point * model.points)
    return held + tile_bytes(model, tiling) + (HOST_MARGIN if model.on_host else 0)
