"""Which names lead to safefit, and when."""

import importlib
import inspect
import pickle
import sys
import threading
import types

import botorch
import pytest
import xgboost
from botorch import fit_gpytorch_mll as imported_earlier

import safefit
from safefit._core.serving import REPLACED, upstream_function
from safefit._install.table import NAMES
from tests.support.tools import python


def held_by(name):
    found = importlib.import_module(name.module)
    for part in name.attribute.split("."):
        found = vars(found)[part]
    return found


def is_installed():
    return botorch.fit.fit_gpytorch_mll in REPLACED


def limit_in_force():
    return safefit.report(xgboost.XGBRegressor(n_estimators=1, n_jobs=1).fit([[0.0], [1.0]], [0, 1])).limit_bytes >> 20


def test_every_name_is_taken_keeps_its_looks_and_comes_back():
    before, finders = [held_by(name) for name in NAMES], list(sys.meta_path)
    safefit.install()
    for name, original in zip(NAMES, before, strict=True):
        stand_in = held_by(name)
        assert REPLACED[stand_in] is original
        assert inspect.signature(stand_in) == inspect.signature(original)
        assert pickle.loads(pickle.dumps(stand_in)) is stand_in
    assert imported_earlier is botorch.fit_gpytorch_mll is held_by(NAMES[0])
    sys.modules["imported_later"] = later = types.ModuleType("imported_later")
    exec("from xgboost import train", vars(later))
    safefit.uninstall()
    assert [held_by(name) for name in NAMES] == before
    assert (imported_earlier, sys.modules.pop("imported_later").train) == (before[0], xgboost.training.train)
    assert sys.meta_path == finders


def test_each_drop_in_for_a_function_of_botorchs_is_in_the_table():
    drop_ins = {
        name for name in safefit.__all__ if name.startswith(("optimize_", "fit_", "torch_")) or "Sampling" in name
    }
    assert drop_ins <= {name.attribute.removesuffix(".forward") for name in NAMES}


def test_blocks_nest_and_the_latest_limit_holds():
    with safefit.install("200M") as outer:
        with pytest.raises(KeyError), safefit.install("100M") as inner:
            raise KeyError(limits := [limit_in_force()])
        limits.append(limit_in_force())
        safefit.install("300M")
    assert [*limits, limit_in_force()] == [100, 200, 300]
    assert [each.calls["XGBModel.fit"].served for each in (outer, inner)] == [2, 1]
    with safefit.install():
        safefit.uninstall()
        assert not is_installed()
    assert not is_installed()


def test_blocks_in_two_threads_keep_their_limits_and_the_last_to_end_restores():
    entered, left, limits = threading.Event(), threading.Event(), []

    def other():
        with safefit.install("100M"):
            entered.set()
            left.wait(60)
            limits.append(limit_in_force())

    with safefit.install("200M"):
        (thread := threading.Thread(target=other)).start()
        entered.wait(60)
        limits.append(limit_in_force())
    left.set()
    thread.join()
    assert limits == [200, 100]
    assert not is_installed()


def test_a_stand_in_that_outlives_its_installation_is_upstream():
    with safefit.install():
        kept = xgboost.XGBModel.fit
    with pytest.raises(ValueError, match="no report"):
        safefit.report(kept(xgboost.XGBRegressor(n_estimators=1), [[0.0], [1.0]], [0, 1]))


def test_a_malformed_limit_installs_nothing():
    with pytest.raises(ValueError, match="not an amount"):
        safefit.install("lots")
    assert not is_installed()


def test_the_extension_installs_and_uninstalls():
    safefit.load_ipython_extension(None)
    assert is_installed()
    safefit.unload_ipython_extension(None)
    assert not is_installed()


def test_upstreams_function_is_found_behind_a_stand_in_and_behind_a_users_wrapper(monkeypatch):
    home = sys.modules["botorch.optim.optimize"]
    own = home.optimize_acqf
    with safefit.install():
        assert upstream_function(home.__name__, "optimize_acqf") is own
    monkeypatch.setattr(home, "optimize_acqf", lambda *args: safefit.optimize_acqf(*args))
    assert upstream_function(home.__name__, "optimize_acqf").__code__ == own.__code__


def test_libraries_that_are_imported_later_are_served_and_none_is_imported_for_that():
    code = """
    import sys, safefit
    installed = safefit.install("1G")
    print(not {"torch", "xgboost", "sklearn"} & set(sys.modules))
    import xgboost
    model = xgboost.XGBRFClassifier(n_estimators=2).fit([[0.0], [1.0]], [0, 1])
    print(safefit.report(model).limit_bytes <= 2**30, "torch" not in sys.modules)
    import gpytorch, torch
    class Plain(gpytorch.models.ExactGP):
        def forward(self, x):
            return gpytorch.distributions.MultivariateNormal(x[:, 0], gpytorch.kernels.RBFKernel()(x))
    safefit.sample(Plain(torch.rand(3, 1), torch.rand(3), gpytorch.likelihoods.GaussianLikelihood()), torch.rand(4))
    print("botorch" not in sys.modules)
    from botorch import fit_gpytorch_mll
    from tests.support import zoo
    print(safefit.report(fit_gpytorch_mll(zoo.build("single task")[1])).limit_bytes <= 2**30)
    print(sum(each.served for each in installed.calls.values()) == 2)
    safefit.uninstall()
    print(fit_gpytorch_mll.__globals__ is vars(sys.modules["botorch.fit"]))
    print("safefit" not in repr(xgboost.sklearn.__loader__))
    safefit.XGBRegressor(n_estimators=1).fit([[0.0], [1.0]], [0, 1])
    """
    assert python(code).split() == ["True"] * 8
