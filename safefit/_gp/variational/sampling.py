"""Reading a loader in large chunks, and drawing a fair sample from it however it is ordered or sharded."""

import itertools
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from safefit._core.memory.sizes import MIB
from safefit._gp.loaders.batches import Batch
from safefit._gp.variational.objective import VariationalObjective
from safefit._torch.distributed import Ranks

_MOST_COPIES = 8
_NO_KEY = 2**62
_LARGEST_SAMPLE_BYTES = 64 * MIB


def sample_size(objective: VariationalObjective, batch: Batch, wanted: int) -> int:
    """Count the rows like those of `batch` that fit beside the fit. While drawn, a sample is held four times over."""
    spare = objective.budget - objective.footprint.bytes_for(min(objective.most_rows // 2, 8192))
    row = 16 + sum(tensor.nbytes for tensor in batch.tensors()) // batch.rows
    return max(256, min(wanted, min(_LARGEST_SAMPLE_BYTES, spare // 4) // row))


def regrouped(batches: Iterable[Batch], rows: Callable[[], int]) -> Iterator[Batch]:
    """Join batches for as long as they stay within `rows()`."""
    waiting: list[Batch] = []
    count = 0
    for batch in batches:
        if waiting and count + batch.rows > rows():
            yield Batch.join(waiting)
            waiting, count = [], 0
        if batch.rows >= rows():
            yield batch
        else:
            waiting.append(batch.map(torch.clone))  # The loader may fill the same tensors for its next batch.
            count += batch.rows
    if waiting:
        yield Batch.join(waiting)


def fair_sample(epoch: Callable[[], Iterable[Batch]], size: Callable[[Batch], int], ranks: Ranks) -> tuple[Batch, int]:
    """Draw a uniform sample in random order, the same on every rank, and count the rows that there were.

    This is bottom-k sampling: each row gets a key, and those with the lowest are kept. The key is a hash of the row, so
    that the sample depends neither on the order nor on the shards. Equal rows would come in clumps, so if there are
    many, the keys are drawn at random in a second pass.

    Args:
        size: Asked of the first batch.
    """
    clumped = False
    generator = np.random.default_rng(ranks.rank)

    def hashed(chunk: Batch) -> np.ndarray:
        nonlocal clumped
        keys = _hashes_of(chunk)
        clumped = clumped or np.unique(keys, return_counts=True)[1].max() > _MOST_COPIES
        return keys

    sample, keys, limit, total = _lowest(epoch(), size, hashed, ranks)
    if ranks.sum(int(clumped or 2 * len(np.unique(keys)) < len(keys))):
        del sample
        sample, keys, limit, total = _lowest(epoch(), size, lambda c: generator.integers(_NO_KEY, size=c.rows), ranks)
    return _merged(sample, keys, limit, ranks) if ranks.size > 1 else sample, ranks.sum(total)


def _lowest(
    batches: Iterable[Batch], size: Callable[[Batch], int], keys_of: Callable[[Batch], np.ndarray], ranks: Ranks
) -> tuple[Batch, np.ndarray, int, int]:
    remaining = iter(batches)
    limit = min(ranks.all_gather(size(first := next(remaining))))
    kept: list[Batch] = []
    keys, total = np.empty(0, np.int64), 0
    for chunk in regrouped(itertools.chain([first], remaining), lambda: limit // 2):
        total += chunk.rows
        keys = np.concatenate([keys, keys_of(chunk)])
        keys = keys[chosen := np.argsort(keys, kind="stable")[:limit]]
        kept = [Batch.join([*kept, chunk]).take(torch.from_numpy(chosen).to(chunk.targets.device))]
    return kept[0], keys, limit, total


def _merged(own: Batch, keys: np.ndarray, limit: int, ranks: Ranks) -> Batch:
    """Merge the ranks' samples.

    Each rank writes its rows to their places among zeros, and the sum is the whole sample.
    """
    everyones = ranks.all_gather(keys)
    order = np.argsort(np.concatenate(everyones), kind="stable")[:limit] - sum(map(len, everyones[: ranks.rank]))
    places = torch.from_numpy(np.flatnonzero((order >= 0) & (order < len(keys)))).to(own.targets.device)

    def spread(tensor: Tensor) -> Tensor:
        if (axis := own.row_axis(tensor)) is None:
            return tensor
        whole = tensor.new_zeros(*tensor.shape[:axis], len(order), *tensor.shape[axis + 1 :])
        ranks.all_reduce_(whole.index_copy_(axis, places, tensor.narrow(axis, 0, len(places))))
        return whole

    return own.map(spread)


def _hashes_of(chunk: Batch) -> np.ndarray:
    keys = np.zeros(chunk.rows, np.uint64)
    for tensor in (*chunk.inputs, chunk.targets):
        columns = tensor.movedim(chunk.row_axis(tensor) or 0, -1).reshape(-1, chunk.rows)
        for column in columns.cpu().float().numpy().view(np.uint32):
            keys += column
            for multiplier in (0x9E3779B97F4A7C15, 0xD6E8FEB86659FD93):
                keys *= np.uint64(multiplier)
                keys ^= keys >> np.uint64(32)
    return (keys >> np.uint64(2)).astype(np.int64)
