"""The product of an RBF or Matérn correlation matrix with a few vectors, by KeOps."""

import functools
import math

import torch
from torch import Tensor

from safefit._gp.kernels.prior import Route
from safefit._gp.kernels.products.base import KernelProduct
from safefit._gp.kernels.sizing import Survey
from safefit._gp.kernels.stationary import RBF, StationaryTiles
from safefit._gp.kernels.tiles import Tiles, spans
from safefit._torch.distributed import SINGLE_RANK, Ranks

# Matrix entries a call. Ctrl-C is heard only between calls, and a display's watchdog ends a kernel that runs long.
_ENTRIES = 2**35


class KeOpsProduct(KernelProduct):
    name = "KeOps"

    def supports(self, model: Survey) -> bool:
        return model.route is Route.STATIONARY and model.device.type == "cuda"

    def failure(self, device: torch.device) -> str | None:
        return keops_failure(device)

    def matmul(self, tiles: Tiles, vectors: Tensor) -> Tensor:
        assert isinstance(tiles, StationaryTiles)
        return keops_product(tiles.z, vectors[0], tiles.smoothness, tiles.ranks).mul_(tiles.variance).unsqueeze(0)


def keops_product(z: Tensor, vectors: Tensor, smoothness: float, ranks: Ranks = SINGLE_RANK) -> Tensor:
    from pykeops.torch import LazyTensor

    z, vectors = z.contiguous(), vectors.contiguous()
    product, own = torch.zeros_like(vectors), ranks.shard_of(len(z))
    for rows in spans(own.start, own.stop, max(2, _ENTRIES // len(z))):
        squares = LazyTensor(z[rows], axis=0).sqdist(LazyTensor(z, axis=1))
        if smoothness == RBF:
            correlation = (-squares).exp()
        else:
            distance = squares.sqrt()
            polynomial = {0.5: 1, 1.5: 1 + distance, 2.5: 1 + distance + squares / 3}[smoothness]
            correlation = (-distance).exp() * polynomial
        product[rows] = (correlation * LazyTensor(vectors, axis=1)).sum(dim=1)
    return product


@functools.cache
def keops_failure(device: torch.device) -> str | None:
    """Say why KeOps cannot compute on `device`, or None if it compiles and gives the right answer."""
    try:
        z = torch.tensor([[0.0], [1.0]], dtype=torch.float32, device=device)
        product = keops_product(z, torch.ones_like(z), RBF)
    except Exception as error:  # A missing package, compiler, header or driver: KeOps has no one type for them.
        return f"{type(error).__name__}: {error}"
    return None if abs(float(product[0]) - 1 - math.exp(-1)) < 1e-4 else "it gave a wrong result"
