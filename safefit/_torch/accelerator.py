"""Every call to `torch.cuda` and its siblings (`torch.xpu`, `torch.mps`, plug-in backends)."""

import contextlib
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from safefit._core.memory.host import HOST
from safefit._core.memory.pool import Pool
from safefit._core.memory.sizes import format_bytes


class Accelerator:
    """The memory of one device. A figure that its backend does not give reads as nothing used and no bound."""

    def __init__(self, device: torch.device) -> None:
        self.name = str(device)
        self._device = device
        self._backend: Any = getattr(torch, device.type, None)

    def used(self) -> int:
        if self._device.type == "mps":
            return torch.mps.current_allocated_memory()
        return self._ask("memory_allocated", 0)

    def high_water(self) -> int:
        return self._ask("max_memory_allocated", 0)

    def free(self) -> int:
        if self._device.type == "mps":
            return max(0, torch.mps.recommended_max_memory() - self.used())
        unclaimed, total = self._ask("mem_get_info", (sys.maxsize, sys.maxsize))
        used = self.used()
        free = unclaimed + self._ask("memory_reserved", used) - used  # torch reuses the blocks that it has cached.
        share = self._ask("get_per_process_memory_fraction", 1.0)
        return free if share >= 1 else max(0, min(free, int(share * total) - used))

    def trim(self) -> None:
        if hasattr(self._backend, "empty_cache"):
            self._backend.empty_cache()

    def is_healthy(self) -> bool:
        try:
            self._backend.synchronize() if self._device.type == "mps" else self._ask("synchronize", None)
        except RuntimeError:
            return False
        return True

    def _ask(self, question: str, default: Any) -> Any:
        return getattr(self._backend, question)(self._device) if hasattr(self._backend, question) else default


def pool_of(device: torch.device) -> Pool:
    return HOST if device.type == "cpu" else Accelerator(device)


def computing_device(tensors: Iterable[torch.Tensor]) -> torch.device:
    """The first accelerator that any of the tensors is on, or else the CPU."""
    return next((tensor.device for tensor in tensors if tensor.device.type != "cpu"), torch.device("cpu"))


def has_accelerator() -> bool:
    return torch.cuda.is_available() or torch.accelerator.is_available()


def started_accelerators() -> list[Pool]:
    """The accelerators that may hold memory. Asking any other would start it, at hundreds of MiB for CUDA."""
    kinds = ["cuda"] if torch.cuda.is_initialized() else []
    other = torch.accelerator.current_accelerator()
    if other is not None and other.type != "cuda":
        backend = getattr(torch, other.type)
        if getattr(backend, "is_initialized", backend.is_available)():
            kinds.append(other.type)
    return [Accelerator(torch.device(kind)) for kind in kinds]


def described_accelerators() -> list[tuple[str, str]]:
    """The name of each, and a line about it. This starts them."""
    kind = torch.accelerator.current_accelerator()
    if kind is None or not torch.accelerator.is_available():
        build = f"for CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"
        return [("gpu", f"none found; torch was built {build}")]
    devices = [torch.device(kind.type, index) for index in range(torch.accelerator.device_count())]
    name_of = getattr(getattr(torch, kind.type), "get_device_name", str)
    return [(str(each), f"{name_of(each)}, {format_bytes(Accelerator(each).free())} free") for each in devices]


def widest_dtype(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


@contextlib.contextmanager
def preserved_random_state(device: torch.device, seed: int | None = None) -> Iterator[None]:
    """Numbers that are drawn inside, from `seed` if one is given, are not taken from the user's sequence."""
    backend: Any = getattr(torch, device.type, None)
    own_generator = device.type != "cpu" and hasattr(backend, "get_rng_state")
    with torch.random.fork_rng([device] if own_generator else [], device_type=device.type if own_generator else "cuda"):
        if seed is not None:
            torch.default_generator.manual_seed(seed)
        if seed is not None and own_generator:
            backend.set_rng_state(torch.Generator(device).manual_seed(seed).get_state(), device)
        yield
