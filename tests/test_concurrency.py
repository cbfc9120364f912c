import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import gpytorch
import linear_operator
import pytest
import threadpoolctl
import torch
import xgboost

import safefit
from tests.boosting.problems import SMALL, table
from tests.support import zoo


def process_settings():
    kinds = {
        kind
        for module in (gpytorch.settings, linear_operator.settings)
        for kind in vars(module).values()
        if isinstance(kind, type)
    }
    flags = {(kind, name): getattr(kind, name, None) for kind in kinds for name in ("_state", "_global_value")}
    blas = [pool["num_threads"] for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "blas"]
    return (
        flags,
        blas,
        list(warnings.filters),
        warnings._showwarnmsg_impl,
        xgboost.get_config(),
        torch.is_grad_enabled(),
    )


def gp_job(name, steps, dtype=torch.float64):
    def job(meet=bool):
        model, mll = zoo.EVERY[name](*zoo.data(20 + steps, dtype=dtype))
        safefit.fit_gpytorch_mll(mll, optimizer_kwargs={"options": {"maxiter": steps}, "callback": lambda *_: meet()})
        mean = safefit.predict(model, zoo.data(5, seed=1)[0]).mean
        return mean.tolist(), safefit.report(model).steps, safefit.report(model).loss

    return job


def boosting_job(meet=bool):
    class Meet(xgboost.callback.TrainingCallback):
        def after_iteration(self, *_):
            meet()

    model = safefit.XGBRegressor(callbacks=[Meet()], verbosity=0, **SMALL).fit(*table(300))
    return model.predict(table(300)[0]).tolist(), safefit.report(model).steps


JOBS = [
    gp_job("single task", 3),
    gp_job("plain", 5, torch.float32),
    gp_job("normalized", 8),
    gp_job("sgpr", 6),
    boosting_job,
]


@pytest.fixture
def _two_blas_threads_and_frequent_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    with threadpoolctl.threadpool_limits(2, "blas"):
        yield
    sys.setswitchinterval(interval)


@pytest.mark.usefixtures("_two_blas_threads_and_frequent_switches")
def test_fits_in_threads_stay_apart_and_restore_every_setting():
    expected, before = [job() for job in JOBS], process_settings()

    def run(job):
        once = iter([True])
        return job(lambda: next(once, False) and barrier.wait(60))

    for _ in range(3):
        barrier = threading.Barrier(len(JOBS))
        with ThreadPoolExecutor(len(JOBS)) as pool:
            assert list(pool.map(run, JOBS)) == expected
        assert process_settings() == before


@pytest.mark.parametrize("outer", [JOBS[0], boosting_job])
def test_fits_inside_a_callback_and_nested_scopes(outer):
    expected, inner_expected, before, inner = outer(), [job() for job in JOBS[1::3]], process_settings(), []

    def fit_inside():
        with safefit.scope() as scope:
            inner.append([job() for job in JOBS[1::3]])
        scopes.append(scope)

    scopes = []
    with safefit.scope() as whole:
        assert outer(fit_inside) == expected
    assert inner == [inner_expected] * len(scopes) != []
    assert whole.report.seconds > sum(scope.report.seconds for scope in scopes)
    assert process_settings() == before
