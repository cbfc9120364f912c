"""A checksum of tensors that is computed where they are, so that only one number goes to the host."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

_BYTES_PER_WORD, _FEWEST_WORDS, _MOST_WORDS = 48, 2**9, 2**24
# Odd 64-bit multipliers, as signed integers.
_SPREAD, _MIX = 0x9E3779B97F4A7C15 - 2**64, 0x2545F4914F6CDD1D


def checksum(tensors: Iterable[Tensor], workspace_bytes: int) -> int:
    """Sum the tensors' 32-bit words modulo 2⁶⁴, each times a pseudo-random odd weight for its position.

    Any change of one word shows, and a change of several is missed with a chance of about 2⁻³². The result does not
    depend on `workspace_bytes`. All the tensors are on one device.
    """
    total: Tensor | int = 0
    start = 1
    for words in _in_chunks(tensors, min(_MOST_WORDS, max(_FEWEST_WORDS, workspace_bytes // _BYTES_PER_WORD))):
        weights = torch.arange(start, (start := start + len(words)), device=words.device).mul_(_SPREAD)
        weights.bitwise_xor_(weights >> 29).mul_(_MIX).bitwise_or_(1)
        total = total + weights.mul_(words).sum()
    return int(total)


def _in_chunks(tensors: Iterable[Tensor], most: int) -> Iterator[Tensor]:
    """Yield their words, with small tensors joined: a model has dozens, and each operation is a kernel launch."""
    waiting: list[Tensor] = []
    for tensor in tensors:
        for part in tensor.detach().reshape(-1).split(most // 2) if tensor.numel() else ():
            # A stride of 0 on a single value counts as contiguous, and still cannot be viewed.
            part = part if part.stride() == (1,) else part.clone(memory_format=torch.contiguous_format)
            words = part.view(torch.int32) if part.itemsize >= 4 else part.view(torch.uint8).int()
            if waiting and sum(map(len, waiting)) + len(words) > most:
                yield torch.cat(waiting)
                waiting = []
            waiting.append(words)
    if waiting:
        yield torch.cat(waiting)
