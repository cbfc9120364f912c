"""The state of modules, optimisers and random generators, as plain values that load without running code."""

import itertools
import random
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

_LEFT_OUT: Any = object()


def snapshot(module: Module, copy: bool = True) -> dict[str, Tensor]:
    """Copy parameters and buffers to the CPU. `state_dict` would run hooks, and BoTorch's transform the data anew."""
    return {name: tensor.detach().to("cpu", copy=copy) for name, tensor in _tensors_of(module).items()}


@torch.no_grad()
def restore(module: Module, saved: dict[str, Tensor]) -> None:
    """Write a snapshot back into a module."""
    own, parts = _tensors_of(module), dict(module.named_modules())
    device = next((tensor.device for tensor in own.values()), "cpu")
    for name, values in saved.items():
        path, _, last = name.rpartition(".")
        if name in own and own[name].shape == values.shape:
            if not torch.equal(own[name].cpu(), values.to(own[name].dtype)):
                own[name].copy_(values)
        elif (
            path in parts
            and last not in parts[path]._parameters
            and (name in own or getattr(parts[path], last, None) is None)
        ):
            parts[path]._buffers[last] = values.to(device, copy=True)  # Some are made or resized on first use.
            vars(parts[path]).pop(last, None)


def plain(item: object) -> Any:
    """Move the tensors in `item` to the CPU, and leave out the entries of any dict that are not plain values."""
    if isinstance(item, Tensor):
        return item.detach().cpu()
    if isinstance(item, np.generic):
        return item.item()
    if type(item) is dict:
        pairs = ((key, plain(value)) for key, value in item.items() if type(key) in (str, int))
        return {key: value for key, value in pairs if value is not _LEFT_OUT}
    if isinstance(item, list | tuple) and type(item) in (list, tuple):
        parts = [plain(part) for part in item]
        return _LEFT_OUT if any(part is _LEFT_OUT for part in parts) else type(item)(parts)
    return item if type(item) in (type(None), bool, int, float, str) else _LEFT_OUT


class OptimizerState:
    """Saves and restores a torch optimiser.

    Settings such as `lr` go on as they were saved, unless the user now starts with others than then.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._given = [plain(group) for group in optimizer.state_dict()["param_groups"]]

    def saved(self) -> dict[str, Any]:
        return {"state": self._optimizer.state_dict(), "given": self._given}

    def differs_from(self, saved: dict[str, Any]) -> list[str]:
        """Name the settings that are neither those that the saved optimiser started with, nor those it ended with."""
        at_start, at_end = map(self._changed_since, (saved["given"], saved["state"]["param_groups"]))
        return sorted({key for first, last in zip(at_start, at_end, strict=True) for key in first & last})

    def restore(self, saved: dict[str, Any], with_settings: bool = True) -> None:
        own, groups = self._optimizer.state_dict()["param_groups"], saved["state"]["param_groups"]
        if with_settings:
            changes = zip(own, groups, self._changed_since(saved["given"]), strict=True)
            own = [new | {k: v for k, v in old.items() if k not in changed} for new, old, changed in changes]
        self._optimizer.load_state_dict(saved["state"] | {"param_groups": own})

    def _changed_since(self, groups: list[dict[str, Any]]) -> list[set[str]]:
        pairs = zip(self._given, itertools.chain(groups, itertools.repeat({})), strict=False)
        return [{key for key, value in now.items() if repr(then.get(key, value)) != repr(value)} for now, then in pairs]


def random_state(device: torch.device, generators: Sequence[torch.Generator] = ()) -> dict[str, Any]:
    """Read the state of the global generators of torch, NumPy and Python, and of `generators`."""
    backend: Any = getattr(torch, device.type, None)
    state = {"torch": torch.get_rng_state(), "generators": [generator.get_state() for generator in generators]}
    if device.type != "cpu" and hasattr(backend, "get_rng_state"):
        state[device.type] = backend.get_rng_state(device)
    legacy: Any = np.random.get_state(legacy=False)
    if legacy["bit_generator"] == "MT19937":
        legacy["state"]["key"] = legacy["state"]["key"].tolist()
        state["numpy"] = legacy
    return state | {"python": random.getstate()}


def restore_random_state(
    state: dict[str, Any], device: torch.device, generators: Sequence[torch.Generator] = ()
) -> None:
    torch.set_rng_state(state["torch"])
    for generator, saved in zip(generators, state["generators"], strict=False):
        generator.set_state(saved)
    if device.type in state:
        getattr(torch, device.type).set_rng_state(state[device.type], device)
    if "numpy" in state:
        np.random.set_state(state["numpy"])
    random.setstate(state["python"])


def _tensors_of(module: Module) -> dict[str, Tensor]:
    return dict(module.named_parameters()) | dict(module.named_buffers())
