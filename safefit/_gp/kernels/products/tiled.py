"""The product with any kernel's matrix, one torch tile after another."""

import torch
from torch import Tensor

from safefit._gp.kernels.products.base import KernelProduct
from safefit._gp.kernels.sizing import Survey
from safefit._gp.kernels.tiles import Tiles, add_product


class TiledProduct(KernelProduct):
    name = "torch tiles"

    def supports(self, model: Survey) -> bool:
        return True

    def matmul(self, tiles: Tiles, vectors: Tensor) -> Tensor:
        product = torch.zeros_like(vectors)
        for rows, columns in tiles.lower_triangle():
            block, down, across = tiles.block(rows, columns).to(vectors.dtype), tiles.lines(rows), tiles.lines(columns)
            add_product(product[:, down], block, vectors[:, across])
            if rows is not columns:
                add_product(product[:, across], block.mT, vectors[:, down])
            del block  # Before the next is made.
        return product
