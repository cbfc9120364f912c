"""Fits that ask for a GPU. But for the tests marked `gpu`, NVML is a stand-in and the trees grow on the CPU."""

import os
import signal
import sqlite3
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pynvml
import pytest
import xgboost

import safefit
from safefit._boosting import cards, local
from safefit._core.memory import siblings
from safefit._core.memory.host import HOST
from safefit._core.memory.sizes import GIB, MIB
from tests.boosting import nvml
from tests.boosting.nvml import Device
from tests.boosting.problems import SMALL, Failing, assert_same_trees, strategy, table
from tests.support.tools import python
from tests.support.versions import needs

X, y = table(4000, 30)
DEEP = SMALL | {"max_depth": 12, "n_estimators": 2}
OUT_OF_MEMORY = "Memory allocation error on worker 0: std::bad_alloc: cudaErrorMemoryAllocation"
pytestmark = pytest.mark.filterwarnings("ignore:.*(No visible GPU|Device is changed|not compiled with CUDA)")


@pytest.fixture
def card(monkeypatch):
    """One GPU. XGBoost is really on the CPU, and is taken at its word for the device that it was given."""
    nvml.install(monkeypatch, device := Device("GPU-a"))
    given, train = [], xgboost.sklearn.train

    def on_the_cpu(parameters, *args, **kwargs):
        given.append(parameters["device"])
        return train(parameters | {"device": "cpu"}, *args, **kwargs)

    monkeypatch.setattr(xgboost.sklearn, "train", on_the_cpu)
    monkeypatch.setattr(local, "device_of", lambda _: given[-1])
    return device


class DeviceArray:
    """As much of a CuPy array as safefit uses. XGBoost cannot read it."""

    __module__ = "cupy"

    def __init__(self, values, copies=None):
        self._values, self.shape, self.nbytes = values, values.shape, values.nbytes
        self.copies = [] if copies is None else copies

    def __getitem__(self, rows):
        return DeviceArray(self._values[rows], self.copies)

    def get(self):
        self.copies.append(len(self._values))
        return np.array(self._values)


def found(device="cuda"):
    card, reason = cards.find_card(device)
    return card.uuid if card else reason


@pytest.mark.parametrize(
    ("visible", "device", "expected"),
    [
        (None, "cuda", "GPU-aa"),
        (None, "gpu:2", "GPU-c"),
        (None, "cuda:4", "GPU-ab"),
        (None, "cpu", None),
        ("2, 0", "cuda", "GPU-c"),
        ("2,0", "cuda:1", "GPU-aa"),
        ("GPU-c,GPU-ab", "cuda:1", "GPU-ab"),
        ("1,-1,2", "cuda:1", "GPU-ab"),
        ("1,7,2", "cuda:1", "GPU-ab"),
        *((none, "cuda", "no GPU is visible") for none in ("", "-1", "3", "GPU-a", "GPU-z", "0,0", "NoDevFiles")),
    ],
)
def test_the_card_is_the_one_that_cuda_would_take(visible, device, expected, monkeypatch):
    nvml.install(monkeypatch, Device("GPU-aa"), None, Device("GPU-ab"), Device("GPU-c"))
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert found(device) == expected


def test_the_newest_card_is_first_unless_the_bus_gives_the_order(monkeypatch):
    nvml.install(monkeypatch, Device("GPU-old", capability=(6, 1)), Device("GPU-new", capability=(9, 0)))
    assert found() == "GPU-new"
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    assert found() == "GPU-old"


@pytest.mark.parametrize(
    ("visible", "expected"),
    [("MIG-y", "MIG-y"), ("MIG-GPU-b/5/0", "MIG-y"), ("1", "MIG-x"), ("0,1", "MIG-x"), ("0", "GPU-a")],
)
def test_a_mig_instance_has_its_own_memory(visible, expected, monkeypatch):
    free = {"GPU-a": 40 * GIB, "MIG-x": 10 * GIB, "MIG-y": 5 * GIB}
    instances = [None, Device("MIG-x", free["MIG-x"], ids=(3, 0)), Device("MIG-y", free["MIG-y"], ids=(5, 0))]
    nvml.install(monkeypatch, Device("GPU-a", free["GPU-a"]), Device("GPU-b", None, instances=instances))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    plan = safefit.plan(safefit.XGBRegressor(device="cuda"), X, y, memory_limit=1.0)
    assert (found(), plan.device, plan.limit_bytes) == (expected, "cuda:0", free[expected])


