"""Trying a model on a few rows, to learn what it would allocate for many."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


class Growth(NamedTuple):
    """Bytes allocated, as a polynomial in the number of rows."""

    constant: float
    linear: float
    quadratic: float

    def at(self, rows: int) -> float:
        return self.constant + rows * (self.linear + rows * self.quadratic)


def growth_of(work: Callable[[int], object], step: int) -> Growth:
    """Run `work` on `step` rows, and on two and three times as many, and add up the tensors that it makes."""
    totals = []
    for rows in (step, 2 * step, 3 * step):
        with _Counter() as counter:
            work(rows)
        totals.append(counter.total)
    first, second, third = totals
    quadratic = max(0.0, (third - 2 * second + first) / (2 * step**2))
    linear = max(0.0, (second - first) / step - 3 * step * quadratic)
    return Growth(max(0.0, first - step * linear - step**2 * quadratic), linear, quadratic)


class _Counter(TorchFunctionMode):
    total = 0

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        result = func(*args, **(kwargs or {}))
        if getattr(func, "__name__", "") not in ("__get__", "detach"):
            for made in result if isinstance(result, tuple) else (result,):
                is_new = isinstance(made, Tensor) and made._base is None and not any(made is given for given in args)
                if is_new and made.layout == torch.strided:
                    self.total += made.numel() * made.element_size()
        return result
