"""Standing in for a method of one object, or for a name of a module, for the length of a call."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any


class StandIn:
    """Takes the place of a bound method.

    Attributes:
        original: The method. Copies and pickles of its owner get that back, bound to themselves.
        was_own: Whether that was an attribute of the object, and not of its class.
    """

    def __init__(self, replacement: Callable[..., Any], original: Callable[..., Any], was_own: bool) -> None:
        self.replacement, self.original, self.was_own = replacement, original, was_own

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.replacement(*args, **kwargs)

    def __reduce__(self) -> Any:
        return functools.partial, (self.original,)


@contextlib.contextmanager
def standing_in(owner: object, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """Make `owner.name(...)` call `replacement(...)`. The object keeps its identity and its class."""
    attributes = vars(owner)
    attributes[name] = stand_in = StandIn(replacement, getattr(owner, name), name in attributes)
    try:
        yield
    finally:
        withdraw(vars(owner), name, stand_in)


def withdraw(attributes: dict[str, Any], name: str, stand_in: StandIn) -> None:
    """Give an object its method back, unless it has taken another in the meantime."""
    if attributes.get(name) is stand_in:
        if stand_in.was_own:
            attributes[name] = stand_in.original
        else:
            del attributes[name]


@contextlib.contextmanager
def renamed(owner: object, name: str, value: object) -> Iterator[None]:
    """Give a name of a module or a class another value. Other threads see that too, so it must do the same job."""
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if getattr(owner, name) is value:
            setattr(owner, name, before)
