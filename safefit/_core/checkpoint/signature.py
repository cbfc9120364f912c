"""A digest of any argument, which tells whether a later call, in any process, was given the same one."""

import copyreg
import hashlib
import itertools
import sys
import types
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    import torch

_MOST_OBJECTS = 200_000
_CHUNK_VALUES = 2**17
_SCALARS = {type(None), bool, int, float, complex, str, bytes, type(...)}
_METHODS = types.FunctionType, staticmethod, classmethod, property


def signature_of(value: object) -> str:
    """Digest whatever in `value` could change a result.

    - Arrays and tensors count by their values, on whichever device they are.
    - A function counts by its code, its defaults, and the variables that it captures or reads from its module. Its
      name, file and line do not count.
    - A class counts by its name, and by its methods and constants unless it is of an installed library.
    - torch's Modules and Parameters count by class and shape, because training changes their values. A Module's
      public numbers and strings count too, such as the `delta` of a Huber loss.
    - Any other object counts by its class and the state that pickle would store. A file or a lock has none.

    The nearest 200,000 objects are read. Take the digest before the work starts, as a callback's state counts too.
    """
    return _digest(value, _MOST_OBJECTS)


def _digest(value: object, most: int) -> str:
    digest, pending, room = hashlib.sha256(), deque([value]), most
    seen: dict[int, tuple[int, object]] = {}  # It holds each object, so that no address is used twice.
    while pending:
        item = pending.popleft()
        if type(item) in _SCALARS:
            digest.update(b"b%d:%b" % (len(item), item) if type(item) is bytes else f"{item!a},".encode())
        elif id(item) in seen:
            digest.update(b"@%d," % seen[id(item)][0])
        else:
            # Whether equal constants are one object is up to the compiler.
            if not isinstance(item, tuple | frozenset | types.CodeType):
                seen[id(item)] = len(seen), item
            try:
                parts = list(itertools.islice(_parts_of(item, most), room))
            except MemoryError:
                raise
            except Exception:  # It has no state that can be read, and says so in its own way.
                parts = [_name_of(type(item))]
            digest.update(b"(%d," % len(parts))
            pending += parts
            room = max(0, room - len(parts))
    return digest.hexdigest()[:32]


