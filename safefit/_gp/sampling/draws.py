"""The samples while they are made. They start as white noise on the host, and each route colours it in place."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from safefit._gp.kernels.tiles import spans
from safefit._gp.sampling.joint import Layout

# How many numbers are worked on at once. It is no share of the budget, so that the draws do not depend on that.
CHUNK = 2**17

# Some of a layout's matrices: a range of its batch, and one of its independent outputs.
Group = tuple[slice, slice]
ALL: Group = (slice(None), slice(None))


class Error(NamedTuple):
    """How far a route's covariances are from the exact ones, in units of the product of the standard deviations."""

    typical: float
    largest: float


class Draws:
    """Holds `values`, with the axes (sample, batch, row, `apart`)."""

    def __init__(self, layout: Layout, points: int, samples: int, like: Tensor, generator: torch.Generator | None):
        self.layout, self.samples = layout, samples
        self._generator, self._dtype, self._device = generator, like.dtype, like.device
        size = points * layout.rows
        self.values = torch.empty(samples, layout.batch, size, layout.apart, dtype=like.dtype, device="cpu")
        # In GPyTorch's order, so that with the global generator a job that fits in a chunk has upstream's draws.
        for chunk in self.chunks(layout.matrices * size):
            self.write(ALL, slice(None), chunk, self.normal(layout.matrices, size, chunk.stop - chunk.start))

    def normal(self, *shape: int) -> Tensor:
        source = self._device if self._generator is None else self._generator.device
        return torch.randn(shape, generator=self._generator, dtype=self._dtype, device=source).to(self._device)

    def chunks(self, numbers_per_sample: int) -> Iterator[slice]:
        return spans(0, self.samples, max(1, CHUNK // max(1, numbers_per_sample)))

    def read(self, group: Group, rows: slice | Tensor, samples: slice) -> Tensor:
        """Fetch some, with the axes (matrix, row, sample). On the host they may be a view."""
        return self._by_matrix(group, samples)[:, :, rows].flatten(0, 1).to(self._device)

    def write(self, group: Group, rows: slice | Tensor, samples: slice, values: Tensor) -> None:
        view = self._by_matrix(group, samples)
        view[:, :, rows] = values.cpu().unflatten(0, view.shape[:2])

    def space_for(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Give the place of the finished samples: that of `values`, unless a transform has changed their kind."""
        is_alike = math.prod(shape) == self.values.numel() and dtype == self.values.dtype
        return self.values.view(*shape) if is_alike else self.values.new_empty(*shape, dtype=dtype)

    def _by_matrix(self, group: Group, samples: slice) -> Tensor:
        return self.values[samples].permute(1, 3, 2, 0)[group]


def singly(layout: Layout) -> Iterator[Group]:
    """Yield each matrix as a group, in the order of the flattened batch."""
    return itertools.product(spans(0, layout.batch, 1), list(spans(0, layout.apart, 1)))