def test_a_context_is_allowed_for_and_other_processes_are_not_counted(card):
    pool = cards.find_card("cuda")[0]
    card.used, card.processes = 3 * GIB, {os.getppid(): 2 * GIB}
    assert (pool.free(), pool.used()) == (8 * GIB - 512 * MIB, GIB)
    card.free = None
    assert (pool.free(), pool.used()) == (sys.maxsize, 0)


@pytest.mark.parametrize("reason", ["has no CUDA", "too old", "no GPU is visible", "NVML finds no GPU"])
def test_without_a_usable_card_the_fit_is_planned_for_the_host(reason, card, monkeypatch):
    def unloadable():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

    nvml.install(monkeypatch, *[card] * (reason != "no GPU is visible"), driver=11080 if reason == "too old" else 13000)
    monkeypatch.setattr(local, "device_of", lambda _: "cpu")
    if reason == "has no CUDA":
        monkeypatch.setattr(xgboost, "build_info", lambda: {"USE_CUDA": False})
    if reason == "NVML finds no GPU":
        monkeypatch.setattr(pynvml, "nvmlInit", unloadable)
    model = safefit.XGBRegressor(device="cuda", **DEEP)
    plan, report = safefit.plan(model, X, y), safefit.report(model.fit(X, y))
    assert plan.strategy == report.strategy == "XGBoost, in memory, 512 cached histograms, on the CPU"
    assert (plan.device, report.device) == ("cpu", "cpu")
    assert reason in plan.details
    assert reason in report.fallbacks[0]


def test_a_fit_that_ran_elsewhere_than_planned_says_so(card, monkeypatch):
    monkeypatch.setattr(local, "device_of", lambda _: "cpu")
    with pytest.warns(safefit.FallbackWarning, match="trained on cpu, but the fit was planned for cuda:0"):
        report = safefit.report(safefit.XGBRegressor(device="cuda", memory_limit="1G", **SMALL).fit(X, y))
    assert (report.strategy, report.device) == ("XGBoost, in memory, on the CPU", "cpu")


def test_planning_for_a_card_imports_no_torch():
    code = """
        import sys, numpy as np, pytest, safefit
        from tests.boosting import nvml

        nvml.install(pytest.MonkeyPatch(), nvml.Device("GPU-a", 2**27))
        plan = safefit.plan(safefit.XGBRegressor(device="cuda", max_depth=20), np.eye(900), np.zeros(900))
        print(plan.limit_bytes > 0, "torch" in sys.modules)
    """
    assert python(code) == "True False"


@needs(xgboost="3.0")
def test_the_limit_is_for_the_card_and_lowers_the_cap(card):
    inputs, targets = table(20_000, 10)
    model, seen = safefit.XGBRegressor(device="cuda", max_depth=13, n_estimators=1), []
    for limit in (GIB, 450 * MIB, 260 * MIB, 200 * MIB, 150 * MIB):
        plan = safefit.plan(model, inputs, targets, limit)
        assert plan.estimated_bytes <= plan.limit_bytes == limit
        seen.append((plan.strategy.removeprefix("XGBoost, in memory, "), plan.device, len(plan.fallbacks)))
    assert seen == [
        ("on the GPU", "cuda:0", 0),
        ("2,047 cached histograms, on the GPU", "cuda:0", 0),
        ("511 cached histograms, on the GPU", "cuda:0", 0),
        ("63 cached histograms, on the GPU", "cuda:0", 0),
        ("512 cached histograms, on the CPU", "cpu", 1),
    ]


def test_the_report_has_the_memory_of_the_card(card):
    class Grow(xgboost.callback.TrainingCallback):
        def after_iteration(self, model, epoch, evals_log):
            card.used = GIB + 70 * MIB

    card.used = GIB
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model = safefit.XGBRegressor(device="cuda", callbacks=[Grow()], **SMALL).fit(X, y)
    report = safefit.report(model)
    assert (report.strategy, report.device) == ("XGBoost, in memory, on the GPU", "cuda:0")
    assert (report.peak_bytes, report.limit_bytes, report.fallbacks) == (70 * MIB, int(0.8 * 8 * GIB), ())
    assert_same_trees(model, xgboost.XGBRegressor(**SMALL).fit(X, y))


@needs(xgboost="3.0")
def test_the_host_has_to_hold_its_side(card, monkeypatch):
    inputs = np.broadcast_to(table(1000, 20)[0].astype(np.float16)[:, None], (1000, 500, 20)).reshape(-1, 20)
    model = safefit.XGBRegressor(device="cuda", n_estimators=10)
    monkeypatch.setattr(type(HOST), "free", lambda _: 80 * MIB)
    assert safefit.plan(model, inputs, inputs[:, 0]).strategy == "XGBoost, in memory, built from chunks, on the GPU"
    monkeypatch.setattr(type(HOST), "free", lambda _: 12 * MIB)
    with pytest.raises(safefit.MemoryBudgetError):
        safefit.plan(model, inputs, inputs[:, 0])


