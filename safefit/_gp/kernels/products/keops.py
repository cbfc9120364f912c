"""The product with an RBF or Matérn matrix, and its gradient, by KeOps (Charlier et al. 2021)."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from safefit._gp.kernels.products.fused import FusedProduct, launches
from safefit._gp.kernels.stationary import RBF, StationaryTiles

if TYPE_CHECKING:
    from pykeops.torch import LazyTensor


class KeOpsProduct(FusedProduct):
    name = "KeOps"

    def row_sums(self, tiles: StationaryTiles, vectors: Tensor) -> Tensor:
        lazy, vectors = _lazy_tensor(tiles.z.device), vectors.contiguous()
        z, sums = tiles.z.contiguous(), torch.zeros_like(vectors)
        for columns in launches(tiles, vectors.size(1)):
            correlation, _ = _profile(lazy(z, axis=0).sqdist(lazy(z[columns], axis=1)), tiles.smoothness)
            sums += (correlation * lazy(vectors[columns], axis=1)).sum(dim=1)
        return sums

    def gradient_sums(self, tiles: StationaryTiles, both: Tensor) -> Tensor:
        lazy, z, swapped = _lazy_tensor(tiles.z.device), tiles.z.contiguous(), both.roll(both.size(1) // 2, 1)
        ours, sums = lazy(both.contiguous(), axis=0), z.new_zeros(len(z), z.size(1) + 1)
        for columns in launches(tiles, both.size(1)):
            differences = lazy(z[columns], axis=1) - lazy(z, axis=0)
            correlation, slope = _profile(differences.sqnorm2(), tiles.smoothness)
            weights = ours | lazy(swapped[columns].contiguous(), axis=1)
            sums += (weights * (slope * differences).concat(correlation)).sum(dim=1)
        return sums


def _lazy_tensor(device: torch.device) -> Callable[..., "LazyTensor"]:
    import pykeops.config
    from pykeops.torch import LazyTensor

    # Its CPU code would be handed the device's pointers, and no `except` survives that.
    if device.type != "cpu" and not (device.type == "cuda" and pykeops.config.gpu_available):
        raise RuntimeError("it has no GPU back end, for which it needs the CUDA toolkit's headers and nvrtc")
    return LazyTensor


def _profile(squares: "LazyTensor", smoothness: float) -> tuple["LazyTensor", "LazyTensor"]:
    """Write the correlation, and minus its derivative by the squared distance."""
    if smoothness == RBF:
        return (-squares).exp(), (-squares).exp()
    squares = squares.clamp(0, 10**6)  # An overflow would give 0 × ∞.
    distance = squares.sqrt()
    decay = (-distance).exp()
    if smoothness == 0.5:
        return decay, decay * squares.rsqrt() / 2  # KeOps takes 1 / √0 as 0, so coincident points get no gradient.
    if smoothness == 1.5:
        return decay * (1 + distance), decay / 2
    third = 1 / 3  # KeOps would round a division by 3 to float32.
    return decay * (1 + distance + squares * third), decay * (1 + distance) * third / 2
