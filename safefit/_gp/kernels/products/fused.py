"""What the fused products for CUDA have in common: a few widths to compile for, and launches of a bounded length."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from safefit._gp.kernels.prior import Route
from safefit._gp.kernels.products.base import KernelProduct
from safefit._gp.kernels.sizing import Survey
from safefit._gp.kernels.stationary import StationaryTiles
from safefit._gp.kernels.tiles import Tiles, spans

# Each number of vectors is compiled anew, so they are padded to one of these. GPyTorch's probes and a residual make 11.
WIDTHS = (1, 4, 11, 16)
# Operations on 4 bytes in a launch. Ctrl-C is heard only between launches, and a display's watchdog ends a long one.
_WORK = 2**40


class FusedProduct(KernelProduct):
    """A product that computes each correlation in registers, where it is used.

    A launch covers every row, which fills a large card, and some of the columns. The ranks share the columns.
    """

    needs_tiles = False
    speedup = 50  # A guess, from how little of a tile's traffic to memory is left.

    def supports(self, model: Survey) -> bool:
        return model.route is Route.STATIONARY and model.device.type == "cuda"

    def workspace_bytes(self, model: Survey) -> int:
        # The gradient takes more vectors than this, but comes when the solver's own are gone.
        copies = 2 * (model.features + 1) + 3 * _width_for(min(model.vectors, WIDTHS[-1]))
        return model.block_bytes + copies * model.size * model.itemsize

    def matmul(self, tiles: Tiles, vectors: Tensor) -> Tensor:
        assert isinstance(tiles, StationaryTiles)
        parts = [self.row_sums(tiles, _padded(part))[:, : part.size(1)] for part in vectors[0].split(WIDTHS[-1], -1)]
        return torch.cat(parts, -1).mul_(tiles.variance).unsqueeze(0)

    def gradient(self, tiles: Tiles, left: Tensor, right: Tensor, scale: float) -> None:
        assert isinstance(tiles, StationaryTiles)
        for pair in zip(left[0].split(WIDTHS[-1], -1), right[0].split(WIDTHS[-1], -1), strict=True):
            sums = self.gradient_sums(tiles, torch.cat([_padded(part) for part in pair], -1))
            tiles.add_pull(scale * sums[:, :-1], scale / 2 * sums[:, -1].sum())

    def row_sums(self, tiles: StationaryTiles, vectors: Tensor) -> Tensor:
        """Compute Σⱼ kᵢⱼ vⱼ over this rank's columns, where k is the correlation."""
        raise NotImplementedError

    def gradient_sums(self, tiles: StationaryTiles, both: Tensor) -> Tensor:
        """Compute Σⱼ wᵢⱼ slopeᵢⱼ (zⱼ − zᵢ) beside Σⱼ wᵢⱼ kᵢⱼ, where `both` is [L, R] and W = L Rᵀ + R Lᵀ."""
        raise NotImplementedError


def columns_per_launch(points: int, features: int, vectors: int, itemsize: int) -> int:
    """Find how many columns make a launch of a few hundredths of a second on a large card."""
    return max(1, 4 * _WORK // (points * (2 * features + vectors + 1) * itemsize))


def launches(tiles: StationaryTiles, vectors: int, step: int = 1) -> Iterator[slice]:
    """Yield this rank's columns, one launch at a time and in units of `step`."""
    own = tiles.ranks.shard_of(-(-tiles.points // step))
    length = columns_per_launch(tiles.points, tiles.z.size(1), vectors, tiles.z.itemsize)
    return spans(own.start, own.stop, -(-length // step))


def _width_for(count: int) -> int:
    return next(width for width in WIDTHS if width >= count)


def _padded(vectors: Tensor) -> Tensor:
    missing = _width_for(vectors.size(1)) - vectors.size(1)
    return pad(vectors, (0, missing)) if missing else vectors
