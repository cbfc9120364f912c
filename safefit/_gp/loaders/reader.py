"""Reading a loader's raw batches, and finding the same place in them again."""

import collections
import copy
import itertools
import random
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, Subset, TensorDataset, default_collate

from safefit._tables.conversion import to_numpy
from safefit._tables.frames import names_of
from safefit._torch.state import random_state, restore_random_state

_CPU = torch.device("cpu")


class Reader:
    """Reads a loader epoch by epoch, and records its place.

    A loader has no state to save. So its place is the random state in which the epoch began, and a count of batches
    to read again. The first epoch is read again too, which shows whether the data is the same.

    Args:
        keeps_place: Whether to record what `place` needs.

    Attributes:
        generators: The loader's own random generators.
        first_names: The column names of the frames in the first batch, by their place in it.
    """

    def __init__(self, loader: Iterable[object], keeps_place: bool = False) -> None:
        self._keeps_place = keeps_place
        self.first_names: dict[int, list[str]] = {}
        self._ahead: collections.deque[object] = collections.deque()
        self._loader, self._source = loader, _indexed_by_batch(loader)
        samplers = [getattr(holder, "sampler", None) for holder in (loader, getattr(loader, "batch_sampler", None))]
        found = [getattr(holder, "generator", None) for holder in (loader, *samplers)]
        self.generators = [generator for generator in found if isinstance(generator, torch.Generator)]
        self._sampler = next((sampler for sampler in samplers if isinstance(sampler, DistributedSampler)), None)
        self._begun = 0
        self._first: dict[str, Any] = {}
        self._current: dict[str, Any] = {}

    def epoch(self) -> Iterator[tuple[int, object]]:
        """Yield each batch of a new epoch, with its position."""
        record = self._current = {"read": 0, "ended": False, "in_order": 0, "in_any_order": 0}
        self._first = self._first or record
        if self._keeps_place:
            record["random"] = random_state(_CPU, self.generators)
        self._begun += 1
        before = None
        for position, raw in enumerate(self._shuffled_anew()):
            record["read"] += 1
            if self._begun == 1 and not position:
                self.first_names = names_in(raw)
            # A batch that drew from a global generator after the fit had drawn from it cannot be made again.
            if self._keeps_place and (before is None or before == _global_draws()):
                _add_checksums(record, raw)
            yield position, raw
            before = _global_draws() if self._keeps_place else None
        record["ended"] = True

    def peek(self, on_record: bool) -> Iterator[tuple[int, object]]:
        """Yield batches without taking them from the epochs to come. Those of a one-shot iterator are kept for that."""
        if not isinstance(self._loader, Iterator):
            yield from (self if on_record else Reader(self._loader)).epoch()
            return
        yield from enumerate(self._ahead)
        for raw in self._loader:
            self._ahead.append(_copied(raw))
            yield len(self._ahead) - 1, raw

    def place(self) -> dict[str, Any]:
        """Return what a checkpoint stores to find this place again."""
        now = random_state(_CPU, self.generators)
        return {"begun": self._begun, "first": self._first, "current": self._current, "random": now}

    def return_to(self, place: dict[str, Any]) -> tuple[Iterator[tuple[int, object]] | None, bool, bool]:
        """Read up to a place.

        Returns the rest of its epoch, whether the loader gave the same rows as then, and whether in the same order.
        """
        if not place["begun"]:
            return None, True, True
        rest = self._read_again(place["first"])
        same_rows = all(self._first[key] == place["first"][key] for key in ("read", "ended", "in_any_order"))
        if place["begun"] > 1:
            while self._begun < place["begun"] - 1 and _may_have_state(self._loader):
                collections.deque(self.epoch(), 0)
            self._begun = place["begun"] - 1
            rest = self._read_again(place["current"])
        restore_random_state(place["random"], _CPU, self.generators)
        return rest, same_rows, self._current["in_order"] == place["current"]["in_order"]

    def _read_again(self, record: dict[str, Any]) -> Iterator[tuple[int, object]]:
        restore_random_state(record["random"], _CPU, self.generators)
        rest = self.epoch()
        collections.deque(itertools.islice(rest, record["read"] + record["ended"]), 0)
        return rest

    def _shuffled_anew(self) -> Iterator[object]:
        """Begin an epoch.

        A DistributedSampler repeats its order unless it is told the epoch, which only the reader knows.
        """
        if self._sampler is None:
            return itertools.chain((self._ahead.popleft() for _ in range(len(self._ahead))), self._source)
        given = self._sampler.epoch
        self._sampler.set_epoch(given + self._begun - 1)
        try:
            batches = iter(self._source)
            return itertools.chain(list(itertools.islice(batches, 1)), batches)
        finally:
            self._sampler.set_epoch(given)


