import ast
import importlib
import os
import pathlib
import pkgutil
import re
import socket
import subprocess
import sys
import zipfile

import pytest

import safefit
from tests.support.tools import ROOT, examples_in, python
from tests.support.versions import has


def test_importing_loads_no_framework_and_boosting_loads_no_torch():
    code = """
        import sys, safefit
        loaded = lambda: sorted({"torch", "gpytorch", "botorch", "xgboost", "sklearn", "numba"} & set(sys.modules))
        print(loaded())
        model = safefit.XGBClassifier(n_estimators=1).fit([[0], [1]], [0, 1])
        with safefit.scope():
            safefit.release(safefit.to_cpu(model))
        print(loaded())
    """
    assert python(code).splitlines() == ["[]", "['sklearn', 'xgboost']"]


def test_every_public_name_loads_and_is_documented():
    manual = (ROOT / "docs/api.md").read_text()
    for name in safefit.__all__:
        assert getattr(safefit, name).__doc__
        assert name in manual


def test_the_demo_runs_from_a_wheel_outside_the_checkout(tmp_path):
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT]
    subprocess.run(build, check=True, capture_output=True)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path)
    assert (tmp_path / "safefit/py.typed").exists()

    code = """
        import runpy, sys, safefit
        print(safefit.__file__)
        sys.argv[1:] = ["demo"]
        runpy.run_module("safefit", run_name="__main__")
    """
    printed = python(code, cwd=tmp_path)

    assert printed.startswith(str(tmp_path))
    exact, variational, boosted = map(float, re.findall(r"(?:R²|accuracy) (\d\.\d+)", printed))
    assert exact > 0.3
    assert min(variational, boosted) > 0.9


def test_the_examples_run(tmp_path):
    """In one process, which saves importing the frameworks for each page. The integrations have their own tests."""
    pages = ["README.md", *(f"docs/{path.name}" for path in sorted((ROOT / "docs").glob("*.md")))]
    scripts = {page: "\n".join(examples_in(page)) for page in pages if not re.search("integrations|serving", page)}
    cluster_script = examples_in("docs/clusters.md")[-1]
    scripts["docs/clusters.md"] = scripts["docs/clusters.md"].removesuffix(cluster_script) * has(xgboost="3.0")
    code = f"for page, script in {scripts!r}.items(): exec(compile(script, page, 'exec'), {{'__name__': '__main__'}})"
    printed = python(code, cwd=tmp_path)
    assert printed.count("safefit report") >= 3


def test_the_torchrun_example_runs(tmp_path):
    (tmp_path / "train.py").write_text(examples_in("docs/clusters.md")[-1])
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}", "train.py"]
    printed = python(f"from torch.distributed.run import main; main({launch})", cwd=tmp_path, CUDA_VISIBLE_DEVICES="")
    assert "optimal for all 4,000 rows" in printed


def test_the_troubleshooting_page_quotes_real_messages():
    source = " ".join(
        node.value
        for path in (ROOT / "safefit").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    )
    own = (ROOT / "docs/troubleshooting.md").read_text().partition("## From upstream")[0]
    quoted = [part.strip() for text in re.findall(r"^\| `(.*?)` \|", own, re.MULTILINE) for part in text.split("…")]
    assert len(quoted) > 20
    assert [part for part in quoted if part not in source] == []


@pytest.mark.parametrize("platform", ["darwin", "win32"])
def test_nothing_needs_proc_glibc_or_resource(platform, monkeypatch, tmp_path):
    """safefit's modules are loaded afresh under the pretence, beside the libraries that are loaded already."""
    names = [module.name for module in pkgutil.walk_packages(safefit.__path__, "safefit.")]
    for name in names:
        importlib.import_module(name)
    for name in ["safefit", *names]:
        monkeypatch.delitem(sys.modules, name)
    for name in ("resource", "fcntl"):
        monkeypatch.setitem(sys.modules, name, None)
    open_path = pathlib.Path.open

    def without_proc(path, *args, **kwargs):
        return open_path(tmp_path / "missing" if path.parts[1:2] in [("proc",), ("sys",)] else path, *args, **kwargs)

    monkeypatch.setattr(pathlib.Path, "open", without_proc)
    monkeypatch.setattr(sys, "platform", platform)
    monkeypatch.delattr(os, "register_at_fork")
    for name in names:
        importlib.import_module(name)
    fresh = sys.modules["safefit"]
    model = fresh.XGBRegressor(n_estimators=2).fit([[0], [1]], [0, 1], checkpoint=tmp_path / "fit.ckpt")
    assert fresh is not safefit
    assert fresh.report(model).limit_bytes > 0
    assert sys.modules["safefit._core.memory.host"]._malloc_trim() is None
