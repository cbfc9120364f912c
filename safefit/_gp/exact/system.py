"""What an engine is given, and what it gives back. Every tensor has a group of GPs as its first axis."""

from typing import NamedTuple

from torch import Tensor

from safefit._gp.exact.tiles import Tiles


class System(NamedTuple):
    """Targets minus the mean, which have the covariance A = `tiles` + diag(`noise`). Nothing here has a graph."""

    tiles: Tiles
    noise: Tensor
    residual: Tensor


class Solution(NamedTuple):
    """With r the residual: `deviance` is rᵀA⁻¹r + log|A|, `alpha` is A⁻¹r, and `precision` is the diagonal of A⁻¹."""

    deviance: Tensor
    alpha: Tensor
    precision: Tensor
