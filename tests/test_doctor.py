import torch

from safefit._cli import doctor as _doctor
from safefit._gp.kernels.products import check
from safefit._gp.kernels.products.numba import NumbaProduct
from tests.support.tools import python


def test_it_names_versions_the_limit_and_why_keops_fails():
    code = """
        import resource, runpy, sys
        resource.setrlimit(resource.RLIMIT_AS, (2**33, 2**33))
        from safefit._core.memory import host
        host.psutil.virtual_memory = lambda: type("Memory", (), {"available": 2**40})
        host.cgroup_headroom = lambda: []
        sys.argv[1:] = ["doctor"]
        runpy.run_module("safefit", run_name="__main__")
    """
    printed = python(code, CXX="no-such-compiler")
    assert torch.__version__.partition("+")[0] in printed
    assert "80% of what is free under RLIMIT_AS" in printed
    assert "no C++ compiler" in printed or "not installed; it is optional" in printed


def test_it_says_why_a_product_does_not_work(monkeypatch):
    monkeypatch.setattr(check, "_verdicts", {})
    monkeypatch.setattr(_doctor, "_probed", lambda probe, label: probe())
    monkeypatch.setattr(_doctor, "find_spec", lambda package: None if package == "pykeops" else package)
    monkeypatch.setattr(NumbaProduct, "matmul", lambda self, tiles, vectors: vectors)
    rows = dict(_doctor._products(["gpu"]))
    assert rows["Triton"] == "not used, as there is no CUDA device"
    assert rows["KeOps"].startswith("not installed")
    assert rows["Numba"].startswith("does not work on cpu: its product was off")
    assert dict(_doctor._products(["cuda:99"]))["Triton"].startswith("does not work on cuda:99: ")


def test_faults_follow_the_versions():
    def listed(**versions):
        return "\n".join(text for _, text in _doctor.faults_in(versions))

    assert "cannot page" in listed(xgboost="2.1.4")
    assert "cannot page" not in listed(xgboost="3.0.0")
    assert "not checked" not in listed(botorch="0.18.1", torch="2.13.0+cpu")
    assert "not checked after 3.2.0" in listed(xgboost="3.10.0")
    assert listed(xgboost=None) == ""
