"""Reading a loader in large chunks, and drawing a fair sample from it however it is ordered."""

import itertools
from collections.abc import Callable, Iterable, Iterator

import torch

from safefit._gp.batches import Batch


def regrouped(batches: Iterable[Batch], rows: Callable[[], int]) -> Iterator[Batch]:
    """The same rows, in batches that are joined for as long as they stay within `rows()`."""
    waiting: list[Batch] = []
    count = 0
    for batch in batches:
        if waiting and count + batch.rows > rows():
            yield Batch.join(waiting)
            waiting, count = [], 0
        waiting.append(batch)
        count += batch.rows
    if waiting:
        yield Batch.join(waiting)


def fair_sample(batches: Iterable[Batch], size: Callable[[Batch], int]) -> tuple[Batch, int]:
    """A uniform sample in random order, and how many rows there were. `size` is asked of the first batch.

    Each row gets a random key, from a generator of our own, and those with the lowest keys are kept.
    """
    generator, remaining = torch.Generator().manual_seed(0), iter(batches)
    limit = size(first := next(remaining))
    kept: list[Batch] = []
    keys, total = torch.empty(0, dtype=torch.float64, device="cpu"), 0
    for chunk in regrouped(itertools.chain([first], remaining), lambda: limit // 2):
        total += chunk.rows
        keys = torch.cat([keys, torch.rand(chunk.rows, generator=generator, dtype=keys.dtype, device="cpu")])
        keys, chosen = keys.topk(min(limit, len(keys)), largest=False)
        kept = [Batch.join([*kept, chunk]).take(chosen.to(chunk.targets.device))]
    return kept[0], total
