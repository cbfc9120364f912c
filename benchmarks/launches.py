"""How much work the host does for an accelerator: launches and syncs, counted on the simulated device.

An operation counts as one launch, though a factorisation is several on a card. Views and bare allocations are none.
"""

import collections
import contextlib
import dataclasses
import math
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple
from unittest import mock

import torch

from benchmarks.harness import Rows, fresh

if TYPE_CHECKING:
    from gpytorch.mlls import ExactMarginalLogLikelihood

    from safefit._gp.solvers.cg import ConjugateGradients

_NO_WORK = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view", "resize_", "set_"}
# The host waits for the answer of these, or for the size of their result.
_READS = {"_local_scalar_dense", "is_nonzero", "_linalg_check_errors"}
_WAITS = {"equal", "allclose", "nonzero", "masked_select", "_unique2", "unique_dim", "_linalg_eigh", "_linalg_svd"}
_MILLION, _BUDGET = 1_000_000, 40 * 2**30


@dataclasses.dataclass
class Count:
    """How often each operation launched work on the device, and how often it made the host wait."""

    launched: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    waited: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)

    @property
    def launches(self) -> int:
        return self.launched.total()

    @property
    def syncs(self) -> int:
        return self.waited.total()

    def __str__(self) -> str:
        return f"{self.launches:,} launches, {self.syncs:,} syncs"

    def add(self, operation: torch._ops.OpOverload, args: Sequence[object], kwargs: Mapping[str, object]) -> None:
        name = operation.overloadpacket.__name__
        if name in _NO_WORK or operation.is_view or torch.Tag.inplace_view in operation.tags:
            return
        if name in _READS or _crosses(name, args, kwargs):
            self.waited[name] += 1
            return
        self.launched[name] += 1
        if name in _WAITS or (name == "index" and any(i is not None and i.dtype == torch.bool for i in args[1])):
            self.waited[name] += 1


def _crosses(name: str, args: Sequence[object], kwargs: Mapping[str, object]) -> bool:
    """Tell whether this is a copy between the host and the device. One from pageable memory waits too."""
    if name == "_to_copy":
        return kwargs.get("device") not in (None, args[0].device)
    return name == "copy_" and isinstance(args[1], torch.Tensor) and args[0].device != args[1].device


@contextlib.contextmanager
def counting() -> Iterator[Count]:
    """Count what is done on the simulated device inside. Import that device before the process's first backward."""
    from tests.support.simulated_device import OnDevice, state

    count, tolist = Count(), OnDevice.tolist

    def counted_tolist(tensor: OnDevice) -> object:
        count.waited["tolist"] += 1
        return tolist(tensor)

    with mock.patch.object(state, "hook", count.add), mock.patch.object(OnDevice, "tolist", counted_tolist):
        yield count


def rows() -> Rows:
    yield from matrix_free()


def matrix_free() -> Rows:
    iterations = fresh(_likely_iterations)
    for product in ("Triton", "torch tiles"):
        (launches, syncs), (predicted, counted) = fresh(at_a_million, product, iterations)
        job = f"First matrix-free step by {product}, n = 1,000,000, inside 40 GiB, at {iterations} iterations"
        check = f"where it runs, the plan gives {predicted.launches:,} and the counter {counted.launches:,}"
        yield job, "not counted", f"{launches:,} launches and {syncs:,} syncs, from the plan; {check}"


class Totals(NamedTuple):
    launches: int
    syncs: int


class _Size(NamedTuple):
    """A small step that has as many of each part as is asked. `work` is that of one Triton launch."""

    points: int
    iterations: int
    width: int
    work: int


# Triton's steps have five kinds of part, and need only the first five of these.
_CALIBRATION = (
    _Size(64, 1, 64, 2**40),
    _Size(64, 2, 64, 2**40),
    _Size(64, 1, 16, 2**40),
    _Size(130, 1, 64, 1),
    _Size(96, 1, 16, 2**40),
    _Size(64, 3, 16, 2**40),
    _Size(96, 3, 32, 2**40),
    _Size(96, 2, 16, 2**40),
    _Size(64, 2, 32, 2**40),
    _Size(130, 1, 24, 2**40),
)
_VALIDATION = _Size(260, 4, 40, 2**21)


def at_a_million(product: str, iterations: int) -> tuple[Totals, tuple[Totals, Totals]]:
    """Count a first step from its plan, and for a size that runs give the same count beside the counter's.

    A step is made of parts whose launches do not depend on their size. What each part takes is solved for from the
    counts of a few tiny steps, and the plan says how many there are of each.
    """
    with _products_by(product):
        sizes = _CALIBRATION[:5] if product == "Triton" else _CALIBRATION
        parts, counts = zip(*(_counted(product, size) for size in sizes), strict=True)
        costs = torch.linalg.lstsq(torch.tensor(parts).double(), torch.tensor(counts).double(), driver="gelsd").solution

        def predicted(parts: list[int]) -> Totals:
            return Totals(*(torch.tensor(parts).double() @ costs).round().long().tolist())

        parts, counted = _counted(product, _VALIDATION)
        solver = _solver(_model(_MILLION))
        with counting() as trial:
            details = solver.details()
        if product not in details:
            raise RuntimeError(f"The plan is not for {product}: {details}")
        step = predicted(_parts(product, solver, iterations))
        return Totals(step.launches + trial.launches, step.syncs + trial.syncs), (predicted(parts), counted)


