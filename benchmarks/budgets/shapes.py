"""The sizes of a generated GP, and what is built from them."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks.budgets.kernels import EVERY


@dataclasses.dataclass(frozen=True)
class Shape:
    rows: int
    columns: int
    outputs: int
    inducing: int
    kernel: str
    dtype: torch.dtype = torch.float64

    def __str__(self) -> str:
        parts = [f"{self.rows} × {self.columns} in {str(self.dtype).removeprefix('torch.')}"]
        parts += [f"{self.outputs} outputs"] * (self.outputs > 1) + [f"{self.inducing} inducing"] * bool(self.inducing)
        return ", ".join(parts + [self.kernel] * bool(self.kernel))

    def inputs(self, rows: int) -> Tensor:
        return torch.rand(rows, self.columns, dtype=self.dtype)

    def data(self) -> tuple[Tensor, Tensor]:
        X = self.inputs(self.rows)
        Y = torch.sin(X[:, :1] * torch.linspace(3, 6, self.outputs) + X[:, 1:2] * 2)
        Y = Y + 0.2 * torch.randn_like(Y)
        return X, (Y - Y.mean(0)) / Y.std(0)

    def covariance(self) -> Any:
        return EVERY[self.kernel](self.columns)


class Built(NamedTuple):
    """`points` makes test points. `batch` is the (X, y) of a model that holds no data. `network` wraps the GP."""

    model: Any
    mll: Any
    points: Callable[[int], tuple[Tensor, ...]]
    batch: tuple[Tensor, Tensor] | None = None
    network: Any = None


class Kind(NamedTuple):
    """The largest sizes are those at which upstream takes about a second.

    Attributes:
        size: The most rows, times the outputs if they are `coupled`.
        outputs: The most outputs.
        kernels: Whether it takes any kernel.
    """

    build: Callable[[Shape, Tensor, Tensor], Built]
    size: int = 1800
    columns: int = 1000
    outputs: int = 1
    coupled: bool = False
    kernels: bool = False
    inducing: int = 0
