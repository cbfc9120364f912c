"""Seeing each of torch's operations, backward passes included, without getting in the way of `torch.compile`."""

import functools
import sys
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode


class Interceptor(TorchDispatchMode):
    """A dispatch mode that hands every operation to `intercept`. It about doubles the time of small ones."""

    supports_higher_order_operators = True

    def intercept(self, func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
        raise NotImplementedError

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Otherwise a function that is first called inside is never compiled, not even afterwards.

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # torch's own way of hiding a mode from its compiler imports that, which takes seconds.

    @property
    def __torch_dispatch__(self) -> Callable[..., object]:
        # The attribute appears only once the compiler's import is complete, and that import runs operations too.
        is_loaded = hasattr(sys.modules.get("torch._dynamo"), "reset")
        return MethodType(_hidden_from_the_compiler() if is_loaded else _dispatch, self)


def _dispatch(
    mode: Interceptor, func: OpOverload, types: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
) -> object:
    return mode.intercept(func, args, kwargs or {})


@functools.cache
def _hidden_from_the_compiler() -> Callable[..., object]:
    return torch.compiler.disable(_dispatch)
