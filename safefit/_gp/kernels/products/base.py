"""What an iterative solver asks of a kernel matrix."""

from typing import Protocol

import torch
from torch import Tensor

from safefit._gp.kernels.sizing import Survey
from safefit._gp.kernels.tiles import Tiles


class KernelProduct(Protocol):
    """A way of multiplying a kernel matrix by a few vectors, without storing it.

    Results cover this rank's share of the matrix, and add up over the ranks of `tiles`. It may fail in any way
    where its library is missing or broken, as `check` tries it first.

    Attributes:
        needs_tiles: Whether its product or its gradient computes tiles.
        speedup: Roughly how many of its products take the time of one pass over the tiles.
    """

    name: str
    needs_tiles: bool = True
    speedup: float = 1

    def supports(self, model: Survey) -> bool:
        """Tell from the numbers alone whether it can serve this model."""

    def failure(self, device: torch.device) -> str | None:
        """Say why it does not work on this device, if it does not, for a typical model. The first call may compile."""
        from safefit._gp.kernels.products.check import Trial, failure  # Its reference is a subclass of this one.

        return failure(self, Trial(device))

    def setup_bytes(self) -> int:
        """Estimate what loading it would still take, once a process. It is chosen only with that much to spare."""
        return 0

    def workspace_bytes(self, model: Survey) -> int:
        """Estimate what one product takes, its result included and a tile not."""
        return 2 * model.block_bytes

    def matmul(self, tiles: Tiles, vectors: Tensor) -> Tensor:
        """Compute K `vectors`, for vectors of shape (group, rows, count)."""

    def gradient(self, tiles: Tiles, left: Tensor, right: Tensor, scale: float) -> None:
        """Differentiate `scale` tr(`left`ᵀ K `right`), into the gradients that `tiles` collects."""

        def weights_of(rows: slice, columns: slice) -> Tensor:
            down, across = [left[:, rows], right[:, rows]], [right[:, columns], left[:, columns]]
            return torch.cat(down, -1) @ torch.cat(across, -1).mT

        tiles.add_symmetric_gradient(weights_of, scale / 2)
