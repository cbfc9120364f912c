"""Every call to `torch.cuda` and its siblings (`torch.xpu`, `torch.mps`, plug-in backends)."""

import contextlib
import os
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from safefit._core.memory import siblings
from safefit._core.memory.host import HOST
from safefit._core.memory.pool import Pool
from safefit._core.memory.sizes import format_bytes


class Accelerator:
    """The memory of one device, or of all of its kind if it has no index.

    A figure that the backend does not give reads as nothing used and no bound.
    """

    def __init__(self, device: torch.device) -> None:
        self.name = str(device)
        self._device = device
        self._backend: Any = getattr(torch, device.type, None)
        is_all = device.index is None and device.type == "cuda"
        self._devices = [torch.device("cuda", i) for i in range(torch.cuda.device_count())] if is_all else [device]

    def used(self) -> int:
        if self._device.type == "mps":
            return torch.mps.current_allocated_memory()
        return self._sum("memory_allocated")

    def high_water(self) -> int:
        # The records of several devices may be from different moments, so then the samples have to do.
        return self._sum("max_memory_allocated") if len(self._devices) == 1 else 0

    def free(self) -> int:
        if self._device.type == "mps":
            return max(0, torch.mps.recommended_max_memory() - self.used())
        unclaimed, total = self._ask("mem_get_info", (sys.maxsize, sys.maxsize))
        used = self.used()
        free = unclaimed + self._ask("memory_reserved", used) - used  # torch reuses the blocks that it has cached.
        share = self._ask("get_per_process_memory_fraction", 1.0)
        return free if share >= 1 else max(0, min(free, int(share * total) - used))

    def fair_share(self, free: int) -> int:
        others = siblings.other_workers()
        if others and self._device.type == "cuda":  # NVML can tell which of them are at work on other cards.
            from safefit._core.memory.cards import card_with

            if (card := card_with(physical_device(self._device))) is not None:
                return card.fair_share(free)
        return free // (len(others) + 1) // siblings.worker_threads()

    def trim(self) -> None:
        if hasattr(self._backend, "empty_cache"):
            self._backend.empty_cache()

    def is_healthy(self) -> bool:
        try:
            self._backend.synchronize() if self._device.type == "mps" else self._ask("synchronize", None)
        except RuntimeError:
            return False
        return True

    def _sum(self, question: str) -> int:
        """Add up one of the allocator's own figures. Reading those starts no device."""
        return sum(map(getattr(self._backend, question, lambda _: 0), self._devices))

    def _ask(self, question: str, default: object) -> Any:
        return getattr(self._backend, question)(self._device) if hasattr(self._backend, question) else default


def pool_of(device: torch.device) -> Pool:
    return HOST if device.type == "cpu" else Accelerator(device)


def computing_device(tensors: Iterable[torch.Tensor]) -> torch.device:
    """Find the first accelerator that any of the tensors is on, or else the CPU."""
    return next((tensor.device for tensor in tensors if tensor.device.type != "cpu"), torch.device("cpu"))


def has_accelerator() -> bool:
    return torch.cuda.is_available() or _other_backend() is not None


def started_accelerators() -> list[Pool]:
    """List the accelerators that may hold memory. Asking any other would start it, at hundreds of MiB for CUDA."""
    kinds = ["cuda"] if torch.cuda.is_initialized() else []
    if (other := _other_backend()) is not None and getattr(getattr(torch, other), "is_initialized", lambda: True)():
        kinds.append(other)
    return [Accelerator(torch.device(kind)) for kind in kinds]


def described_accelerators() -> list[tuple[str, str]]:
    """Name each, with a line about it. This starts them."""
    if (kind := "cuda" if torch.cuda.is_available() else _other_backend()) is None:
        build = f"for CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"
        return [("gpu", f"none found; torch was built {build}")]
    devices = [torch.device(kind, index) for index in range(getattr(torch, kind).device_count())]
    name_of = getattr(getattr(torch, kind), "get_device_name", str)
    return [(str(each), f"{name_of(each)}, {format_bytes(Accelerator(each).free())} free") for each in devices]


def physical_device(device: torch.device) -> str:
    """Name the card itself. Two processes may know it by different indices, and different cards by the same."""
    if device.type != "cuda":
        return str(device)
    card = torch.cuda.get_device_properties(device)
    return str(getattr(card, "uuid", (os.environ.get("CUDA_VISIBLE_DEVICES"), device.index)))


def _other_backend() -> str | None:
    """Name the available kind of accelerator that is not CUDA, if there is one."""
    if not hasattr(torch, "accelerator"):  # Before torch 2.6.
        return "mps" if torch.backends.mps.is_available() else "xpu" if torch.xpu.is_available() else None
    kind = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    return None if kind is None or kind.type == "cuda" else kind.type


def widest_dtype(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


@contextlib.contextmanager
def preserved_random_state(device: torch.device, seed: int | None = None) -> Iterator[None]:
    """Keep the numbers that are drawn inside, from `seed` if one is given, out of the user's sequence."""
    backend: Any = getattr(torch, device.type, None)
    own_generator = device.type != "cpu" and hasattr(backend, "get_rng_state")
    with torch.random.fork_rng([device] if own_generator else [], device_type=device.type if own_generator else "cuda"):
        if seed is not None:
            torch.default_generator.manual_seed(seed)
        if seed is not None and own_generator:
            backend.set_rng_state(torch.Generator(device).manual_seed(seed).get_state(), device)
        yield