def test_data_on_the_card_is_planned_from_its_shape_and_quantised_on_the_host_if_need_be(card):
    inputs, targets = (DeviceArray(each) for each in table(100_000, 30))
    model = safefit.XGBRegressor(device="cuda", n_estimators=1, max_depth=2, max_bin=16)
    assert safefit.plan(model, inputs, targets).estimated_bytes == int(1.05 * 16 * 3_000_000) + 64 * MIB
    assert inputs.copies == []
    with pytest.warns(safefit.FallbackWarning, match="quantise the data"):
        model.set_params(memory_limit="90MiB").fit(inputs, targets)
    assert (strategy(model), inputs.copies) == ("XGBoost, in memory, on the GPU", [100_000])


def test_workers_share_the_card_that_they_are_on(monkeypatch):
    nvml.install(monkeypatch, Device("GPU-a", processes={os.getpid(): 0, -1: GIB}), Device("GPU-b", processes={-2: 1}))

    def limit(_=None):
        return safefit.plan(safefit.XGBRegressor(device="cuda"), X[:99], y[:99]).limit_bytes

    with ThreadPoolExecutor(2) as pool:
        barrier = threading.Barrier(2)
        assert list(pool.map(lambda _: limit(barrier.wait()), "ab")) == [int(0.8 * 4 * GIB)] * 2
    # Here, on the other card, and not yet begun.
    workers = [SimpleNamespace(pid=pid, memory_info=lambda: SimpleNamespace(rss=0)) for pid in (-1, -2, -3)]
    monkeypatch.setattr(siblings, "other_workers", lambda: workers)
    assert limit() == int(0.8 * 3 * GIB)


@needs(xgboost="3.0")
def test_out_of_gpu_memory_is_retried_leaner_and_then_on_the_cpu(card, monkeypatch):
    parameters = DEEP | {"n_estimators": 3, "subsample": 0.5, "early_stopping_rounds": 2}
    options = {"eval_set": [(X, y)], "verbose": False}
    theirs = xgboost.XGBRegressor(**parameters | {"random_state": np.random.default_rng(0)}).fit(X, y, **options)
    failing = Failing(monkeypatch, OUT_OF_MEMORY)
    ours = safefit.XGBRegressor(
        device="cuda", callbacks=[failing], **parameters | {"random_state": np.random.default_rng(0)}
    )
    with pytest.warns(safefit.FallbackWarning, match="on the CPU"):
        ours.fit(X, y, **options)
    tried = [(attempt["device"], attempt.get("max_cached_hist_node")) for attempt in failing.attempts()]
    assert tried == [("cuda", None), ("cuda", 1023), ("cuda", 511), ("cuda", 255), ("cuda", 1), ("cpu", 512)]
    assert (failing.epochs, ours.device, safefit.report(ours).device) == ([0, 1, 2], "cuda", "cpu")
    assert_same_trees(ours, theirs)


@pytest.fixture(params=["torch", "cupy"])
def idle_cache(request, card, monkeypatch):
    """One of the two libraries gives 4 GiB back when it is asked to."""

    def give_back():
        card.free = max(card.free, 4 * GIB)

    if request.param == "torch":
        torch = pytest.importorskip("torch")
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
        monkeypatch.setattr(torch.cuda, "empty_cache", give_back)
    else:
        pool = SimpleNamespace(free_all_blocks=give_back)
        cupy = SimpleNamespace(
            get_default_memory_pool=lambda: pool,
            get_default_pinned_memory_pool=lambda: pool,
            cuda=SimpleNamespace(Device=threading.Lock, get_current_stream=threading.Lock),
        )
        monkeypatch.setitem(sys.modules, "cupy", cupy)


def test_idle_caches_are_given_back_before_a_slower_route_is_taken(card, idle_cache, monkeypatch):
    card.free = 10 * MIB
    assert safefit.plan(safefit.XGBRegressor(device="cuda"), X, y).strategy == "XGBoost, in memory, on the GPU"
    card.free = GIB
    failing = Failing(monkeypatch, OUT_OF_MEMORY, times=1)
    model = safefit.XGBRegressor(device="cuda", callbacks=[failing], **SMALL).fit(X, y)
    assert (strategy(model), len(failing.attempts())) == ("XGBoost, in memory, on the GPU", 2)


