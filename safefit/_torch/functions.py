"""Making the lambdas in a model picklable. GPyTorch and BoTorch register many priors with them."""

import functools
import operator
from collections.abc import Callable, Sequence
from types import CellType, FunctionType

from torch import Tensor
from torch.nn import Module

from safefit._core.graph import Rule, captured_by, is_importable, rewrite, with_captures

# Functions of these two forms become standard objects, whose pickles open on any version of Python.
_FORMS: dict[bytes, Callable[[str], object]] = {
    (lambda module: module.name).__code__.co_code: operator.attrgetter,
    (lambda module: module.name()).__code__.co_code: operator.methodcaller,
}


def make_functions_picklable(modules: Sequence[Module]) -> None:
    """Replace the modules' lambdas and local functions, in place, with equivalents that pickle."""
    rewrite(list(modules), [_Picklable()])


def is_portable_wrapper(item: object) -> bool:
    """Tell whether it is joblib's wrapper of a function that pickles by value."""
    return type(item).__name__.endswith("CloudpickledObjectWrapper")


class _Picklable(Rule):
    def __init__(self) -> None:
        self._done: dict[FunctionType, object] = {}

    def replaces(self, item: object) -> bool:
        return isinstance(item, FunctionType | Tensor) or is_portable_wrapper(item)

    def opens(self, item: object) -> bool:
        return isinstance(item, Module)

    def replace(self, item: object) -> object:
        if not isinstance(item, FunctionType) or is_importable(item):
            return item
        if item in self._done:
            return self._done[item]
        code = item.__code__
        if code.co_code in _FORMS and code.co_argcount == 1 and not item.__defaults__:
            return _FORMS[code.co_code](code.co_names[0])

        from joblib import wrap_non_picklable_objects

        if not item.__closure__:
            return wrap_non_picklable_objects(item)
        # The wrapper pickles its function apart from the model. What the function captured, often the model
        # itself, has to travel with the model, so it becomes an argument.
        captures: list[object] = []
        self._done[item] = functools.partial(wrap_non_picklable_objects(_taking_captures(item)), captures)
        captures += [self.replace(value) for value in captured_by(item)]
        return self._done[item]


def _taking_captures(function: FunctionType) -> Callable[..., object]:
    template = with_captures(function, [None] * len(function.__closure__ or ()))

    # This is pickled by value, so it must not name anything of safefit's.
    def call(captures: list[object], /, *args: object, **kwargs: object) -> object:
        cells = tuple(map(CellType, captures))
        bound = FunctionType(template.__code__, template.__globals__, None, template.__defaults__, cells)
        bound.__kwdefaults__ = template.__kwdefaults__
        return bound(*args, **kwargs)

    return FunctionType(
        call.__code__, {"CellType": CellType, "FunctionType": FunctionType}, None, None, call.__closure__
    )
