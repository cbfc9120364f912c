"""CUDA devices and their memory, read through NVML so that no context is started."""

import contextlib
import os
import re
import sys
from collections.abc import Callable, Iterable
from typing import Any, NewType, TypeVar

import psutil
import pynvml

from safefit._core.memory import siblings
from safefit._core.memory.sizes import MIB

Handle = NewType("Handle", object)
T = TypeVar("T")

# What the driver takes when a process first uses a device. It is no part of a budget, but it is not free either.
_CONTEXT_BYTES = 512 * MIB


class Card:
    """The memory of one GPU or MIG instance, as a `Pool`. What NVML cannot tell reads as nothing used and no bound."""

    def __init__(self, ordinal: int, handle: Handle) -> None:
        self.name, self.uuid, self._handle = f"cuda:{ordinal}", pynvml.nvmlDeviceGetUUID(handle), handle

    def used(self) -> int:
        """Measure what is in use, less what is known to be other processes'.

        In a container NVML gives the host's process ids, so that this process cannot find itself among them.
        """
        held = _processes(self._handle)
        others = (size for pid, size in held.items() if pid != os.getpid() and psutil.pid_exists(pid))
        with contextlib.suppress(pynvml.NVMLError):
            return pynvml.nvmlDeviceGetMemoryInfo(self._handle).used - sum(others)
        return 0

    def high_water(self) -> int:
        return 0

    def free(self) -> int:
        context = 0 if os.getpid() in _processes(self._handle) else _CONTEXT_BYTES
        with contextlib.suppress(pynvml.NVMLError):
            return max(0, pynvml.nvmlDeviceGetMemoryInfo(self._handle).free - context)
        return sys.maxsize

    def trim(self) -> None:
        """Give back torch's idle cache, which XGBoost cannot use. Every release gives back CuPy's."""
        if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
            torch.cuda.empty_cache()

    def is_healthy(self) -> bool:
        return True

    def fair_share(self, free: int) -> int:
        """Compute this thread's part of `free` bytes, if each worker that is not at work on another card wants one."""
        here, elsewhere = (
            _processes(self._handle),
            {pid for each in _with_instances(_gpus()) for pid in _processes(each)},
        )
        pids = [worker.pid for worker in siblings.other_workers()]
        held = [here.get(pid, 0) for pid in pids if pid in here or pid not in elsewhere]
        return min(free, (free + sum(held)) // (len(held) + 1)) // siblings.worker_threads()


def card_with(uuid: str) -> Card | None:
    """Find the visible card that CUDA knows by this UUID, which it gives without NVML's prefix."""
    with contextlib.suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        for ordinal, device in enumerate(visible_devices()):
            if pynvml.nvmlDeviceGetUUID(device).endswith(uuid):
                return Card(ordinal, device)
    return None


def visible_devices() -> list[Handle]:
    """List the devices in the order of their CUDA ordinals, by the rules of CUDA_VISIBLE_DEVICES."""
    gpus = _gpus()
    if os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":  # CUDA puts the fastest first, by a guess of its own.
        gpus.sort(key=pynvml.nvmlDeviceGetCudaComputeCapability, reverse=True)
    chosen: list[Handle] = []
    for entry in os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(len(gpus))))).split(","):
        if len(found := _named(entry.strip(), gpus)) != 1:  # An entry that names no device ends the list.
            break
        if pynvml.nvmlDeviceGetUUID(found[0]) in map(pynvml.nvmlDeviceGetUUID, chosen):
            return []
        chosen += found
    # A GPU in MIG mode stands for its first instance, and beside an instance no whole GPU can be used.
    instances = [first for each in chosen for first in ([each] if _is_instance(each) else _instances(each)[:1])]
    return instances or chosen


def _named(entry: str, gpus: list[Handle]) -> list[Handle]:
    """List the devices that fit an index, the start of a UUID, or MIG-<a GPU's UUID>/<instance>/<compute instance>."""
    if index := re.match(r"\d+", entry):
        return gpus[int(index[0]) :][:1]
    if path := re.fullmatch(r"MIG-(GPU-[^/]+)/(\d+)/(\d+)", entry):
        instances = [each for gpu in _named(path[1], gpus) for each in _instances(gpu)]
        ids = pynvml.nvmlDeviceGetGpuInstanceId, pynvml.nvmlDeviceGetComputeInstanceId
        return [each for each in instances if tuple(str(id_of(each)) for id_of in ids) == path.groups()[1:]]
    devices = _with_instances(gpus) if entry.startswith(("GPU-", "MIG-")) else []
    return [each for each in devices if pynvml.nvmlDeviceGetUUID(each).startswith(entry)]


def _gpus() -> list[Handle]:
    """List the GPUs in the order of the PCI bus, without those that a scheduler keeps from this process."""
    return _answers(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))


def _instances(gpu: Handle) -> list[Handle]:
    """List a GPU's MIG instances. Their indices have gaps."""
    count = sum(_answers(pynvml.nvmlDeviceGetMaxMigDeviceCount, [gpu]))
    return _answers(lambda index: pynvml.nvmlDeviceGetMigDeviceHandleByIndex(gpu, index), range(count))


def _is_instance(device: Handle) -> bool:
    return pynvml.nvmlDeviceGetUUID(device).startswith("MIG-")


def _with_instances(gpus: list[Handle]) -> list[Handle]:
    return [each for gpu in gpus for each in (gpu, *_instances(gpu))]


def _processes(device: Handle) -> dict[int, int]:
    """Give the bytes of each process that has a context on the device."""
    listings = _answers(pynvml.nvmlDeviceGetComputeRunningProcesses, [device])
    return {process.pid: process.usedGpuMemory or 0 for listing in listings for process in listing}


def _answers(question: Callable[[T], Any], subjects: Iterable[T]) -> list[Any]:
    """Ask NVML about each subject, and leave out those for which it has no answer or gives no permission."""
    answers = []
    for subject in subjects:
        with contextlib.suppress(pynvml.NVMLError):
            answers.append(question(subject))
    return answers
