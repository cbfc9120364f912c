"""The product with an RBF or Matérn matrix on CUDA, and its gradient. Triton is imported when it is first used."""

import torch
from torch import Tensor

from safefit._gp.kernels.products.fused import FusedProduct, launches
from safefit._gp.kernels.products.packing import packed, unpacked
from safefit._gp.kernels.stationary import RBF, StationaryTiles

WARPS = 4
# Rows of a program, and columns of a step. Each of the 128 threads has 16 bytes of rows, which is one load. With more,
# Triton's registers would spill; with fewer, it would spread a step's columns over warps, and sum in shared memory.
SHAPES = {torch.float32: (512, 8), torch.float64: (256, 4)}
_PROGRAMS = 2048  # An H100 runs 528 at once. With few rows, programs share them and take turns at the columns.


class TritonProduct(FusedProduct):
    name = "Triton"

    def row_sums(self, tiles: StationaryTiles, vectors: Tensor) -> Tensor:
        return _sums("product", tiles, vectors, vectors.size(1), vectors.size(1))

    def gradient_sums(self, tiles: StationaryTiles, both: Tensor) -> Tensor:
        return _sums("gradient", tiles, both, both.size(1) // 2, tiles.z.size(1) + 1)


def constants(smoothness: float, features: int, count: int, dtype: torch.dtype) -> dict[str, int]:
    """List what a kernel is compiled for."""
    order, (block, step) = 0 if smoothness == RBF else round(2 * smoothness), SHAPES[dtype]
    return {"ORDER": order, "FEATURES": features, "COUNT": count, "BLOCK": block, "STEP": step}


def _sums(kernel: str, tiles: StationaryTiles, vectors: Tensor, count: int, outputs: int) -> Tensor:
    from safefit._gp.kernels.products import triton_kernels

    z, (block, step) = tiles.z, SHAPES[tiles.z.dtype]
    points, given = packed(z, z.size(1), block), packed(vectors, vectors.size(1), block)
    # The outputs of the further turns take the room that the plan has for a tile.
    room = tiles.tiling.height * tiles.tiling.width // (len(points) * block * outputs)
    turns = min(-(-_PROGRAMS // len(points)), 1 + room, -(-len(z) // block))
    out = z.new_zeros(turns, len(points), outputs, block)
    launch = getattr(triton_kernels, kernel)[len(points), turns]
    fixed = constants(tiles.smoothness, z.size(1), count, z.dtype)
    with torch.cuda.device_of(z):  # Triton launches on the current device, wherever the tensors are.
        for steps in launches(tiles, vectors.size(1), step):
            launch(points, given, out, steps.start, steps.stop, **fixed, num_warps=WARPS)
    del points, given
    return unpacked(out.sum(0), len(z))
