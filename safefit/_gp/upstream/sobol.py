"""The very same scrambled Sobol points as torch and BoTorch draw, in the space of the result.

torch scrambles all dimensions at once, which takes 14 KiB for each, and BoTorch then holds three copies of the points.
"""

import contextlib
from collections.abc import Iterable, Iterator

import torch
from botorch.optim import initializers
from botorch.utils.sampling import draw_sobol_samples
from botorch.utils.transforms import unnormalize
from torch import Tensor
from torch.quasirandom import SobolEngine

from safefit._gp.upstream.standins import renamed

_DIMENSIONS_AT_ONCE, _VALUES_AT_ONCE = 32, 2**15


@contextlib.contextmanager
def lean_sobol() -> Iterator[None]:
    """Draw leanly inside: raw samples, and the base samples of any sampler."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(renamed(SobolEngine, "_scramble", _scramble))
        if initializers.draw_sobol_samples is draw_sobol_samples:
            stack.enter_context(renamed(initializers, "draw_sobol_samples", _draw))
        yield


def _scramble(engine: SobolEngine) -> None:
    """Take a random digital shift and a random linear scramble (Matoušek 1998) from the generator, in torch's order."""
    generator = None if engine.seed is None else torch.Generator().manual_seed(engine.seed)
    bits, states = engine.MAXBIT, engine.sobolstate.split(_DIMENSIONS_AT_ONCE)

    def coin_flips(*shape: int) -> Tensor:
        return torch.randint(2, shape, device="cpu", generator=generator)

    engine.shift = coin_flips(engine.dimension, bits) @ 2 ** torch.arange(bits, device="cpu")
    for state in states:
        torch._sobol_engine_scramble_(state, coin_flips(len(state), bits, bits).tril_(), len(state))


def _draw(bounds: Tensor, n: int, q: int, batch_shape: Iterable[int] | None = None, seed: int | None = None) -> Tensor:
    width = q * bounds.size(-1)
    if batch_shape or n * width <= _VALUES_AT_ONCE:
        return draw_sobol_samples(bounds, n, q, batch_shape, seed)
    engine, points = SobolEngine(width, scramble=True, seed=seed), bounds.new_empty(n, q, bounds.size(-1))
    for block in points.split(max(1, _VALUES_AT_ONCE // width)):
        unit = engine.draw(len(block), dtype=bounds.dtype).view(block.shape).to(bounds.device)
        block.copy_(unnormalize(unit, bounds, update_constant_bounds=False))
    return points
