"""Multi-task covariances K ⊗ B, with K over the points and B over the tasks (Bonilla et al. 2007)."""

from typing import NamedTuple

import torch
from gpytorch import kernels
from torch import Tensor

from safefit._gp.kernels.tiles import Points, Tiles, unscaled


class Multitask(NamedTuple):
    """A kernel that is proven to be one Kronecker product, under any number of ScaleKernels."""

    data: kernels.Kernel
    tasks: kernels.IndexKernel
    scales: list[kernels.ScaleKernel]

    def task_covariance(self) -> Tensor:
        covariance = self.tasks.covar_matrix.to_dense()
        for scale in self.scales:
            covariance = covariance * scale.outputscale[..., None, None]
        return covariance


def as_multitask(kernel: kernels.Kernel) -> Multitask | None:
    """Take a kernel apart, if it is exactly a MultitaskKernel, or an LCMKernel of one."""
    inner, scales = unscaled(kernel)
    if type(inner) is kernels.LCMKernel and "forward" not in vars(inner) and len(inner.covar_module_list) == 1:
        inner = inner.covar_module_list[0]
    if type(inner) is not kernels.MultitaskKernel or "forward" in vars(inner):
        return None
    return Multitask(inner.data_covar_module, inner.task_covar_module, scales)


class KroneckerTiles(Tiles):
    """K ⊗ B + I ⊗ C, where K is `data`. C is what the covariance of the tasks' noise has off its diagonal.

    Attributes:
        tasks: B, with no graph.
        correlated_noise: C, with no graph.
    """

    def __init__(self, data: Tiles, tasks: Tensor, correlated_noise: Tensor) -> None:
        super().__init__(data.points, tasks.size(-1), data.tiling)
        self.data, self.tasks, self.correlated_noise = data, tasks.detach(), correlated_noise.detach()
        self._in_graph = tasks, correlated_noise
        self._pending: list[tuple[Tensor, Tensor]] = []

    def block(self, rows: Points, columns: Points) -> Tensor:
        block = torch.einsum("gij,gab->giajb", self.data.block(rows, columns), self.tasks).contiguous()
        if rows is columns:
            block.diagonal(dim1=1, dim2=3).add_(self.correlated_noise.unsqueeze(-1))
        return block.flatten(3).flatten(1, 2)

    def add_task_gradients(self, of_tasks: Tensor, of_noise: Tensor) -> None:
        """Add the gradients by B and by C. That by K goes to `data`."""
        pairs = zip(self._in_graph, (of_tasks, of_noise), strict=True)
        self._pending += [(tensor, gradient.to(tensor.dtype)) for tensor, gradient in pairs]

    def pending_gradients(self) -> list[tuple[Tensor, Tensor]]:
        return self._pending + self.data.pending_gradients()
