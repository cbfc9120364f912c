import gc
import pickle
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
        cycle = [torch.ones(1000, device="simulated")]
        cycle.append(cycle)
        del cycle
    assert held_when_emptied == [before]
    assert (scope.report.peak_bytes, scope.report.released_bytes, scope.report.kept_bytes) == (4000, 4000, 0)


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
