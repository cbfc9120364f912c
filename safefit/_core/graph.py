"""Rewriting everything that an object refers to, in place or into a copy.

Models keep tensors in tuples, closures, priors and helper objects that `Module.to` never visits, and several break
`copy.deepcopy`. Walking the objects themselves needs no list of attribute names.
"""

import copy as copying
import enum
import functools
import logging
import sys
import threading
import weakref
from collections import OrderedDict, deque
from collections.abc import Sequence
from types import (
    BuiltinFunctionType,
    CellType,
    CodeType,
    FrameType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any, TypeVar

T = TypeVar("T")

_SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})
_CONTAINERS = frozenset({dict, OrderedDict, set})
# These belong to the process, not to the model.
_SHARED = (type, ModuleType, CodeType, FrameType, BuiltinFunctionType, enum.Enum, logging.Logger, threading.Thread)


class Rule:
    """What to do with the objects of one framework. The defaults change nothing."""

    left_accelerator = False  # Whether it has moved anything off one, whose memory is then worth releasing.

    def replaces(self, item: object) -> bool:
        """Tell whether `item` goes to `replace`, and is not looked into."""
        return False

    def replace(self, item: object) -> object:
        return item

    def opens(self, item: object) -> bool:
        """Tell whether to look into `item` although it has a `__deepcopy__` of its own."""
        return False

    def tidy(self, item: object) -> None:
        """Change `item` before it is looked into.

        On a copy, its attributes are still the original's: only rebind them.
        """

    def finish(self) -> None:
        """Do what has to wait until the walk is over."""


def rewrite(root: T, rules: Sequence[Rule], *, copy: bool = False) -> T:
    """Apply `rules` to all that `root` refers to. Objects that were shared stay shared."""
    rewritten = _Walk(rules, copy).visit(root)
    for rule in rules:
        rule.finish()
    return rewritten


def is_importable(function: FunctionType) -> bool:
    """Tell whether pickle can find the function by its name."""
    found: object = sys.modules.get(function.__module__)
    for name in function.__qualname__.split("."):
        found = getattr(found, name, None)
    return getattr(found, "__func__", found) is function


def captured_by(function: FunctionType) -> list[Any]:
    """List the values in the function's closure, with None for a variable that is unbound."""
    return [None if cell == CellType() else cell.cell_contents for cell in function.__closure__ or ()]


def with_captures(function: FunctionType, values: Sequence[object]) -> FunctionType:
    """Make the same function over other captured values. The original's cells are its author's own variables."""
    cells = tuple(map(CellType, values))
    rebuilt = FunctionType(function.__code__, function.__globals__, function.__name__, function.__defaults__, cells)
    rebuilt.__kwdefaults__ = function.__kwdefaults__
    vars(rebuilt).update(vars(function))
    return rebuilt