def names_in(raw: object) -> dict[int, list[str]]:
    """List the column names of the frames in a raw batch, by their place in it."""
    items = raw if isinstance(raw, list | tuple) else ()
    return {place: names for place, item in enumerate(items) if (names := names_of(item))}


def held_tensors(loader: Iterable[Any]) -> dict[str, list[Tensor]]:
    """List the loader's data, where all of it plainly lies in memory, and the rows that it is told to choose."""
    if isinstance(loader, list | tuple):
        are_tensors = all(isinstance(batch, list | tuple) and all(map(torch.is_tensor, batch)) for batch in loader)
        return {f"tensor {at}": list(each) for at, each in enumerate(zip(*loader, strict=False))} if are_tensors else {}
    dataset, subsets = _without_subsets(getattr(loader, "dataset", None))
    sampler = getattr(getattr(loader, "batch_sampler", None), "sampler", None)
    if type(dataset) is not TensorDataset or not type(sampler).__module__.startswith("torch."):
        return {}
    chosen = [getattr(sampler, name, ()) for name in ("indices", "weights", "num_samples", "rank")]
    rows = [*subsets, *(torch.as_tensor(each, device="cpu") for each in chosen)]
    return {f"tensor {at}": [tensor] for at, tensor in enumerate(dataset.tensors)} | {"choice of rows": rows}


def _copied(raw: object) -> object:
    """Copy a batch that is to be kept, because the loader may fill the same arrays for its next one."""
    if not isinstance(raw, list | tuple):
        return raw
    return [item.detach().clone() if isinstance(item, Tensor) else copy.copy(item) for item in raw]


def _may_have_state(loader: object) -> bool:
    """Tell whether an epoch may depend on the ones before, other than through the known generators."""
    if type(loader) is not DataLoader:
        return not isinstance(loader, list | tuple)
    parts = (
        loader.sampler,
        loader.batch_sampler or loader.sampler,
        getattr(loader.batch_sampler, "sampler", loader.sampler),
    )
    foreign = any(not type(part).__module__.startswith("torch.") for part in parts)
    return foreign or loader.persistent_workers or isinstance(loader.dataset, IterableDataset)


def _global_draws() -> tuple[object, ...]:
    numpy_state: Any = np.random.get_state(legacy=False)["state"]
    return (
        torch.get_rng_state().numpy().tobytes(),
        [np.asarray(part).tobytes() for part in numpy_state.values()],
        random.getstate(),
    )


def _add_checksums(record: dict[str, Any], raw: object) -> None:
    for item in raw if isinstance(raw, list | tuple) else ():
        try:
            numbers = item.detach().cpu().float() if isinstance(item, Tensor) else to_numpy(item, "A batch")
            values = np.ascontiguousarray(numbers, np.float32)
        except (TypeError, ValueError):  # The check of the batch has a better message.
            continue
        record["in_order"] = zlib.crc32(values.data, record["in_order"])
        record["in_any_order"] = (record["in_any_order"] + int(values.view(np.uint32).sum(dtype=np.uint64))) % 2**62


def _without_subsets(dataset: object) -> tuple[object, list[Tensor]]:
    subsets = []
    while type(dataset) is Subset:
        subsets.append(torch.as_tensor(dataset.indices, device="cpu"))
        dataset = dataset.dataset
    return dataset, subsets


def _indexed_by_batch(loader: Iterable[object]) -> Iterable[object]:
    """Make a loader that gives the same batches from the same draws, by one indexing operation a batch."""
    if type(loader) is not DataLoader or loader.num_workers or loader.collate_fn is not default_collate:
        return loader
    dataset, subsets = _without_subsets(loader.dataset)
    if type(dataset) is not TensorDataset or loader.batch_sampler is None:
        return loader
    return DataLoader(
        _ByBatch(dataset, subsets),
        sampler=loader.batch_sampler,
        batch_size=None,
        generator=loader.generator,
        pin_memory=loader.pin_memory,
    )


class _ByBatch(torch.utils.data.Dataset[tuple[Tensor, ...]]):
    def __init__(self, dataset: TensorDataset, subsets: list[Tensor]) -> None:
        self._dataset, self._subsets = dataset, subsets

    def __getitem__(self, rows: Iterable[int]) -> tuple[Tensor, ...]:
        index = torch.from_numpy(np.array(list(rows), dtype=np.int64))
        for subset in self._subsets:
            index = subset[index]
        return self._dataset[index]
