"""Finding what keeps autograd graphs alive."""

import collections
import gc

import torch

_CONTAINERS = (list, dict, tuple, set, collections.deque)
_MOST_HOLDERS = 3


def graph_clock() -> int:
    """Read the number of the next autograd node. Each thread numbers its nodes in order."""
    return torch.autograd._get_sequence_nr()


def graph_holders(since: int, until: int) -> tuple[str, ...]:
    """Describe the containers that hold the most tensors whose graphs were made between two readings of the clock."""
    everything = gc.get_objects()
    tensors = (item for item in everything if issubclass(type(item), torch.Tensor))
    made = {id(t) for t in tensors if t.grad_fn is not None and since <= t.grad_fn._sequence_nr() < until}
    if not made:
        return ()
    counts = []
    for container in (item for item in everything if issubclass(type(item), _CONTAINERS)):
        # A list of (step, loss) pairs or of dicts is the holder, more than each of its items is.
        items = gc.get_referents(container)
        items += gc.get_referents(*(item for item in items if type(item) in (tuple, dict) and len(item) <= 16))
        if count := len(made.intersection(map(id, items))):
            counts.append((count, container))
    counts.sort(key=lambda pair: -pair[0])
    notable = [pair for pair in counts[:_MOST_HOLDERS] if pair[0] > max(1, counts[0][0] // 10)]
    found = [f"{count:,} tensors with graphs, held by {_describe(container)}" for count, container in notable]
    return tuple(found) or (f"{len(made):,} tensor(s) with graphs, held by variables or attributes",)


def _describe(container: object) -> str:
    namespaces = (referrer for referrer in gc.get_referrers(container) if type(referrer) is dict)
    names = (key for space in namespaces for key, value in space.items() if value is container and isinstance(key, str))
    name = next((name for name in names if name.isidentifier()), None)
    return f"a {type(container).__name__}" + (f" named {name}" if name else "")
