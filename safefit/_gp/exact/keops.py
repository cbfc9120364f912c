"""The product of an RBF or Matérn correlation matrix with a few vectors, by KeOps."""

import functools
import math

import torch
from torch import Tensor

from safefit._gp.exact.stationary import RBF
from safefit._gp.exact.tiles import spans
from safefit._gp.team import ALONE, Team

# Matrix entries a call. Ctrl-C is heard only between calls, and a display's watchdog ends a kernel that runs long.
_ENTRIES = 2**35


def keops_product(z: Tensor, vectors: Tensor, smoothness: float, team: Team = ALONE) -> Tensor:
    from pykeops.torch import LazyTensor

    z, vectors = z.contiguous(), vectors.contiguous()
    product, own = torch.zeros_like(vectors), team.share_of(len(z))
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
    """Why KeOps cannot compute on `device`, or None if it compiles and gives the right answer."""
    try:
        z = torch.tensor([[0.0], [1.0]], dtype=torch.float32, device=device)
        product = keops_product(z, torch.ones_like(z), RBF)
    except Exception as error:  # A missing package, compiler, header or driver: KeOps has no one type for them.
        return f"{type(error).__name__}: {error}"
    return None if abs(float(product[0]) - 1 - math.exp(-1)) < 1e-4 else "it gave a wrong result"
