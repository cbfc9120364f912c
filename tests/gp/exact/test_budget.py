import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import safefit
from safefit._core.backoff import is_out_of_memory
from safefit._core.memory.sizes import GIB, MIB
from safefit._gp.kernels.prior import Route
from safefit._gp.kernels.sizing import Survey
from safefit._gp.solvers.cholesky import Cholesky
from safefit._gp.solvers.packed import PackedTriangle
from safefit._gp.solvers.select import ranked_solvers
from safefit._gp.solvers.triangle import Triangle
from tests.support import exact, zoo
from tests.support.tools import allocated, assert_same_parameters, python

pytestmark = pytest.mark.filterwarnings("ignore::safefit.FallbackWarning")


@given(points=st.integers(1000, 10**7), itemsize=st.sampled_from([4, 8]), on_host=st.booleans())
def test_exact_engines_come_first_and_the_last_is_linear(points, itemsize, on_host):
    model = Survey(
        points, 1, 1, 10, itemsize, torch.device("cpu" if on_host else "cuda"), rank=200, route=Route.STATIONARY
    )
    engines = ranked_solvers(model, GIB)
    assert [engine.is_exact for engine in engines] == sorted((engine.is_exact for engine in engines), reverse=True)
    assert all(engine.bytes > points**2 * itemsize / 2 for engine in engines if isinstance(engine, Cholesky))
    assert engines[-1].bytes < 4 * MIB + 350 * points * itemsize


def test_the_plan_follows_the_budget_and_leaves_the_model_alone():
    model, mll = zoo.BOTORCH["normalized"](*zoo.data(3000))
    before, state = {name: value.clone() for name, value in mll.eval().state_dict().items()}, torch.get_rng_state()

    plans = [safefit.plan(model, memory_limit=limit) for limit in (None, "45MiB", "20MiB")]

    assert [plan.strategy for plan in plans] == ["lean Cholesky", "lean Cholesky", "matrix-free CG"]
    assert all(plan.estimated_bytes <= plan.limit_bytes for plan in plans)
    assert "of 20.0 MiB allowed" in str(plans[2])
    assert [len(plan.fallbacks) for plan in plans] == [0, 0, 1]
    assert safefit.plan(zoo.build("single task")[1]).strategy == "upstream's closure"
    with pytest.raises(safefit.MemoryBudgetError, match="Raise memory_limit") as caught:
        safefit.fit_gpytorch_mll(mll, memory_limit="1MiB")
    assert safefit.plan(mll, memory_limit=caught.value.needed).estimated_bytes == caught.value.needed
    torch.testing.assert_close(mll.state_dict(), before)
    assert not model.training
    assert torch.equal(state, torch.get_rng_state())


def test_a_list_is_refused_before_any_part_is_fitted():
    from botorch.models import ModelListGP, SingleTaskGP
    from gpytorch.mlls import SumMarginalLogLikelihood

    model = ModelListGP(SingleTaskGP(*zoo.data(20)), SingleTaskGP(*zoo.data(20_000)))
    with pytest.raises(safefit.MemoryBudgetError):
        safefit.fit_gpytorch_mll(SumMarginalLogLikelihood(model.likelihood, model), memory_limit="5MiB")
    assert model.models[0].mean_module.constant.item() == 0


GENERAL = itertools.product(["two outputs", "sum", "user's kernel", "deep kernel"], [16, 1.5])


@pytest.mark.parametrize(("name", "share"), [*GENERAL, ("priors", 0.7), ("priors", 0.5)])
def test_the_peak_on_a_device_stays_inside_the_budget(name, share, device):
    mll = exact.build(name, 800, device)
    limit = int(share * 800**2 * 8)
    exact.by_safefit(mll, limit)
    assert 800**2 < safefit.report(mll).peak_bytes <= limit


def test_the_peak_on_the_host_stays_inside_the_budget():
    code = """
        import warnings
        from benchmarks.harness import MIB, measured
        from tests.support import exact
        warnings.simplefilter("ignore")
        for name, limit in [("single task", 60), ("sum", 80), ("priors", 25), ("user's kernel", 25)]:
            exact.by_safefit(exact.build(name, 1600), limit * MIB // 3)
            mll = exact.build(name, 3000)
            with measured() as cost:
                exact.by_safefit(mll, limit * MIB)
            print(cost.peak / MIB / limit)
    """
    assert all(0.1 < float(share) <= 1 for share in python(code).split())