def _parts(product: str, solver: "ConjugateGradients", iterations: int) -> list[int]:
    from safefit._gp.kernels.products.fused import columns_per_launch
    from safefit._gp.kernels.products.triton import SHAPES
    from safefit._gp.solvers.preconditioner import chunk_points, trial_points

    model, (height, width), (_, step) = solver.model, solver.tiling, SHAPES[torch.float32]
    chunk, compared = (
        chunk_points(solver.tiling, solver.rank),
        trial_points(model.points, solver.rank, solver.tiling)[1],
    )
    common = [1, iterations, math.ceil(model.points / chunk), math.ceil(compared / chunk)]
    if product == "Triton":
        lengths = (columns_per_launch(model.points, model.features, k * model.vectors, model.itemsize) for k in (1, 2))
        in_product, in_gradient = (math.ceil(model.points / step / math.ceil(length / step)) for length in lengths)
        return [*common, iterations * in_product + in_gradient]
    squares = math.ceil(model.points / width)
    below = sum(math.ceil((model.points - stop) / height) for stop in range(width, model.points, width))
    return [*common, squares, below, iterations * squares, iterations * below]


def _counted(product: str, size: _Size) -> tuple[list[int], Totals]:
    from gpytorch import settings

    import safefit
    from safefit._gp.kernels import sizing
    from safefit._gp.kernels.products import fused
    from safefit._gp.kernels.tiles import Tiling

    mll = _model(size.points)
    with (
        mock.patch.object(sizing, "tilings", return_value=[Tiling(2 * size.width, size.width)]),
        mock.patch.object(sizing, "larger_tilings", return_value=[]),
        mock.patch.object(fused, "_WORK", size.work),
        settings.fast_computations(log_prob=True),
        settings.max_cholesky_size(1),
        settings.max_cg_iterations(size.iterations),
        settings.cg_tolerance(0),
        warnings.catch_warnings(action="ignore", category=safefit.FallbackWarning),
    ):
        safefit.plan(mll)  # The product's trial, which is once a process, is counted apart.
        parts = _parts(product, _solver(mll), size.iterations)
        with counting() as count:
            list(safefit.train_steps(mll, torch.optim.Adam(mll.parameters()), 1, memory_limit=_BUDGET))
    return parts, Totals(count.launches, count.syncs)


def _model(points: int, device: str = "simulated") -> "ExactMarginalLogLikelihood":
    from gpytorch.kernels import ScaleKernel, keops

    from benchmarks.problems import plain_exact, synthetic

    X, y = synthetic(points, 10, torch.float32)
    return plain_exact(X.to(device), y.to(device), ScaleKernel(keops.RBFKernel())).to(device)


def _solver(mll: "ExactMarginalLogLikelihood") -> "ConjugateGradients":
    from safefit._gp.exact.planner import Planner
    from safefit._gp.upstream.view import ModelView

    return Planner(ModelView(mll), _BUDGET).solver


@contextlib.contextmanager
def _products_by(product: str) -> Iterator[None]:
    from tests.support import simulated_device  # noqa: F401

    if product == "Triton":
        os.environ["TRITON_INTERPRET"] = "1"
    with triton_on_the_simulated_device() if product == "Triton" else contextlib.nullcontext():
        yield


@contextlib.contextmanager
def triton_on_the_simulated_device() -> Iterator[None]:
    """Let the plan choose Triton there. TRITON_INTERPRET=1 must have been set before Triton was imported."""
    from safefit._gp.kernels.products import triton, triton_kernels
    from tests.support.simulated_device import state

    class Counted:
        def __init__(self, kernel: object) -> None:
            self._kernel = kernel

        def __getitem__(self, grid: tuple[int, int]) -> object:
            def launch(*args: object, **constants: int) -> None:
                if state.hook:
                    state.hook(torch.ops.aten.addmm_.default, args[:3], {})  # What it stands for.
                self._kernel[grid](*(getattr(arg, "host", arg) for arg in args), **constants)

            return launch

    with (
        mock.patch.object(triton.TritonProduct, "supports", lambda self, model: model.smoothness is not None),
        mock.patch.dict(triton.SHAPES, {torch.float32: (256, 128), torch.float64: (256, 128)}),  # To interpret quickly.
        mock.patch.multiple(
            triton_kernels, **{k: Counted(getattr(triton_kernels, k)) for k in ("product", "gradient")}
        ),
    ):
        yield


def _likely_iterations() -> int:
    """Count CG's iterations on 20,000 points with a fiftieth of the noise, which keeps its ratio to the eigenvalues."""
    from gpytorch import settings

    from benchmarks.problems import one_step
    from safefit._gp.solvers import cg

    mll, solve, found = _model(_MILLION // 50, "cpu"), cg.conjugate_gradients, []
    mll.likelihood.noise = mll.likelihood.noise / 50

    def counted(*args: object) -> object:
        found.append(len((iterates := solve(*args)).squares))
        return iterates

    with mock.patch.object(cg, "conjugate_gradients", counted), settings.max_preconditioner_size(512):
        one_step("safefit", mll)
    return found[0]
