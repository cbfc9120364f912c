import gc
import pickle
import sys
import traceback
import weakref
from unittest.mock import Mock

import botorch
import pytest
import torch

import safefit
from safefit._core.memory.sizes import MIB
from tests.support import zoo
from tests.support.tools import allocated, python


@pytest.mark.parametrize("name", ["normalized", "list", "variational", "sgpr"])
def test_release_drops_caches_and_leaves_the_model_usable(name, device):
    model, _ = zoo.build(name, device)
    expected = zoo.predict(model, device)
    with_caches = allocated(device, collect=True)
    safefit.release(model)
    assert allocated(device) < with_caches
    torch.testing.assert_close(zoo.predict(model, device), expected)


def test_garbage_is_collected_before_the_device_cache_is_emptied(simulated, monkeypatch):
    before, held_when_emptied = simulated.live, []
    monkeypatch.setattr(torch.simulated, "empty_cache", lambda: held_when_emptied.append(simulated.live))
    with safefit.scope() as scope:
        cycle = [torch.ones(10 * MIB, device="simulated")]
        cycle.append(cycle)
        del cycle
    assert held_when_emptied == [before]
    assert (scope.report.peak_bytes, scope.report.released_bytes, scope.report.kept_bytes) == (40 * MIB, 40 * MIB, 0)


def test_a_fit_releases_once(simulated):
    safefit.fit_gpytorch_mll(zoo.build("list", "simulated")[1])
    assert simulated.caches_emptied == 1


def test_a_scope_decorates_and_releases_on_errors(simulated):
    @safefit.scope()
    def work():
        return torch.ones(1000, device="simulated")[1000]

    before = simulated.live
    with pytest.raises(IndexError):
        work()
    assert (simulated.live, simulated.caches_emptied) == (before, 1)


def test_on_the_cpu_collection_waits_until_it_pays():
    code = """
        import gc, safefit
        full = []
        gc.disable()
        gc.callbacks.append(lambda phase, info: phase == "stop" and full.append(info))
        for _ in range(100):
            with safefit.scope():
                cycle = [b"x" * 2**20]
                cycle.append(cycle)
        print(len(full))
    """
    assert 2 <= int(python(code)) <= 4


def test_a_scope_measures_the_host():
    code = """
        import safefit
        with safefit.scope() as scope:
            kept = b"x" * 20 * 2**20
            len(b"y" * 100 * 2**20)
        print(scope.report.peak_bytes, scope.report.kept_bytes)
    """
    assert list(map(int, python(code).split())) == pytest.approx([120 * MIB, 20 * MIB], abs=3 * MIB)


def by_steps(mll):
    for _ in safefit.train_steps(mll, torch.optim.Adam(mll.parameters()), 2):
        pass


@pytest.mark.parametrize(
    ("fit", "pins"), [(safefit.fit_gpytorch_mll, False), (by_steps, False), (botorch.fit_gpytorch_mll, True)]
)
def test_an_exception_pins_no_tensors(fit, pins):
    made = []

    def explode(mean):
        large = torch.ones(100)
        made.append(weakref.ref(large))
        try:
            [large[index] for index in (0, 100)]
        except IndexError as error:
            raise ArithmeticError("from the model") from error

    model, mll = zoo.build("single task")
    zoo.sabotage(model, 1, explode)
    with pytest.raises(ArithmeticError) as caught:
        fit(mll)
    gc.collect()
    assert (made[0]() is not None) == pins
    assert "in explode" in "".join(traceback.format_exception(caught.value))


def test_a_failure_to_release_does_not_hide_the_first_error(simulated, monkeypatch):
    monkeypatch.setattr(torch.simulated, "empty_cache", Mock(side_effect=RuntimeError("context is poisoned")))
    with pytest.raises(KeyError) as caught, safefit.scope():
        raise KeyError
    assert "poisoned" in caught.value.__notes__[0]


def test_the_report_reads_well_and_travels_with_the_model():
    model, mll = zoo.build("single task")
    with pytest.raises(ValueError, match="has no report"):
        safefit.report(model)
    safefit.fit_gpytorch_mll(mll, memory_limit="1GiB", optimizer_kwargs={"step_limit": 3})
    text = str(safefit.report(pickle.loads(pickle.dumps(safefit.to_cpu(model)))))
    for part in ("step_limit=3", "steps     3", "of 1.0 GiB allowed", "released"):
        assert part in text


def test_the_budget_error_survives_pickling():
    error = pickle.loads(pickle.dumps(safefit.MemoryBudgetError(2 * MIB, MIB, "Raise it.")))
    assert isinstance(error, MemoryError)
    assert str(error) == "This needs about 2.0 MiB, and 1.0 MiB is allowed. Raise it."


@pytest.fixture
def full_collections():
    def count(phase, info):
        seen.extend([1] * (phase == "stop" and info["generation"] == 2))

    seen = []
    safefit.release()
    gc.disable()
    gc.callbacks.append(count)
    yield seen
    gc.callbacks.remove(count)
    gc.enable()


def test_on_a_device_only_a_fit_always_collects(simulated, full_collections):
    model, mll = zoo.build("single task", "simulated")
    points = zoo.data(5, seed=1)[0]
    function = botorch.acquisition.PosteriorMean(model)
    bounds = torch.tensor([[0.0, 0.0], [1.0, 1.0]], dtype=points.dtype).to("simulated")
    for _ in range(2):  # The first round pays for imports, and for the host's growth by those.
        safefit.fit_gpytorch_mll(mll, optimizer_kwargs={"step_limit": 1}, to_cpu=False)
        assert full_collections
        full_collections.clear()
        safefit.predict(model, points)
        safefit.optimize_acqf(function, bounds, 1, 1, 4, {"maxiter": 1})
        with safefit.scope():
            pass
        later, full_collections[:] = len(full_collections), []
    assert later == 0


def test_garbage_on_a_device_is_summed_over_calls(simulated, full_collections):
    before = simulated.live
    for _ in range(12):
        with safefit.scope():
            cycle = [torch.empty(2 * MIB, device="simulated")]
            cycle.append(cycle)
            del cycle
        assert simulated.live - before < 32 * MIB
    assert 2 <= len(full_collections) <= 4


def test_a_scope_counts_every_card(monkeypatch):
    held = {0: 5, 1: 0}
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device: held[device.index])
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: None)
    with safefit.scope() as scope:
        held[1] = 700
    assert (scope.report.peak_bytes, scope.report.kept_bytes) == (700, 700)


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux tells which pages are those of files.")
def test_pages_of_files_are_no_reason_to_collect(tmp_path):
    code = f"""
        import gc, numpy as np, safefit
        full = []
        gc.disable()
        gc.callbacks.append(lambda phase, info: phase == "stop" and full.append(info))
        np.ones(2**24).tofile(path := {str(tmp_path / "values")!r})
        X, model = np.eye(4), safefit.XGBRegressor(n_estimators=1, n_jobs=1)
        model.fit(X, X[0])
        for load in (lambda: np.memmap(path, float, "r"), lambda: np.fromfile(path)):
            safefit.release()
            full.clear()
            (held := load()).sum()
            model.fit(X, X[0])
            print(bool(full))
            del held
    """
    assert python(code).split() == ["False", "True"]
