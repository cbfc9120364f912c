"""Replacing upstream's functions wherever modules hold them, now and as their libraries are imported."""

import inspect
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import FunctionType, ModuleType
from typing import Any

from safefit._core.serving import REPLACED, original
from safefit._install.table import NAMES, Function, Name


class Patcher(MetaPathFinder):
    """Puts stand-ins in place, and takes them out. It imports nothing: it waits among the finders of modules."""

    def __init__(self, stand_in_for: Callable[[Name, Function], Function]) -> None:
        self._stand_in_for = stand_in_for
        self._stand_ins: dict[Function, Function] = {}

    def apply(self) -> None:
        if self not in sys.meta_path:
            sys.meta_path = [self, *sys.meta_path]  # A new list, since another thread may be walking the old one.
        self._patch(NAMES, _namespaces())

    def undo(self) -> None:
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
        for _, owner, attribute, held in _defined(NAMES):
            if held in REPLACED:
                setattr(owner, attribute, REPLACED[held])
        for namespace, key, held in _functions_in(_namespaces()):
            if held in REPLACED:
                namespace[key] = REPLACED[held]

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if not (names := [each for each in NAMES if each.module == name]):
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :] if self in sys.meta_path else []
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is not None and spec.loader is not None:
            # Nobody has its names yet, so only the module itself needs patching.
            spec.loader = _Notifying(spec, lambda: self._patch(names * (self in sys.meta_path), []))
        return spec

    def _patch(self, names: Iterable[Name], namespaces: Iterable[dict[str, Any]]) -> None:
        functions = set()
        for name, owner, attribute, held in _defined(names):
            if (upstream := original(held)) not in self._stand_ins:
                self._stand_ins[upstream] = stand_in = self._stand_in_for(name, upstream)
                REPLACED[stand_in] = upstream
            setattr(owner, attribute, self._stand_ins[upstream])
            if "." not in name.attribute:
                functions.add(upstream)
        for namespace, key, held in _functions_in(namespaces if functions else ()):
            if held in functions:
                namespace[key] = self._stand_ins[held]


def _defined(names: Iterable[Name]) -> Iterator[tuple[Name, object, str, Function]]:
    """Find the names that this version has and that are loaded, but for those that the user has given to safefit."""
    for name in names:
        kind, _, attribute = name.attribute.rpartition(".")
        home = sys.modules.get(name.module)
        owner = getattr(home, kind, None) if kind else home
        held = getattr(owner, "__dict__", {}).get(attribute)
        if inspect.isfunction(held) and not _is_safefits(getattr(owner if kind else held, "__module__", "")):
            yield name, owner, attribute, held


def _namespaces() -> Iterator[dict[str, Any]]:
    """Yield the globals of every module, and of the running code, which `exec` may have given others."""
    # Asking a lazy module for an attribute would load it.
    modules = (module for module in list(sys.modules.values()) if issubclass(type(module), ModuleType))
    found = [object.__getattribute__(module, "__dict__") for module in modules]
    found += [frame.f_globals for frame, _ in traceback.walk_stack(sys._getframe())]
    return (namespace for namespace in found if not _is_safefits(namespace.get("__name__")))


def _functions_in(namespaces: Iterable[dict[str, Any]]) -> Iterator[tuple[dict[str, Any], str, Function]]:
    for namespace in namespaces:
        yield from ((namespace, key, held) for key, held in namespace.copy().items() if type(held) is FunctionType)


def _is_safefits(module: object) -> bool:
    return str(module).partition(".")[0] == "safefit"


class _Notifying(Loader):
    """Loads a module with its own loader, which it puts back, and then calls `loaded`."""

    def __init__(self, spec: ModuleSpec, loaded: Callable[[], None]) -> None:
        self._spec, self._loaded = spec, loaded
        self._loader: Any = spec.loader

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        self._loaded()

    def __getattr__(self, name: str) -> object:
        return getattr(self._loader, name)
