"""Trying a product on a small block, against torch tiles, before it is trusted."""

from typing import NamedTuple

import torch
from torch import Tensor

from safefit._core.backoff import is_out_of_memory
from safefit._gp.kernels.products.base import KernelProduct
from safefit._gp.kernels.products.tiled import TiledProduct
from safefit._gp.kernels.stationary import RBF, StationaryTiles
from safefit._gp.kernels.tiles import Tiling
from safefit._torch.precision import full_precision

_TOLERANCE = {torch.float32: 1e-4, torch.float64: 1e-9}  # As a share of the largest value. TF32 would not pass.
_TILING = Tiling(266, 133)
_LONGEST_REASON = 300


class Trial(NamedTuple):
    """All that a product is compiled for, so that the code which is tried is the code which will run."""

    device: torch.device
    dtype: torch.dtype = torch.float32
    smoothness: float = RBF
    features: int = 10
    vectors: int = 11
    with_gradient: bool = True
    points: int = 530  # More than one block of any product, and a multiple of none.


_verdicts: dict[tuple[KernelProduct, Trial], str | None] = {}


def failure(product: KernelProduct, trial: Trial) -> str | None:
    """Say why a product does not work, or None if it does. The first call in a process may compile."""
    if (product, trial) not in _verdicts:
        try:
            _verdicts[product, trial] = _disagreement(product, trial)
        except Exception as error:  # A missing package, compiler, header or driver: there is no one type for them.
            # A compiler's message ends with the cause.
            reason = f"{type(error).__name__}: {' '.join(str(error).split())[-_LONGEST_REASON:]}"
            if is_out_of_memory(error):  # The next plan may have room.
                return reason
            _verdicts[product, trial] = reason
    return _verdicts[product, trial]


@torch.no_grad()
@full_precision()
def _disagreement(product: KernelProduct, trial: Trial) -> str | None:
    names = "product", "gradient by the inputs", "gradient by the variance"
    for name, ours, expected in zip(names, _results(product, trial), _results(TiledProduct(), trial), strict=False):
        if not (error := float((ours - expected).abs().max() / expected.abs().max())) <= _TOLERANCE[trial.dtype]:
            return f"its {name} was off by {error:.1e} on a trial block"
    return None


def _results(product: KernelProduct, trial: Trial) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)

    def uniform(*shape: int) -> Tensor:
        return torch.rand(shape, generator=generator, dtype=trial.dtype, device="cpu").to(trial.device)

    # Distances are near 1 with any number of features. With few, a grid keeps points from all but coinciding, where
    # the tiles' own gradient of Matérn ½ is rough; and it makes some coincide exactly. No sum of the vectors cancels.
    z = uniform(trial.points, trial.features).mul_(16).floor_().sub_(8).div_(4 * trial.features**0.5)
    left, right = uniform(2, 1, trial.points, trial.vectors)
    tiles = StationaryTiles(trial.smoothness, z, 1 + uniform(), _TILING)
    results = [product.matmul(tiles, right)]
    if trial.with_gradient:
        product.gradient(tiles, left, right, 0.5)
        by_inputs, by_variance = (gradient for _, gradient in tiles.pending_gradients())
        results += [by_inputs, by_variance]
    return results
