"""`python -m safefit doctor`: what this environment has, and what will go wrong in it."""

import functools
import os
import platform
import shutil
import sys
from collections.abc import Callable
from importlib import metadata
from importlib.util import find_spec
from typing import NamedTuple

from packaging.version import Version

import safefit
from safefit._core.memory.host import HOST
from safefit._core.memory.sizes import format_bytes, parse_limit
from safefit._core.reporting.display import Rows, in_columns
from safefit._isolation.call import isolated

_PACKAGES = (
    "torch",
    "gpytorch",
    "linear_operator",
    "botorch",
    "xgboost",
    "scikit-learn",
    "numba",
    "triton",
    "pykeops",
    "dask",
)
_PROBE_SECONDS = 180


class Fault(NamedTuple):
    """`last_seen` is the newest release that it was seen in, and `fixed` the first that is known to be free of it."""

    package: str
    last_seen: str
    what: str
    fixed: str | None = None


FAULTS = (
    Fault("botorch", "0.18.1", "a loader's targets of shape (n, 1) broadcast, and the model learns a constant"),
    Fault("botorch", "0.18.1", "input and outcome transforms are not applied to a loader's batches"),
    Fault("botorch", "0.18.1", "importing it turns off GPyTorch's iterative solvers, so KeOps models are made dense"),
    Fault("botorch", "0.18.1", "look-ahead acquisition functions keep memory that no collection frees (botorch#2728)"),
    Fault("gpytorch", "1.15.2", "variances at n points build an n × n matrix (gpytorch#2754)"),
    Fault("gpytorch", "1.15.2", "a model that has predicted fails after .cpu(), which misses its caches"),
    Fault("torch", "2.13.0", "on CUDA, solves with over 524,280 right-hand sides are reported to fail (pytorch#79191)"),
    Fault("xgboost", "3.2.0", "deep trees cache up to 65,536 histograms, which takes gigabytes (xgboost#11684)"),
    Fault("xgboost", "3.2.0", "a model keeps the buffer of its last prediction"),
    Fault("xgboost", "3.2.0", "an EarlyStopping that is used again stops the next fit early"),
    Fault("xgboost", "2.1.4", "it has no Booster.reset, and safefit cannot page to disk or use Dask with it", "3.0"),
)


def diagnosis() -> str:
    versions = installed_versions()
    own = [("safefit", safefit.__version__), ("Python", f"{platform.python_version()} on {platform.platform()}")]
    devices = _probed(_devices, "torch")
    sections = {
        "Versions": own + [(name, version or "not installed") for name, version in versions.items()],
        "Devices": [("cpu", f"{os.cpu_count()} logical cores"), *devices],
        "Memory": _memory(),
        "Kernel products": _products([name for name, _ in devices]),
        "Known upstream faults in these versions": faults_in(versions),
    }
    return "\n\n".join(in_columns(title, rows) for title, rows in sections.items())


def installed_versions() -> dict[str, str | None]:
    return {name: _version_of(name) for name in _PACKAGES}


def faults_in(versions: dict[str, str | None]) -> Rows:
    rows = []
    for fault in FAULTS:
        if not (installed := versions.get(fault.package)):
            continue
        release = Version(Version(installed).base_version)  # A build such as 2.13.0+cpu is no newer than 2.13.0.
        if not (fault.fixed and release >= Version(fault.fixed)):
            is_newer = release > Version(fault.last_seen)
            rows.append((fault.package, fault.what + f" (not checked after {fault.last_seen})" * is_newer))
    return rows


def _memory() -> Rows:
    headrooms = HOST.headrooms()
    source = min(headrooms, key=headrooms.__getitem__)
    default = parse_limit(None)
    in_force = (
        f"{format_bytes(default.resolve(HOST.free()))}, which is {default.share:.0%} of what is free under {source}"
    )
    return [("limit", in_force), *(("free", f"{format_bytes(size)} under {name}") for name, size in headrooms.items())]


def _products(devices: list[str]) -> Rows:
    """Put each kernel product through the trial that a fit would, in a child of its own."""
    cards = [name for name in devices if name.startswith("cuda")]
    rows = []
    for name, package, places, remedy in (
        ("Triton", "triton", cards, "it comes with CUDA builds of torch on Linux"),
        ("KeOps", "pykeops", cards or ["cpu"], "it is optional: pip install 'safefit[keops]'"),
        ("Numba", "numba", ["cpu"], "pip install numba"),
    ):
        if find_spec(package) is None:
            rows.append((name, f"not installed; {remedy}"))
        elif not places:
            rows.append((name, "not used, as there is no CUDA device"))
        elif name == "KeOps" and not shutil.which((os.environ.get("CXX") or "g++").split()[0]):
            rows.append((name, "does not work: no C++ compiler was found. Install g++, or set CXX"))
        else:
            rows += _probed(functools.partial(_try_product, name, places), name)
    return rows


def _probed(probe: Callable[[], Rows], label: str) -> Rows:
    """In a child, because a broken driver or compiler may crash or hang whatever touches it."""
    try:
        return isolated(_quietly, probe, timeout=_PROBE_SECONDS)
    except Exception as error:
        return [(label, f"does not work: {type(error).__name__}: {error}")]


def _quietly(probe: Callable[[], Rows]) -> Rows:
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return probe()


def _devices() -> Rows:
    from safefit._torch.accelerator import described_accelerators

    return described_accelerators()


def _try_product(name: str, devices: list[str]) -> Rows:
    import torch

    from safefit._gp.kernels.products.check import Trial, failure
    from safefit._gp.kernels.products.select import PRODUCTS

    product = next(each for each in PRODUCTS if each.name == name)
    # On the CPU no fit uses a compiled gradient, and KeOps would take as long again to make one.
    reasons = {each: failure(product, Trial(torch.device(each), with_gradient=each != "cpu")) for each in devices}
    return [(name, f"does not work on {each}: {why}" if why else f"works on {each}") for each, why in reasons.items()]


def _version_of(name: str) -> str | None:
    for distribution in (name, f"{name}-cpu"):
        try:
            return metadata.version(distribution)
        except metadata.PackageNotFoundError:
            continue
    return None
