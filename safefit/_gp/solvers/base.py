"""What fitting and predicting ask of a solver. Every tensor has a group of GPs as its first axis."""

import contextlib
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

from gpytorch.settings import use_keops
from torch import Tensor

from safefit._core.memory.host import HOST
from safefit._core.run import Run
from safefit._gp.kernels.products.tiled import TiledProduct
from safefit._gp.kernels.sizing import Survey
from safefit._gp.kernels.tiles import Tiles, Tiling
from safefit._torch.precision import full_precision


class System(NamedTuple):
    """Targets minus the mean, which have the covariance A = `tiles` + diag(`noise`). Nothing here has a graph.

    Attributes:
        guesses: Solutions with a nearby covariance, as columns. An iterative solver starts from what they span.
    """

    tiles: Tiles
    noise: Tensor
    residual: Tensor
    guesses: Tensor | None = None


class Solution(NamedTuple):
    """With r the residual: `inv_quad` is rᵀA⁻¹r, `alpha` is A⁻¹r, and `precision` is the diagonal of A⁻¹."""

    inv_quad: Tensor
    alpha: Tensor
    precision: Tensor


class Factorization(Protocol):
    """One system, made ready for solves. It may be kept from call to call, so each is told the `run` to report to.

    Whatever multiplies matrices in it does so under `full_precision`.
    """

    def solve(self, rhs: Tensor, run: Run) -> Tensor:
        """Compute A⁻¹ `rhs`."""

    def alpha(self, residual: Tensor, run: Run) -> Tensor:
        """Compute A⁻¹r for the residual of its system, as `backward` will."""
        return self.solve(residual.unsqueeze(-1), run).squeeze(-1)

    def rough_solve(self, rhs: Tensor, run: Run) -> Tensor:
        """Compute A⁻¹ `rhs`, to no more digits than a step of a fit needs."""
        return self.solve(rhs, run)

    def inv_quad(self, rhs: Tensor, run: Run) -> Tensor:
        """Compute kᵀA⁻¹k for each column k of `rhs`."""

    def logdet(self, run: Run) -> Tensor:
        """Compute log|A|."""

    def backward(self, scale: float, run: Run) -> Solution:
        """Send `scale` times the gradient of (rᵀA⁻¹r + log|A|) / 2 into the tiles. This uses the factorisation up."""


class Solver(Protocol):
    """A method of solving with one model's covariance, with its sizes chosen.

    Attributes:
        bytes: Its peak, and of that `transient_bytes` are free again once its factors are made.
        tiling: None for a solver that leaves the algebra to GPyTorch. Such a one has no `factorize`.
        is_exact: Whether its results are those of a Cholesky factorisation, to rounding.
        is_distributed: Whether the ranks of a process group share its work.
        back_off: After it has run out of memory, the share of its bytes that the next solver should aim for.
    """

    name: str
    model: Survey
    bytes: int
    transient_bytes: int = 0
    tiling: Tiling | None = None
    is_exact: bool = True
    is_distributed: bool = False
    back_off: float = 0.6

    @classmethod
    def candidates(cls, model: Survey, budget: int) -> Iterator["Solver"]:
        """Yield it in each size that is right for the model, the best first. They need not fit in `budget`."""

    def details(self) -> str:
        """Describe its sizes, for the plan."""
        if self.tiling is None or self.model.route is None:
            return f"{self.model.size:,} rows"
        return f"{self.model.size:,} rows, {self.model.route.value} of {self.tiling.height:,} × {self.tiling.width:,}"

    def expected_bytes(self) -> int:
        """Estimate its peak for the plan. `bytes` also has room for what it might have to fall back on."""
        return self.bytes

    def context(self) -> AbstractContextManager[object]:
        """Return the settings under which the model is evaluated."""
        if self.model.on_host:
            HOST.trim()  # The last evaluation's matrix may have left a hole that this one's does not fit into.
        # Inside a tile, a KeOps kernel would compile a formula for every new shape.
        return contextlib.nullcontext() if self.tiling is None else use_keops(False)

    def factorize(self, system: System) -> Factorization:
        """Prepare a system whose tiles are of its `tiling`."""
        raise TypeError(f"{self.name} leaves the algebra to GPyTorch.")

    @full_precision()
    def matmul(self, system: System, vectors: Tensor) -> Tensor:
        """Compute A `vectors`, without factorising."""
        system.tiles.ranks.all_reduce_(product := TiledProduct().matmul(system.tiles, vectors))
        return product.addcmul_(system.noise.unsqueeze(-1), vectors)
