"""Keeping factorisations between calls, for exactly as long as the model stays the same."""

import collections
import hashlib
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from safefit._core.run import Run
from safefit._gp.posterior.factors import Factors
from safefit._gp.upstream.caches import cache_of
from safefit._torch.checksum import checksum

_KEY = "safefit"


class Keepsake:
    """What one call leaves on a module for the next. It lives among GPyTorch's own caches, and is dropped with those.

    Attributes:
        factors: Those of the module itself, if it is an exact GP.
        notes: What trials have shown of it.
    """

    def __init__(self) -> None:
        self.factors: Factors | None = None
        self.notes: dict[Hashable, Any] = {}
        self._fingerprint = b""

    @staticmethod
    def taken_from(model: Module, run: Run) -> "Keepsake | None":
        """Take the last call's off the model. If anything has changed since, there is none."""
        kept = cache_of(model).pop(_KEY, None)
        return kept if kept is not None and kept._fingerprint == _fingerprint_of(model, run) else None

    def keep_on(self, model: Module, run: Run) -> None:
        self._fingerprint = _fingerprint_of(model, run)
        cache_of(model)[_KEY] = self

    def __reduce__(self) -> Any:
        return type(None), ()  # A pickle or a copy of the model goes without.


def _fingerprint_of(model: Module, run: Run) -> bytes:
    """Hash the contents: GPyTorch's setters write through `.data`, which torch's version counters do not see."""
    digest, on_devices = hashlib.sha256(), collections.defaultdict(list)
    for module in model.modules():
        digest.update(str(id(module)).encode())
        for value in _values_in([*vars(module).values(), *module._parameters.values(), *module._buffers.values()]):
            if isinstance(value, Tensor) and value.layout == torch.strided:
                digest.update(f"{value.shape}{value.dtype}{value.device}".encode())
                if not value.is_cpu:
                    on_devices[value.device].append(value)
                for part in value.detach().reshape(-1).split(2**18) if value.is_cpu else ():
                    digest.update(np.ascontiguousarray(part.numpy()).data)
            elif isinstance(value, int | float | str):
                digest.update(repr(value).encode())
    for tensors in on_devices.values():
        digest.update(str(checksum(tensors, (run.budget or 0) // 4)).encode())
    return digest.digest()


def _values_in(values: list[Any]) -> Iterator[Any]:
    for value in values:
        yield from value if isinstance(value, tuple | list) else [value]
