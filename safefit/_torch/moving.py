"""Rules for `rewrite` that move, convert or tidy the tensors of a model, wherever it keeps them."""

import copy as copying

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from safefit._core.graph import Rule
from safefit._torch.functions import is_portable_wrapper, make_functions_picklable

_SMALL = 2**16


class TensorRule(Rule):
    """Looks into modules, and leaves their tensors as they are."""

    def replaces(self, item: object) -> bool:
        # TorchScript keeps its tensors in C++, out of the walk's reach.
        return isinstance(item, Tensor | torch.jit.ScriptModule) or is_portable_wrapper(item)

    def opens(self, item: object) -> bool:
        return isinstance(item, Module) or type(item).__module__.startswith("gpytorch.")


class DropGradients(TensorRule):
    """Drops the gradients of parameters, and cuts the autograd graph off every tensor that carries one."""

    def replace(self, item: object) -> object:
        if isinstance(item, Parameter):
            item.grad = None
        elif isinstance(item, torch.jit.ScriptModule):
            item.zero_grad()
        # A view of a parameter holds no memory, and is how ExactGP keeps one-dimensional inputs that are learned.
        elif isinstance(item, Tensor) and item.grad_fn is not None and not isinstance(item._base, Parameter):
            return item.detach()
        return item


class Borrow(TensorRule):
    """In a copy, gives small tensors copies of their own, and shares large ones with the original."""

    def replaces(self, item: object) -> bool:
        return super().replaces(item) or (hasattr(type(item), "__deepcopy__") and not self.opens(item))

    def replace(self, item: object) -> object:
        if not isinstance(item, Tensor):
            return item
        values = item.detach().clone() if item.numel() <= _SMALL else item.detach()
        return Parameter(values, item.requires_grad) if isinstance(item, Parameter) else values


class ToCpu(DropGradients):
    """Drops gradients, and moves everything to the CPU."""

    def __init__(self, copy: bool) -> None:
        self._copy = copy
        self._modules: list[Module] = []

    def tidy(self, item: object) -> None:
        if isinstance(item, Module):
            self._modules.append(item)

    def replaces(self, item: object) -> bool:
        return isinstance(item, torch.device) or super().replaces(item)

    def replace(self, item: object) -> object:
        if isinstance(item, torch.device):
            return torch.device("cpu")
        if isinstance(item, torch.jit.ScriptModule):
            self.left_accelerator |= any(p.device.type != "cpu" for p in item.parameters())
            return super().replace((copying.deepcopy(item) if self._copy else item).cpu())
        if not isinstance(item, Tensor):
            return item
        if item.device.type == "cpu" and not self._copy:
            return super().replace(item)
        self.left_accelerator |= item.device.type != "cpu"
        return _standing_in_for(item, item.detach().to("cpu", copy=True), in_place=not self._copy)

    def finish(self) -> None:
        make_functions_picklable(self._modules)


class Cast(DropGradients):
    """Drops gradients, and converts every tensor of one dtype to another, in place."""

    def __init__(self, source: torch.dtype, target: torch.dtype) -> None:
        self._source, self._target = source, target

    def replaces(self, item: object) -> bool:
        return item is self._source or super().replaces(item)

    def replace(self, item: object) -> object:
        if item is self._source:
            return self._target
        if isinstance(item, Tensor) and item.dtype == self._source:
            return _standing_in_for(item, item.detach().to(self._target), in_place=True)
        return super().replace(item)


def _standing_in_for(old: Tensor, values: Tensor, in_place: bool) -> Tensor:
    """Give `values` the place of the `old` tensor, keeping a parameter's identity if `in_place`.

    Other tensors are replaced and never edited, because training data is usually the caller's own tensor.
    """
    if not isinstance(old, Parameter):
        return values.requires_grad_(old.requires_grad and old.is_leaf)
    new = Parameter(values, requires_grad=old.requires_grad)
    if not in_place:
        return new
    old.grad = None
    if type(old) is Parameter and type(values) is Tensor:
        old.data = values
        return old
    try:
        torch.utils.swap_tensors(old, new)  # The only way to keep the identity of a tensor subclass.
    except RuntimeError:  # A live graph or a weak reference holds the old one.
        return new
    return old
