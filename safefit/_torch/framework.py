"""What the shared entry points do with any torch Module."""

import contextlib
from collections.abc import Callable, Iterator

from safefit._core.framework import Framework
from safefit._core.graph import Rule
from safefit._core.memory.pool import Pool
from safefit._torch.accelerator import has_accelerator, started_accelerators
from safefit._torch.holders import graph_clock, graph_holders
from safefit._torch.moving import DropGradients, ToCpu
from safefit._torch.solves import chunked_solves


class Torch(Framework):
    def release_rule(self) -> Rule:
        return DropGradients()

    def cpu_rule(self, copy: bool) -> Rule:
        return ToCpu(copy)

    def accelerators(self) -> list[Pool]:
        return started_accelerators()

    @contextlib.contextmanager
    def scope(self) -> Iterator[Callable[[], tuple[str, ...]]]:
        clock = [graph_clock()]
        try:
            with chunked_solves(has_accelerator()):
                yield lambda: graph_holders(*clock)
        finally:
            clock.append(graph_clock())


FRAMEWORK = Torch()
