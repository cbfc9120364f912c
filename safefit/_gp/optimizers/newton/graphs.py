"""What autograd's record of a tensor proves about how it depends on the parameters."""

from torch import Tensor
from torch.autograd.graph import Node

_SPREADING = frozenset({"Expand", "Unsqueeze"})
_RESHAPING = {"Alias", "Clone", "Permute", "ReshapeAlias", "Squeeze", "T", "Transpose", "UnsafeView", "View"}
_SELECTING = {"Cat", "Gather", "Index", "IndexSelect", "Repeat", "Select", "Slice", "Stack"}
_LINEAR = _SPREADING | _RESHAPING | _SELECTING | {"Add", "Neg", "Sub", "Sum"}
_LINEAR_IN_EACH = frozenset({"Bmm", "Mm", "Mul", "Mv"})


def leaves_of(tensor: Tensor) -> set[int]:
    """Find the ids of the tensors that require a gradient and went into this one."""
    if tensor.grad_fn is None:
        return {id(tensor)} if tensor.requires_grad else set()
    return {id(node.variable) for node in _nodes_under(tensor.grad_fn) if hasattr(node, "variable")}


def is_affine(tensor: Tensor) -> bool:
    """Tell whether it was made from its leaves by linear operations alone."""
    return all(
        hasattr(node, "variable")
        or _operation(node) in _LINEAR
        or (_operation(node) in _LINEAR_IN_EACH and len(_inputs_of(node)) == 1)
        for node in _nodes_under(tensor.grad_fn)
    )


def is_same(tensor: Tensor, other: Tensor) -> bool:
    """Tell whether two tensors are equal, and come from the same leaves by the same operations."""
    return tensor is other or (_same_nodes(tensor.grad_fn, other.grad_fn) and tensor.equal(other))


def is_spread_from(tensor: Tensor, source: Tensor) -> bool:
    """Tell whether a tensor only repeats what the operations behind `source` give, along its last axis."""
    node = tensor.grad_fn
    while node is not None and _operation(node) in _SPREADING:
        (node,) = _inputs_of(node)
    comes_from_it = getattr(node, "variable", None) is source or _same_nodes(node, source.grad_fn)
    return comes_from_it and source.shape == tensor.shape[:-1] and tensor[..., 0].equal(source)


def _operation(node: Node) -> str:
    return type(node).__name__.partition("Backward")[0]


def _inputs_of(node: Node) -> list[Node]:
    return [each for each, _ in node.next_functions if each is not None]


def _nodes_under(root: Node | None) -> set[Node]:
    found: set[Node] = set()
    pending = [] if root is None else [root]
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += _inputs_of(node)
    return found


def _same_nodes(first: Node | None, second: Node | None) -> bool:
    if first is None or second is None or type(first) is not type(second):
        return False
    ours, theirs = _inputs_of(first), _inputs_of(second)
    return len(ours) == len(theirs) and all(map(_same_nodes, ours, theirs)) if ours else first is second
