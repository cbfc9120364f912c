"""A product and its gradient beside a dense matrix in float64 and autograd."""

import types

import torch

from safefit._gp.kernels.stationary import RBF, StationaryTiles
from safefit._gp.kernels.tiles import Tiling
from safefit._torch.distributed import Ranks

SMOOTHNESSES = (RBF, 0.5, 1.5, 2.5)


def correlations(z, smoothness):
    squares = (z[:, None] - z).square().sum(-1)
    r = torch.where(squares > 0, squares, 1).sqrt() * (squares > 0)  # Coincident points get no gradient.
    polynomial = {0.5: 1, 1.5: 1 + r, 2.5: 1 + r + squares / 3}
    return torch.exp(-squares) if smoothness == RBF else polynomial[smoothness] * torch.exp(-r)


def share(rank, size):
    ranks = Ranks()
    ranks.rank, ranks.size = rank, size
    return ranks


def problem(n, d, count, dtype, offset=0.0):
    """Points of which some are repeated, and vectors. None is contiguous."""
    generator = torch.Generator().manual_seed(n + d + count)
    z = torch.randn(d, n, generator=generator, dtype=dtype).mT / d**0.5 + offset
    z[n // 2 :: 3] = z[0].clone()
    left, right = torch.randn(2, 1, count, n, generator=generator, dtype=dtype).mT
    return types.SimpleNamespace(z=z, left=left, right=right, variance=torch.tensor(1.5, dtype=dtype))


def computed(product, given, smoothness, ranks=1, device="cpu", with_gradient=True):
    """The product and the two gradients, added up over the ranks."""
    z, left, right, variance = (each.to(device) for each in (given.z, given.left, given.right, given.variance))
    results = []
    for rank in range(ranks):
        tiles = StationaryTiles(smoothness, z, variance, Tiling(4096, 1024), share(rank, ranks))
        results.append([product.matmul(tiles, right)[0]])
        if with_gradient:
            product.gradient(tiles, left, right, 0.7)
            results[-1] += [gradient for _, gradient in tiles.pending_gradients()]
    return [sum(parts).cpu().double() for parts in zip(*results, strict=True)]


def assert_right(product, given, smoothness, **options):
    z, variance = (each.double().clone().requires_grad_() for each in (given.z, given.variance))
    times = variance * correlations(z, smoothness) @ given.right[0].double()
    expected = times.detach(), *torch.autograd.grad(0.7 * (given.left[0] * times).sum(), [z, variance])
    # A sum of random signs may be far smaller than its terms, and this is the size that is usual for it.
    usual = 0, 0, float((given.left[0] * times.detach()).norm())
    tolerance = 1e-5 if given.z.dtype == torch.float32 else 1e-13
    for ours, theirs, size in zip(computed(product, given, smoothness, **options), expected, usual, strict=False):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance * max(size, float(theirs.abs().max())))