@pytest.mark.parametrize("name", ["single task", "two outputs"])
def test_out_of_memory_moves_to_the_lean_engine_with_the_same_result(name, simulated):
    options = {"optimizer_kwargs": {"options": {"maxiter": 4}}}
    expected = safefit.fit_gpytorch_mll(exact.build(name, 300), **options)
    mll = exact.build(name, 300, "simulated")
    before = simulated.live
    zoo.sabotage(mll.model, 3, lambda mean: setattr(simulated, "limit", before + 2 * 300**2 * 8) or mean)

    safefit.fit_gpytorch_mll(mll, to_cpu=False, **options)

    assert_same_parameters(mll, expected, 1e-6)
    assert "Ran out of memory" in safefit.report(mll).fallbacks[0]
    assert "lean Cholesky" in safefit.report(mll).strategy
    assert simulated.live <= before


@pytest.mark.parametrize(("rows", "settings"), [(600, {"method": "L-BFGS-B"}), (1050, {})], ids=["L-BFGS-B", "Newton"])
def test_out_of_memory_moves_on_to_the_matrix_free_engine_from_where_the_fit_was(rows, settings, monkeypatch):
    def watch(parameters, result):
        losses.append(result.fval)
        if len(losses) == 1:
            for kind in (Triangle, PackedTriangle):
                monkeypatch.setattr(kind, "__init__", lambda *_: torch.empty(2**50))

    expected, losses = safefit.report(safefit.fit_gpytorch_mll(exact.build("single task", rows))).loss, []
    mll = exact.build("single task", rows)
    with pytest.warns(safefit.FallbackWarning, match="conjugate"):
        safefit.fit_gpytorch_mll(mll, optimizer_kwargs={"callback": watch, **settings})
    assert max(losses[1:]) < losses[0] + 0.005
    assert safefit.report(mll).loss == pytest.approx(expected, abs=0.01)
    assert safefit.report(mll).strategy.endswith(settings.get("method", "Newton"))


def test_a_device_that_runs_out_ends_on_the_matrix_free_engine(simulated):
    mll = exact.build("priors", 700, "simulated")
    expected = exact.by_upstream(exact.build("priors", 700))[0]
    simulated.limit = simulated.live + int(0.48 * 700**2 * 8)
    with pytest.warns(safefit.FallbackWarning, match="conjugate"):
        assert exact.by_safefit(mll)[0] == pytest.approx(expected, abs=0.01)


def test_when_nothing_fits_the_model_is_as_it_was(simulated):
    mll = exact.build("single task", 300, "simulated")
    before = allocated(torch.device("simulated"), collect=True)
    simulated.limit = before + 100_000
    with pytest.raises(safefit.MemoryBudgetError, match="Memory ran out"):
        safefit.fit_gpytorch_mll(mll)
    assert simulated.live <= before
    assert_same_parameters(mll, exact.build("single task", 300), 0)


def test_a_poisoned_device_is_not_tried_again(simulated, monkeypatch):
    def fail(given):
        calls.append(isinstance(given, torch.Tensor))
        raise RuntimeError("CUDA error: out of memory")

    calls, mll = [], exact.build("single task", 30, "simulated")
    zoo.sabotage(mll.model, 0, fail)
    monkeypatch.setattr(torch.simulated, "synchronize", fail, raising=False)
    with pytest.raises(RuntimeError, match="CUDA error"):
        exact.by_safefit(mll)
    assert sum(calls) == 1


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (torch.OutOfMemoryError("CUDA"), True),
        (MemoryError(), True),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"), True),
        (RuntimeError("MPS backend out of memory"), True),
        (ValueError("std::bad_alloc"), True),
        (RuntimeError("CUDA error: device-side assert triggered"), False),
        (RuntimeError("CUDA error: an illegal memory access was encountered"), False),
        (safefit.MemoryBudgetError(2, 1, ""), False),
    ],
)
def test_what_counts_as_out_of_memory(error, expected):
    assert is_out_of_memory(error) is expected


def test_the_hosts_real_allocation_failure_counts():
    with pytest.raises(RuntimeError) as caught:
        torch.empty(2**50)
    assert is_out_of_memory(caught.value)