def test_training_has_a_thread_that_ends_and_batches_are_read_on_the_callers(card):
    database, seen = sqlite3.connect(":memory:"), []  # It refuses any other thread.

    class Reader:
        def __iter__(self):
            for (start,) in database.execute("select 0 union select 2000"):
                yield X[start : start + 2000], y[start : start + 2000]

    class Note(xgboost.callback.TrainingCallback):
        def after_iteration(self, model, epoch, evals_log):
            seen.append((threading.get_native_id(), xgboost.get_config()["verbosity"]))

    with xgboost.config_context(verbosity=0):
        model = safefit.XGBRegressor(device="cuda", callbacks=[Note()], **SMALL).fit(Reader())
    database.close()
    ((thread, verbosity),) = set(seen)
    assert verbosity == 0
    assert thread not in [each.native_id for each in threading.enumerate()]
    assert not os.path.exists(f"/proc/self/task/{thread}")
    assert_same_trees(model, xgboost.XGBRegressor(**SMALL).fit(X, y))


def test_ctrl_c_ends_the_thread_and_saves_the_rounds(card, tmp_path):
    heard = threading.Event()

    def handler(*_):
        heard.set()
        raise KeyboardInterrupt

    class Interrupt(xgboost.callback.TrainingCallback):
        def after_iteration(self, model, epoch, evals_log):
            if epoch == 2 and not heard.is_set():
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
                heard.wait()

    parameters = SMALL | {"n_estimators": 200, "max_depth": 2}
    model = safefit.XGBRegressor(device="cuda", callbacks=[Interrupt()], **parameters)
    previous = signal.signal(signal.SIGINT, handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            model.fit(X, y, checkpoint=tmp_path / "fit.ckpt")
    finally:
        signal.signal(signal.SIGINT, previous)
    assert not any(each.name.startswith("safefit-train") for each in threading.enumerate())
    assert 3 <= safefit.report(model.fit(X, y, checkpoint=tmp_path / "fit.ckpt")).resumed_at < 200
    assert_same_trees(model, xgboost.XGBRegressor(**parameters).fit(X, y))


def test_a_cpu_model_copies_a_cards_array_and_builds_nothing_there():
    model, inputs = safefit.XGBClassifier(**SMALL).fit(X, y > 0), DeviceArray(X)
    for method in (model.predict, model.predict_proba, model.apply):
        np.testing.assert_array_equal(method(inputs), method(X))
    np.testing.assert_array_equal(model.predict(inputs, base_margin=DeviceArray(y)), model.predict(X, base_margin=y))
    inputs.copies.clear()
    np.testing.assert_array_equal(safefit.predict(model, inputs, memory_limit="1MiB").mean, model.predict(X))
    assert max(inputs.copies) < sum(inputs.copies) == len(X)


@pytest.fixture
def real_card():
    if (card := cards.find_card("cuda")[0]) is None:
        pytest.skip("XGBoost has no CUDA device")
    safefit.XGBRegressor(device="cuda", **DEEP).fit(X, y)  # The context and the kernels stay for good.
    return card


@pytest.mark.gpu
@needs(xgboost="3.0")
@pytest.mark.parametrize("limit", ["4GiB", "1GiB"])
def test_on_cuda_a_fit_stays_inside_its_limit_and_leaves_nothing(real_card, limit):
    inputs, targets = table(500_000, 50)
    before = real_card.used()
    model = safefit.XGBRegressor(device="cuda", memory_limit=limit, **DEEP | {"n_estimators": 20})
    plan, report = safefit.plan(model, inputs, targets), safefit.report(model.fit(inputs, targets))
    assert (report.device, report.fallbacks, "cached" in report.strategy) == (real_card.name, (), limit == "1GiB")
    assert 0.25 * plan.estimated_bytes < report.peak_bytes <= report.limit_bytes
    assert real_card.used() - before < 16 * MIB


@pytest.mark.gpu
def test_on_cuda_cupy_input_trains_there_and_predicts_on_the_host(real_card):
    cupy = pytest.importorskip("cupy")
    inputs, targets = map(cupy.asarray, table(500_000, 50))
    model = safefit.XGBRegressor(device="cuda", **SMALL).fit(inputs, targets)
    assert (safefit.report(model).device, safefit.report(model).fallbacks) == (real_card.name, ())
    before = real_card.used()
    np.testing.assert_array_equal(model.predict(inputs), model.predict(inputs.get()))
    assert real_card.used() - before < 16 * MIB
