"""What one of torch's operations will allocate, from the shapes of its arguments and before it runs.

Only those that can make something much larger than their inputs, or that hide a workspace, have a rule. Meta tensors
would cover all, but several of their kernels import torch's compiler, which takes more than a small budget holds.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._ops import OpOverload

# From an operation's arguments: the bytes of its results, and those of the scratch that it frees before it returns.
Rule = Callable[[tuple[Any, ...], dict[str, Any]], tuple[int, int]]


class Forecast(NamedTuple):
    """`aliases` says for each result whether it is a view of an argument, or the argument itself."""

    bytes: Rule
    aliases: tuple[bool, ...]


@functools.cache
def forecast_of(func: OpOverload) -> Forecast:
    name = func.overloadpacket.__name__
    aliases = tuple(each.alias_info is not None or name == "_unsafe_view" for each in func._schema.returns)
    rule = _RULES.get(name, _pointwise if torch.Tag.pointwise in func.tags else _nothing)
    return Forecast(_nothing if any(aliases) else rule, aliases)


def bytes_of(tensor: Tensor) -> int:
    if tensor.layout == torch.sparse_coo:
        return tensor._nnz() * (tensor.element_size() + 8 * tensor.sparse_dim())
    return tensor.numel() * tensor.element_size() if tensor.layout == torch.strided else 0


def _tensors(values: Iterable[object]) -> list[Tensor]:
    return [value for value in values if isinstance(value, Tensor)]


def _broadcast(shapes: Iterable[Sequence[int]]) -> int:
    """Count the entries of the shape that these broadcast to."""
    return math.prod(min(sizes) and max(sizes) for sizes in itertools.zip_longest(*map(reversed, shapes), fillvalue=1))


def _nothing(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[int, int]:
    return 0, 0


def _pointwise(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[int, int]:
    tensors = [tensor for tensor in _tensors(args) if tensor.dim() and tensor.layout == torch.strided]
    if not tensors:
        return 0, 0
    itemsize = kwargs["dtype"].itemsize if kwargs.get("dtype") else max(each.element_size() for each in tensors)
    return _broadcast(tensor.shape for tensor in tensors) * itemsize, 0


def _factory(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[int, int]:
    like = args[0] if isinstance(args[0], Tensor) else None
    dtype = kwargs.get("dtype") or (torch.get_default_dtype() if like is None else like.dtype)
    return math.prod(args[0 if like is None else 1]) * dtype.itemsize, 0


def _eye(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[int, int]:
    return _factory(((args[0], args[-1]),), kwargs)


def _joined(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[int, int]:
    return sum(map(bytes_of, args[0])), 0


def _repeated(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[int, int]:
    return bytes_of(args[0]) * math.prod(args[1]), 0


def _diagonal_matrix(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[int, int]:
    return bytes_of(args[0]) * args[0].size(-1), 0


def _indexed(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[int, int]:
    source, indices = args[0], _tensors(args[1])
    if any(index.dtype in (torch.bool, torch.uint8) for index in indices):  # The size depends on the values.
        return 0, 0
    kept = [size for size, index in itertools.zip_longest(source.shape, args[1]) if index is None]
    return _broadcast(index.shape for index in indices) * math.prod(kept) * source.element_size(), 0


def _selected(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[int, int]:
    source, dim, index = args[:3]
    return bytes_of(source) // max(1, source.size(dim) if source.dim() else 1) * index.numel(), 0


def _gathered(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[int, int]:
    return args[2].numel() * args[0].element_size(), 0


def _product(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[int, int]:
    """BLAS needs a copy of a factor whose matrices have no unit stride, or are shared among the batch."""
    left, right = _tensors(args)[-2:]
    dense = [each for each in (left, right) if each.layout == torch.strided]
    copied = [each for each in dense if 1 not in each.stride()[-2:] or 0 in each.stride()]
    return math.prod(left.shape[:-1]) * right.size(-1) * right.element_size(), sum(map(bytes_of, copied))


def _distances(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[int, int]:
    left, right = args[:2]
    return _broadcast([left.shape[:-2], right.shape[:-2]]) * left.size(-2) * right.size(-2) * left.element_size(), 0


def _solve(rhs_at: int) -> Rule:
    def rule(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[int, int]:
        """The matrix is copied once for each member of the batch that it is broadcast over."""
        rhs, matrix = args[rhs_at], args[1 - rhs_at]
        batch = _broadcast([rhs.shape[:-2], matrix.shape[:-2]]) * rhs.element_size()
        return batch * rhs.shape[-2:].numel(), batch * matrix.shape[-2:].numel()

    return rule


def _copies(results: int, scratch: int) -> Rule:
    return lambda args, kwargs: (results * bytes_of(args[0]), scratch * bytes_of(args[0]))


def _sorted(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[int, int]:
    return bytes_of(args[0]) + 8 * args[0].numel(), 0


_RULES: dict[str, Rule] = {
    name: rule
    for names, rule in (
        ("empty empty_strided zeros ones full rand randn new_empty new_zeros new_ones new_full", _factory),
        ("clone _to_copy empty_like zeros_like ones_like full_like rand_like randn_like where", _pointwise),
        ("tril triu flip cumsum cumprod _softmax _log_softmax constant_pad_nd index_put scatter", _copies(1, 0)),
        ("eye", _eye),
        ("cat stack", _joined),
        ("repeat", _repeated),
        ("diag_embed", _diagonal_matrix),
        ("index", _indexed),
        ("index_select", _selected),
        ("gather", _gathered),
        ("mm bmm addmm baddbmm", _product),
        ("_cdist_forward _euclidean_dist", _distances),
        ("linalg_solve_triangular _linalg_solve_ex", _solve(1)),
        ("cholesky_solve triangular_solve", _solve(0)),
        ("linalg_cholesky_ex cholesky_inverse linalg_lu_factor_ex _linalg_slogdet _linalg_det", _copies(1, 0)),
        ("linalg_inv_ex linalg_qr", _copies(1, 1)),
        ("_linalg_eigh _fft_r2c _fft_c2r _fft_c2c", _copies(1, 2)),
        ("_linalg_svd", _copies(2, 4)),
        ("logsumexp", _copies(0, 1)),
        ("sort", _sorted),
    )
    for name in names.split()
}
