"""A stand-in for the NVML library, and for a build of XGBoost that has CUDA."""

import os
from dataclasses import dataclass, field
from types import SimpleNamespace

import pynvml
import pytest
import xgboost

GIB = 2**30


@dataclass
class Device:
    """`instances` has None for an index that is not in use. `free` is None where NVML may not tell."""

    uuid: str
    free: int | None = 8 * GIB
    used: int = 0
    capability: tuple[int, int] = (8, 0)
    instances: list = field(default_factory=list)
    ids: tuple[int, int] = (0, 0)
    processes: dict[int, int] = field(default_factory=lambda: {os.getpid(): 0})


def install(monkeypatch, *gpus, driver=12080):
    def known(value, error):
        if value is None:
            raise pynvml.NVMLError(error)
        return value

    functions = {
        "nvmlInit": lambda: None,
        "nvmlSystemGetCudaDriverVersion_v2": lambda: driver,
        "nvmlDeviceGetCount": lambda: len(gpus),
        "nvmlDeviceGetHandleByIndex": lambda index: known(gpus[index], pynvml.NVML_ERROR_NO_PERMISSION),
        "nvmlDeviceGetUUID": lambda device: device.uuid,
        "nvmlDeviceGetCudaComputeCapability": lambda device: device.capability,
        "nvmlDeviceGetMaxMigDeviceCount": lambda gpu: known(
            len(gpu.instances) or None, pynvml.NVML_ERROR_NOT_SUPPORTED
        ),
        "nvmlDeviceGetMigDeviceHandleByIndex": lambda gpu, at: known(gpu.instances[at], pynvml.NVML_ERROR_NOT_FOUND),
        "nvmlDeviceGetGpuInstanceId": lambda device: device.ids[0],
        "nvmlDeviceGetComputeInstanceId": lambda device: device.ids[1],
        "nvmlDeviceGetMemoryInfo": lambda device: SimpleNamespace(
            free=known(device.free, pynvml.NVML_ERROR_NOT_SUPPORTED), used=device.used
        ),
        "nvmlDeviceGetComputeRunningProcesses": lambda device: [
            SimpleNamespace(pid=pid, usedGpuMemory=size) for pid, size in device.processes.items()
        ],
    }
    for name, function in functions.items():
        monkeypatch.setattr(pynvml, name, function)
    monkeypatch.setattr(xgboost, "build_info", lambda: {"USE_CUDA": True, "CUDA_VERSION": [12, 9]})
    for name in ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"):
        monkeypatch.delenv(name, raising=False)


_IN_WORKER = pytest.MonkeyPatch()


def install_in_worker(visible):
    """Give a worker two GPUs, of which it sees these. None takes them away again."""
    _IN_WORKER.undo()
    if visible is not None:
        install(_IN_WORKER, Device("GPU-a"), Device("GPU-b"))
        _IN_WORKER.setenv("CUDA_VISIBLE_DEVICES", visible)
