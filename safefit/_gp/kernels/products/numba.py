"""The product with an RBF or Matérn matrix on the CPU. Numba is imported when it is first used."""

import sys

from torch import Tensor

from safefit._core.memory.sizes import MIB
from safefit._gp.kernels.prior import Route
from safefit._gp.kernels.products.base import KernelProduct
from safefit._gp.kernels.sizing import Survey
from safefit._gp.kernels.stationary import StationaryTiles
from safefit._gp.kernels.tiles import Tiles

_IMPORT_AND_COMPILE_BYTES = 192 * MIB
# With more features the distances are most of the work, and BLAS is the faster at those.
_MOST_FEATURES = 64


class NumbaProduct(KernelProduct):
    name = "Numba"
    speedup = 10

    def supports(self, model: Survey) -> bool:
        return model.route is Route.STATIONARY and model.on_host and model.features <= _MOST_FEATURES

    def setup_bytes(self) -> int:
        return 0 if f"{__package__}.numba_kernels" in sys.modules else _IMPORT_AND_COMPILE_BYTES

    def matmul(self, tiles: Tiles, vectors: Tensor) -> Tensor:
        from safefit._gp.kernels.products.numba_kernels import fused_product

        assert isinstance(tiles, StationaryTiles)
        return fused_product(tiles.z, vectors[0], tiles.smoothness, tiles.ranks).mul_(tiles.variance).unsqueeze(0)
