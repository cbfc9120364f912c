"""The closed form of a variational fit: its work on the host, and what float32 would do to its gradient."""

import contextlib
import warnings
from collections.abc import Callable
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from benchmarks.harness import Rows, fresh
from benchmarks.launches import counting
from benchmarks.problems import loader_case, real_table

_INDUCING, _ROWS = 128, 8000
# The operation, and the shapes that tell it from the small ones.
_LARGE_PRODUCTS: dict[str, Callable[[str, Tensor, Tensor], bool]] = {
    "Gram matrix": lambda name, left, right: name == "matmul" and left.size(-1) == _ROWS and right.size(-1) > 1,
    "triangular solve": lambda name, left, right: name == "linalg_solve_triangular" and right.size(-1) == _ROWS,
    "gradient product": lambda name, left, right: name == "matmul" and left.shape[-2:] == (_INDUCING, _INDUCING),
}


def rows() -> Rows:
    yield from launches()
    yield from precision()


def launches() -> Rows:
    yield "Closed form, one evaluation at 4,096 inducing points, inside 40 GiB", "no closed form", fresh(_count, 4096)


def precision() -> Rows:
    errors = ", ".join(f"{name} {error:.1%}" for name, error in fresh(_errors).items())
    yield "Error of its gradient on diamonds, were one product in float32", "no closed form", errors


class _Counted(BaseException):
    pass


def _count(inducing: int) -> str:
    """Count the first evaluation that L-BFGS asks for, and abandon the fit."""
    import safefit
    from safefit._gp.optimizers.minimize import _Function
    from tests.support import simulated_device  # noqa: F401

    model, mll, loader = loader_case(inducing, 2 * inducing)
    model.to("simulated")
    evaluate = _Function.__call__

    def counted(*args: object) -> None:
        with counting() as count:
            evaluate(*args)
        raise _Counted(str(count))

    try:
        with mock.patch.object(_Function, "__call__", counted):
            safefit.fit_gpytorch_mll(mll, data_loader=loader, memory_limit="40GiB")
    except _Counted as counted_one:
        return str(counted_one)
    raise RuntimeError("The fit did not use the closed form.")


class _InFloat32(TorchFunctionMode):
    def __init__(self, is_chosen: Callable[[str, Tensor, Tensor], bool]) -> None:
        super().__init__()
        self._is_chosen = is_chosen

    def __torch_function__(
        self, function: Callable[..., Tensor], types: object, args: tuple = (), kwargs: object = None
    ):
        if len(args) == 2 and all(torch.is_tensor(each) and each.ndim > 1 for each in args):
            left, right = args
            if _ROWS in right.shape and self._is_chosen(function.__name__, left, right):
                return function(left.float(), right.float(), **kwargs or {}).to(left.dtype)
        return function(*args, **kwargs or {})


def _errors() -> dict[str, float]:
    """Fit, and compare the gradient at the end with each large product rounded in turn."""
    import safefit
    from benchmarks.variational import _model
    from safefit._gp.loaders.batches import Batch
    from safefit._gp.variational.collapsed import Data, backward_bound
    from safefit._gp.variational.sparse import as_sparse_gp
    from safefit._torch.distributed import SINGLE_RANK

    X, y, *_ = real_table("diamonds", _ROWS, torch.float32)
    mll = _model(X, _INDUCING, len(X))[1]
    with warnings.catch_warnings(action="ignore"):
        safefit.fit_gpytorch_mll(mll, data_loader=[(X, y)])
    gp, data = as_sparse_gp(mll.train()), Data(lambda: [Batch((X,), y.reshape(-1), (), {})], len(X), SINGLE_RANK)

    def gradient(mode: contextlib.AbstractContextManager[object]) -> Tensor:
        mll.zero_grad()
        with mode:
            backward_bound(gp, lambda: gp.strategy.inducing_points, data)
        return torch.cat([each.grad.flatten() for each in mll.parameters() if each.grad is not None])

    exact = gradient(contextlib.nullcontext())
    return {
        name: float((gradient(_InFloat32(is_chosen)) - exact).norm() / exact.norm())
        for name, is_chosen in _LARGE_PRODUCTS.items()
    }