class _Walk:
    def __init__(self, rules: Sequence[Rule], copy: bool) -> None:
        self._rules = rules
        self._copy = copy
        # The original is kept beside its result, so that its id cannot be reused during the walk.
        self._seen: dict[int, tuple[object, Any]] = {}

    def visit(self, item: object) -> Any:
        if type(item) in _SCALARS:
            return item
        if id(item) not in self._seen:
            self._seen[id(item)] = item, self._rewrite(item)
        return self._seen[id(item)][1]

    def _rewrite(self, item: object) -> object:
        if not isinstance(item, dict | list | set | deque):
            for rule in self._rules:
                if rule.replaces(item):
                    return rule.replace(item)
            if isinstance(item, _SHARED):
                return item
            if isinstance(item, tuple | frozenset | FunctionType | MethodType | functools.partial | weakref.ref):
                return self._rebuild(item)
            if _is_object_array(item):
                return self._rewrite_array(item)
            if hasattr(type(item), "__deepcopy__") and not any(rule.opens(item) for rule in self._rules):
                return copying.deepcopy(item) if self._copy else item
        target = _shallow_copy(item) if self._copy else item
        self._seen[id(item)] = item, target
        if target is not item or not self._copy:
            self._rewrite_attributes(target)
            self._rewrite_items(target)
        return target

    def _rewrite_attributes(self, target: Any) -> None:
        if attributes := getattr(target, "__dict__", None):
            for rule in self._rules:
                rule.tidy(target)
            # Writing to the dict goes round __setattr__, which modules and frozen dataclasses override.
            for name, value in list(attributes.items()):
                # Most of a module's attributes are flags and empty tables of hooks, and a small fit notices the visits.
                if type(value) in _SCALARS or (type(value) in _CONTAINERS and not (value or self._copy)):
                    continue
                if (new := self.visit(value)) is not value:
                    attributes[name] = new
        for slot in _slots_of(target.__class__):
            try:
                slot.__set__(target, self.visit(slot.__get__(target)))
            except AttributeError:  # The slot is unset.
                continue

    def _rewrite_items(self, target: object) -> None:
        if isinstance(target, dict) and target:
            old = [part for pair in target.items() for part in pair]
            if (new := self._visit_all(old)) is not old:
                target.clear()
                for key, value in zip(new[::2], new[1::2], strict=True):
                    target[key] = value
        elif isinstance(target, list | deque | set) and target:
            old = list(target)
            if (new := self._visit_all(old)) is not old:
                target.clear()
                (target.update if isinstance(target, set) else target.extend)(new)

    def _rewrite_array(self, item: Any) -> object:
        """Visit an array of objects, in which a search lists the estimators that it has tried."""
        target = item.copy() if self._copy else item
        self._seen[id(item)] = item, target
        values = sys.modules["numpy"].asarray(target)  # It includes those under a mask.
        for place, value in sys.modules["numpy"].ndenumerate(values):
            if (new := self.visit(value)) is not value:
                values[place] = new
        return target

    def _visit_all(self, old: list[Any]) -> list[Any]:
        """Return the rewritten items, or `old` itself if none has changed."""
        new = [self.visit(item) for item in old]
        return old if all(a is b for a, b in zip(old, new, strict=True)) else new

    def _rebuild(self, item: Any) -> Any:
        """Make an object that cannot be edited anew, if one of its parts changes."""
        if isinstance(item, FunctionType):
            return self._rebuild_function(item)
        if isinstance(item, MethodType):
            owner = self.visit(item.__self__)
            return item if owner is item.__self__ else MethodType(item.__func__, owner)
        if isinstance(item, weakref.ref):
            referent = self.visit(old := item())
            return item if referent is old else weakref.ref(referent)
        if isinstance(item, functools.partial):
            parts = [item.func, item.args, item.keywords]
            new = self._visit_all(parts)
            return item if new is parts else functools.partial(new[0], *new[1], **new[2])
        new = self._visit_all(parts := list(item))
        return item if new is parts else getattr(item, "_make", type(item))(new)

    def _rebuild_function(self, function: FunctionType) -> FunctionType:
        if not (function.__closure__ or function.__defaults__) or is_importable(function):
            return function
        self._seen[id(function)] = function, function  # A recursive function captures itself.
        parts = [function.__defaults__, *captured_by(function)]
        if (new := self._visit_all(parts)) is parts:
            return function
        rebuilt = with_captures(function, new[1:])
        rebuilt.__defaults__ = new[0]
        return rebuilt


def _is_object_array(item: Any) -> bool:
    numpy: Any = sys.modules.get("numpy")
    return numpy is not None and isinstance(item, numpy.ndarray) and item.dtype.kind == "O"


def _shallow_copy(item: T) -> T:
    """Make a new object with the same attributes, or return `item` itself for a lock, a file and the like."""
    try:
        twin = copying.copy(item)
    except Exception:  # Some classes refuse the pickle protocol, torch's parametrised modules among them.
        try:
            twin = object.__new__(type(item))
            vars(twin).update(vars(item))
        except TypeError:
            return item
    if twin is not item and hasattr(twin, "__dict__") and vars(twin) is vars(item):
        # GPyTorch's kernels adopt the state that they are given, which here is the original's own dict.
        object.__setattr__(twin, "__dict__", dict(vars(item)))
    return twin


@functools.lru_cache(maxsize=512)
def _slots_of(kind: type) -> list[MemberDescriptorType]:
    return [
        member
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for member in vars(base).values()
        if isinstance(member, MemberDescriptorType)
    ]
