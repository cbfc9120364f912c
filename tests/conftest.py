import gc
import re

import numpy as np
import pytest
import torch
from hypothesis import settings

# BoTorch changes GPyTorch's solvers when it is imported, so every test gets it. Those that need it absent use `python`.
import botorch.acquisition.multi_objective.logei  # isort: skip

# BoTorch would compile an optional C++ kernel for a minute, under a lock file in the home folder. torch waits for ever
# for one that a killed process has left behind.
botorch.acquisition.multi_objective.logei._load_attempted = True

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)  # The tests run in two processes.

# Older releases of torch cannot register a device from Python.
CAN_SIMULATE = not torch.cuda.is_available() and hasattr(
    torch.utils.backend_registration, "_setup_privateuseone_for_python_backend"
)
if CAN_SIMULATE:
    # Autograd starts its device threads at the first backward pass, so the device has to exist by then. It would
    # displace CUDA as torch's accelerator, so a machine has one or the other.
    from tests.support import simulated_device


def pytest_collection_finish():
    gc.freeze()  # The tests run many hundreds of full collections, and most of each would go on the imports.


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    """Skip the modules that need a package which a bare GPU machine may lack, and let `make test` fail on them."""
    report = yield
    missing = report.failed and re.search(r"No module named '(\w+)", str(report.longrepr))
    if missing and collector.config.getoption("markexpr") == "gpu" and missing[1] not in ("safefit", "tests"):
        report.outcome, report.longrepr = "skipped", (str(collector.path), 0, f"needs {missing[1]}")
    return report


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
    np.random.seed(0)


@pytest.fixture
def simulated():
    """The simulated device's state, for counting bytes and injecting faults."""
    if not CAN_SIMULATE:
        pytest.skip("the simulated device needs a recent torch, and is not registered beside CUDA")
    gc.collect()
    simulated_device.state.reset()
    yield simulated_device.state
    simulated_device.state.reset()


@pytest.fixture(params=["simulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Runs a test on the simulated device, and again on CUDA where there is one."""
    if request.param == "simulated":
        request.getfixturevalue("simulated")
    elif not torch.cuda.is_available():
        pytest.skip("no CUDA device")
    else:
        # cuBLAS keeps a workspace for each thread in torch's pool, which would otherwise count as a leak.
        for dtype in (torch.float32, torch.float64):
            square = torch.eye(8, device="cuda", dtype=dtype, requires_grad=True)
            torch.linalg.cholesky(torch.addmm(square[0] * 0, square, square)).sum().backward()
        torch.cuda.reset_peak_memory_stats()  # A report's peak is exact only above the record.
    return torch.device(request.param, 0)