def _parts_of(item: object, most: int) -> Iterable[object]:
    torch = sys.modules.get("torch")
    if isinstance(item, type):
        return _parts_of_class(item)
    if isinstance(item, types.FunctionType):
        return _parts_of_function(item)
    if isinstance(item, types.CodeType):
        arguments = item.co_varnames[: item.co_argcount + item.co_kwonlyargcount]
        return item.co_code, item.co_exceptiontable, item.co_consts, item.co_names, arguments
    if isinstance(item, types.MethodType):
        return item.__func__, item.__self__
    if isinstance(item, staticmethod | classmethod | property):
        return [item.fget if isinstance(item, property) else item.__func__]
    if isinstance(item, types.CellType):
        return [item.cell_contents]
    if isinstance(item, types.ModuleType):
        return [item.__name__]
    if isinstance(item, np.ndarray) and not isinstance(item, np.ma.MaskedArray):
        return str(item.dtype), item.shape, item.ravel().tolist() if item.dtype.hasobject else _array_digest(item)
    if torch is not None and isinstance(item, torch.nn.Module):
        return [(type(part), _settings_of(part)) for part in item.modules()], list(item.parameters())
    if torch is not None and isinstance(item, torch.nn.Parameter):
        return "Parameter", tuple(item.shape)
    if torch is not None and isinstance(item, torch.Tensor):
        return str(item.dtype), tuple(item.shape), _tensor_digest(item)
    if isinstance(item, list | tuple) and type(item) in (list, tuple):
        if set(map(type, item)) <= _SCALARS:  # A long column of numbers counts as one object.
            return [hashlib.sha256(ascii(item).encode()).digest()]
        return itertools.chain([type(item).__name__], item)
    if isinstance(item, set | frozenset):
        return ["set", sorted(item, key=lambda member: _digest(member, most // 1000))]
    if isinstance(item, dict | types.MappingProxyType) and type(item) in (dict, types.MappingProxyType):
        keys = sorted(item) if all(type(key) is str for key in item) else list(item)
        return "dict", keys, [item[key] for key in keys]
    if "__wrapped__" in getattr(item, "__dict__", ()) and _is_of_a_library(type(item)):
        return type(item), vars(item)["__wrapped__"]  # A cache or a compiler, whose own state changes nothing.
    reducer = copyreg.dispatch_table.get(type(item))
    state = reducer(item) if reducer else item.__reduce_ex__(4)
    if isinstance(state, str):  # A function written in C.
        return getattr(item, "__module__", None), state
    return type(item), *(list(part) if isinstance(part, Iterator) else part for part in state)


def _parts_of_class(kind: type) -> Iterable[object]:
    if _is_of_a_library(kind):
        return [_name_of(kind)]
    members = {
        name: member
        for name, member in vars(kind).items()
        if isinstance(member, _METHODS) or not (name.startswith(("__", "_abc_")) or hasattr(member, "__get__"))
    }
    return kind.__name__, kind.__bases__, members


def _parts_of_function(function: types.FunctionType) -> Iterable[object]:
    code, namespace = function.__code__, function.__globals__
    own = code, function.__defaults__, function.__kwdefaults__, function.__closure__
    if _is_installed(namespace):  # By name where it has one, so that an upgrade of the library changes nothing.
        return own if "<" in code.co_qualname else [namespace["__name__"].partition(".")[0], code.co_qualname]
    names = set(_names_in(code))
    read = {name: namespace[name] for name in names & namespace.keys()}
    for name, module in list(read.items()):
        if isinstance(module, types.ModuleType) and not _is_installed(vars(module)):  # As in `settings.RATE`.
            read |= {f"{name}.{attribute}": vars(module)[attribute] for attribute in names & vars(module).keys()}
    return *own, read


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


def _is_installed(namespace: Mapping[str, object]) -> bool:
    """Tell whether these are the globals of a library's module, and not of the user's program."""
    package = str(namespace.get("__name__")).partition(".")[0]
    file = str(namespace.get("__file__"))
    is_library = package == "safefit" or package in sys.stdlib_module_names
    # Under `python -m`, a runner's file stands in `__main__`, and the user's classes carry that name too.
    return is_library or (package != "__main__" and ("site-packages" in file or "dist-packages" in file))


def _is_of_a_library(kind: type) -> bool:
    return _is_installed(getattr(sys.modules.get(kind.__module__), "__dict__", {}))


def _settings_of(module: "torch.nn.Module") -> dict[str, object]:
    public = ((name, value) for name, value in vars(module).items() if not name.startswith("_") and name != "training")
    return {name: value for name, value in public if isinstance(value, int | float | str)}


def _name_of(kind: type) -> str:
    return f"{kind.__module__.partition('.')[0]}.{kind.__qualname__}"


def _array_digest(array: np.ndarray) -> bytes:
    digest = hashlib.sha256()
    for chunk in np.nditer(array, ["external_loop", "buffered", "zerosize_ok"], order="C", buffersize=_CHUNK_VALUES):
        digest.update(np.asarray(chunk).tobytes())
    return digest.digest()


def _tensor_digest(tensor: "torch.Tensor") -> bytes:
    torch, tensor = sys.modules["torch"], tensor.detach()
    if tensor.layout != torch.strided:
        entries = tensor.to_sparse().coalesce()
        return _tensor_digest(entries.indices()) + _tensor_digest(entries.values())
    digest, rows = hashlib.sha256(), torch.atleast_1d(tensor)
    for chunk in rows.split(max(1, _CHUNK_VALUES * len(rows) // max(1, rows.numel()))):
        flat = torch.empty(chunk.numel(), dtype=chunk.dtype, device="cpu")
        flat.view(chunk.shape).copy_(chunk)
        digest.update(flat.view(torch.uint8).numpy().data)
    return digest.digest()
