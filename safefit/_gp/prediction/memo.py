"""Keeping factorisations between calls, for exactly as long as the model stays the same."""

import hashlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from safefit._gp.prediction.strategy import MarginalStrategy
from safefit._memory.graph import rewrite
from safefit._tensors.moving import DropCaches

_KEY = "safefit"


class Memo:
    """It lives among GPyTorch's own caches, so that whatever drops those drops it."""

    def __init__(self) -> None:
        self.strategies: dict[int, MarginalStrategy] = {}
        self._fingerprint = b""

    @staticmethod
    def of(model: Any) -> "Memo":
        """The memo from the last call; or, if anything has changed since, an empty one on a model with no caches."""
        memo = vars(model).get("_memoize_cache", {}).pop(_KEY, None)
        if memo is None or memo._fingerprint != _fingerprint_of(model):
            memo = Memo()
            rewrite(model, [DropCaches()])
        return memo

    def keep_on(self, model: Any) -> None:
        self._fingerprint = _fingerprint_of(model)
        vars(model).setdefault("_memoize_cache", {})[_KEY] = self

    def __reduce__(self) -> Any:
        return type(None), ()  # A pickle or a copy of the model goes without.


def _fingerprint_of(model: Any) -> bytes:
    """Of the contents: GPyTorch's setters write through `.data`, which torch's version counters do not see."""
    digest = hashlib.sha256()
    for module in model.modules():
        digest.update(str(id(module)).encode())
        for value in _values_in([*vars(module).values(), *module._parameters.values(), *module._buffers.values()]):
            if isinstance(value, Tensor) and value.layout == torch.strided:
                digest.update(f"{value.shape}{value.dtype}{value.device}".encode())
                for part in value.detach().reshape(-1).split(2**18):
                    digest.update(np.ascontiguousarray(part.cpu().numpy()).data)
            elif isinstance(value, int | float | str):
                digest.update(repr(value).encode())
    return digest.digest()


def _values_in(values: list[Any]) -> Iterator[Any]:
    for value in values:
        yield from value if isinstance(value, tuple | list) else [value]
