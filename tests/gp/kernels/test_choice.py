import copy
import itertools
import pickle
import sys

import gpytorch
import pytest
import torch

import safefit
from safefit._core.memory.sizes import GIB
from safefit._gp.kernels import products
from safefit._gp.kernels.prior import Route
from safefit._gp.kernels.products import check, select
from safefit._gp.kernels.products.check import Trial, failure
from safefit._gp.kernels.products.numba import NumbaProduct
from safefit._gp.kernels.products.tiled import TiledProduct
from safefit._gp.kernels.sizing import Survey
from safefit._gp.kernels.stationary import RBF
from safefit._gp.solvers.preconditioner import chunk_points
from safefit._gp.solvers.select import ranked_solvers
from tests.gp.kernels import dense
from tests.support import exact, zoo

pytestmark = pytest.mark.filterwarnings("error::safefit.FallbackWarning")
CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def _iterative():
    with gpytorch.settings.fast_computations(log_prob=True), gpytorch.settings.max_cholesky_size(10):
        yield


class Faulty(TiledProduct):
    name = "Faulty"

    def __init__(self, in_product=1.0, in_gradient=1.0, errors=()):
        self.in_product, self.in_gradient, self.errors, self.calls = in_product, in_gradient, iter(errors), 0

    def matmul(self, tiles, vectors):
        self.calls += 1
        if error := next(self.errors, None):
            raise error
        return self.in_product * super().matmul(tiles, vectors)

    def gradient(self, tiles, left, right, scale):
        super().gradient(tiles, left, right, self.in_gradient * scale)


def two_steps():
    _, mll = zoo.plain(*zoo.data(40))
    losses = [step.loss for step in safefit.train_steps(mll, torch.optim.Adam(mll.parameters(), 0.1), 2)]
    return losses, mll


@pytest.mark.parametrize(
    ("faults", "reason"),
    [
        ({"in_product": 1.001}, "its product was off by 1.0e-03"),
        ({"in_product": torch.nan}, "its product was off by nan"),
        ({"in_gradient": 2.0}, "its gradient by the inputs was off"),
        ({"errors": [OSError("no\ncompiler")]}, "OSError: no compiler"),
    ],
)
def test_a_product_that_fails_its_trial_is_passed_over_and_reported(faults, reason, monkeypatch):
    monkeypatch.setattr(select, "PRODUCTS", (TiledProduct(),))
    expected, _ = two_steps()
    monkeypatch.setattr(select, "PRODUCTS", (faulty := Faulty(**faults), TiledProduct()))
    for _ in range(2):
        losses, mll = two_steps()
        (note,) = safefit.report(mll).fallbacks
        assert note.startswith("Faulty does not work on cpu, so products are by torch tiles")
        assert reason in note
        assert losses == expected
    assert faulty.calls == 1


def test_running_out_of_memory_in_a_trial_is_not_held_against_a_product():
    product = Faulty(errors=[torch.OutOfMemoryError("CUDA out of memory.")])
    assert "out of memory" in product.failure(CPU)
    assert product.failure(CPU) is None


def test_a_numba_that_cannot_be_imported_is_passed_over(monkeypatch):
    monkeypatch.setitem(sys.modules, "numba", None)
    monkeypatch.delitem(sys.modules, f"{products.__name__}.numba_kernels", raising=False)
    _, mll = two_steps()
    (note,) = safefit.report(mll).fallbacks
    assert "Numba does not work on cpu" in note
    assert "ModuleNotFoundError" in note
    assert safefit.plan(mll).details.endswith("products by torch tiles")


def test_a_product_that_is_right_passes_with_any_kernel_and_draws_no_random_number():
    state = torch.get_rng_state()
    for dtype, smoothness, d in itertools.product((torch.float32, torch.float64), dense.SMOOTHNESSES, (1, 60)):
        assert failure(NumbaProduct(), Trial(CPU, dtype, smoothness, d, 3, False, 300)) is None
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("smoothness", dense.SMOOTHNESSES)
@pytest.mark.parametrize("d", [1, 2, 500])
def test_the_tiles_are_accurate_enough_on_the_trial_block_to_judge_by(smoothness, d):
    trial = Trial(CPU, torch.float32, smoothness, d, points=530 if d < 500 else 100)

    class InFloat64(TiledProduct):
        def gradient(self, tiles, left, right, scale):
            wide = type(tiles)(smoothness, tiles.z.double(), tiles.variance.double(), tiles.tiling)
            super().gradient(wide, left.double(), right.double(), scale)
            (_, by_inputs), (_, by_variance) = wide.pending_gradients()
            tiles.add_pull(by_inputs / (2 * wide.variance), by_variance)

    for ours, expected in zip(check._results(TiledProduct(), trial), check._results(InFloat64(), trial), strict=True):
        assert (ours - expected).abs().max() < check._TOLERANCE[torch.float32] / 5 * expected.abs().max()


def test_ranks_that_chose_differently_all_take_torch_tiles():
    ranks, numba = dense.share(0, 2), select.Choice(select.PRODUCTS[2])
    ranks.all_reduce_ = lambda votes: votes.mul_(2)
    assert select.agreed(numba, ranks) is numba
    ranks.all_reduce_ = lambda votes: votes[-1].add_(1)
    product, (note,) = select.agreed(numba, ranks)
    assert product is select.PRODUCTS[-1]
    assert "chose Numba and torch tiles" in note


def at_a_million(budget):
    model = Survey(10**6, 1, 1, 10, 4, torch.device("cuda", 0), 512, route=Route.STATIONARY, smoothness=RBF)
    return next(solver for solver in ranked_solvers(model, budget) if solver.bytes <= budget)


def test_tiles_and_chunks_grow_with_the_budget_and_cost_no_rank():
    solvers = [at_a_million(size * GIB) for size in (4, 12, 40, 400)]
    assert [solver.tiling.width for solver in solvers] == [4096, 8192, 16384, 16384]
    assert {solver.rank for solver in solvers} == {512}
    chunks = [chunk_points(at_a_million(size * GIB).tiling, 512) for size in (2, 5, 40)]
    assert chunks[0] < chunks[1] < chunks[2] == 65536


def test_the_plan_of_a_fused_product_does_not_count_tiles_that_it_will_not_make(monkeypatch):
    monkeypatch.setattr(select, "failure", lambda product, trial: None)
    assert "by Triton" in at_a_million(40 * GIB).details()
    assert at_a_million(40 * GIB).expected_bytes() < 4 * GIB
    monkeypatch.setattr(select, "failure", lambda product, trial: None if product.name == "KeOps" else "it is broken")
    assert "by KeOps" in at_a_million(40 * GIB).details()
    monkeypatch.setattr(select, "failure", lambda product, trial: "it is broken")
    assert at_a_million(40 * GIB).expected_bytes() > 12 * GIB


def test_the_report_names_the_product(device):
    mll = exact.build("priors", 40, device)
    exact.by_safefit(mll)
    assert "products by" in safefit.report(mll).details
    assert safefit.report(mll).details == safefit.plan(mll).details
    assert "products by" in str(safefit.report(mll))


def test_a_report_from_before_details_opens():
    _, mll = two_steps()
    pickled = copy.copy(safefit.report(mll))
    del vars(mll)["_safefit_report"]["details"], vars(pickled)["details"]
    for old in (safefit.report(mll), pickle.loads(pickle.dumps(pickled))):
        assert (old.details, old.to_dict()["details"], "details" in str(old)) == ("", "", False)
