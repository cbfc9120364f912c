"""A torch device that is not the CPU but computes real numbers, so that device code runs without a GPU.

It is a PrivateUse1 backend, and a tensor subclass around a CPU tensor. As on CUDA, mixing devices and `.numpy()`
raise, and backward runs on its own thread. Importing this registers it for the whole process, through private API.
"""

import ctypes
import pathlib
import subprocess
import tempfile
import weakref

import torch
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

aten = torch.ops.aten
_MAY_MIX_DEVICES = {aten.copy_, aten.index, aten.index_put_, aten.index_put, aten._index_put_impl_}
_FACTORIES = (
    aten.empty.memory_format,
    aten.empty_strided.default,
    aten.arange.start_step,
    aten.arange.start,
    aten.arange.default,
    aten.eye.default,
    aten.eye.m,
    aten.linspace.default,
)


class State:
    """Bytes on the device, and the faults to inject.

    Attributes:
        limit: Allocations past it raise `torch.OutOfMemoryError`. `mem_get_info` does not reveal it.
        hook: Called as `hook(operation, args, kwargs)` before every operation.
        allocations: How many there have been. The one with the number `fail_at` runs out of memory.
        caches_emptied: How often `empty_cache` was called.
    """

    def __init__(self):
        self.live = 0
        self._storages = set()
        self.reset()

    def reset(self):
        self.peak, self.limit, self.hook, self.caches_emptied = self.live, None, None, 0
        self.allocations, self.fail_at = 0, None

    def count(self, tensor):
        storage = tensor.untyped_storage()
        key, size = storage._cdata, storage.nbytes()
        if key in self._storages:
            return
        self.allocations += 1
        if self.allocations == self.fail_at or (self.limit is not None and self.live + size > self.limit):
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes.")
        self._storages.add(key)
        self.live += size
        self.peak = max(self.peak, self.live)
        weakref.finalize(storage, self._forget, key, size)

    def empty_cache(self):
        self.caches_emptied += 1

    def _forget(self, key, size):
        self._storages.discard(key)
        self.live -= size


state = State()


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, host):
        state.count(host._values() if host.is_sparse else host)
        layout = {} if host.is_sparse else {"strides": host.stride(), "storage_offset": host.storage_offset()}
        self = torch.Tensor._make_wrapper_subclass(cls, host.shape, dtype=host.dtype, device=DEVICE, **layout)
        self.host = host
        return self

    # These two make Module.to() swap parameters in place, which keeps their identity as CUDA does.
    def __tensor_flatten__(self):
        return ["host"], None

    @staticmethod
    def __tensor_unflatten__(inner, meta, size, stride):
        return OnDevice(inner["host"])

    def __repr__(self):
        return f"OnDevice({self.host!r})"

    @property
    def is_sparse(self):
        return self.host.is_sparse

    def tolist(self):
        return self.host.tolist()

    # `p.data = x` replaces the C++ tensor, but would leave `host` stale.
    @property
    def data(self):
        return torch.Tensor.data.__get__(self)

    @data.setter
    def data(self, value):
        torch.Tensor.data.__set__(self, value)
        self.host = value.host

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return _run(func, args, kwargs or {})


def _host(item):
    return item.host if isinstance(item, OnDevice) else item


def _run(operation, args, kwargs):
    if state.hook:
        state.hook(operation, args, kwargs)
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    if operation.overloadpacket not in _MAY_MIX_DEVICES and any(t.dim() and _host(t) is t for t in tensors):
        raise RuntimeError(f"Expected all tensors to be on the same device, but found {DEVICE} and cpu! ({operation})")
    host_args, host_kwargs = tree_map(_host, (args, dict(kwargs)))
    leaving = kwargs.get("device") is not None and kwargs["device"].type == "cpu"
    if "device" in kwargs:
        host_kwargs["device"] = torch.device("cpu")
    result = operation(*host_args, **host_kwargs)
    if leaving:
        return result
    given = {id(_host(tensor)): tensor for tensor in tensors}

    def wrap(item):
        if not isinstance(item, torch.Tensor):
            return item
        return given[id(item)] if id(item) in given else OnDevice(item)

    result = tree_map(wrap, result)
    if torch.Tag.inplace_view in operation.tags:
        return return_and_correct_aliasing(operation, args, kwargs, result)
    return result


def _copy_from(source, target, non_blocking=False):
    """`torch.tensor(..., device=)` copies with Python dispatch switched off."""
    _host(target).copy_(_host(source))
    return target


def _to(module, *args, _to=torch.nn.Module.to, **kwargs):
    """A move to where a module is changes nothing on CUDA. Here it would swap parameters that graphs may hold."""
    target = args[0] if args and isinstance(args[0], OnDevice) else None
    if target is None or any((p.device, p.dtype) != (DEVICE, target.dtype) for p in module.parameters()):
        return _to(module, *args, **kwargs)
    for part in module.modules():
        for name, buffer in part.named_buffers(recurse=False, remove_duplicate=False):
            part._buffers[name] = buffer.to(target if buffer.is_floating_point() else DEVICE)
    return module


def _load_guard():
    root = pathlib.Path(torch.__file__).parent
    source = pathlib.Path(__file__).with_name("device_guard.cpp")
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/guard.so"
        linking = [f"-L{root}/lib", "-lc10", f"-Wl,-rpath,{root}/lib"]
        subprocess.run(
            ["g++", "-std=c++20", "-shared", "-fPIC", f"-I{root}/include", source, *linking, "-o", library], check=True
        )
        ctypes.CDLL(library)


def _register():
    _load_guard()
    _setup_privateuseone_for_python_backend("simulated")
    torch.simulated.memory_allocated = lambda device=None: state.live
    torch.simulated.max_memory_allocated = lambda device=None: state.peak
    torch.simulated.empty_cache = state.empty_cache
    torch.nn.Module.to = _to
    library = torch.library.Library("aten", "IMPL")
    for factory in _FACTORIES:
        library.impl(factory, lambda *args, _op=factory, **kwargs: _run(_op, args, kwargs), "PrivateUse1")
    library.impl("_copy_from", _copy_from, "PrivateUse1")
    return library


_library = _register()  # The registrations last as long as this object.
DEVICE = torch.device("simulated", 0)
