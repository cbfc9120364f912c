import os
import pathlib
import re
from types import SimpleNamespace

import joblib
import psutil
import pytest
import torch
from botorch.models import SingleTaskGP
from gpytorch.mlls import ExactMarginalLogLikelihood

import safefit
from safefit._core.memory import siblings
from safefit._core.memory.host import HOST
from safefit._core.memory.sizes import GIB, MIB
from safefit._isolation.process import private_memory
from safefit._torch.accelerator import Accelerator
from tests.boosting import nvml


def limit_of_a_fit(memory_limit):
    X = torch.linspace(0, 1, 8, dtype=torch.float64)[:, None]
    model = SingleTaskGP(X, X.sin())
    safefit.fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model), memory_limit=memory_limit)
    return safefit.report(model).limit_bytes


def test_gp_fits_in_workers_share_what_is_free(monkeypatch):
    monkeypatch.setattr(HOST, "headrooms", lambda: {"system memory": 10 * GIB})
    assert limit_of_a_fit(None) == 8 * GIB
    limits = joblib.Parallel(2, "threading")(map(joblib.delayed(limit_of_a_fit), [None, "6G"]))
    assert limits == [4 * GIB, 6 * GIB]


@pytest.mark.parametrize(("uuid", "share"), [("a", 6 * GIB), ("unknown to NVML", 4 * GIB)])
def test_a_card_is_shared_with_the_workers_that_are_not_on_another(uuid, share, monkeypatch):
    nvml.install(monkeypatch, nvml.Device("GPU-a"), nvml.Device("GPU-b", processes={-1: GIB}))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(uuid=uuid))
    card = Accelerator(torch.device("cuda", 0))
    assert card.fair_share(12 * GIB) == 12 * GIB
    monkeypatch.setattr(siblings, "other_workers", lambda: [SimpleNamespace(pid=-1), SimpleNamespace(pid=-2)])
    assert card.fair_share(12 * GIB) == share


def test_a_child_is_measured_where_proc_does_not_split_resident_memory(monkeypatch):
    read = pathlib.Path.read_text
    monkeypatch.setattr(pathlib.Path, "read_text", lambda path: re.sub(r"Rss\w+:.*\n", "", read(path)))
    process = psutil.Process(os.getpid())
    assert private_memory(process) == pytest.approx(process.memory_info().rss, abs=50 * MIB)
    assert private_memory(process) > 50 * MIB
