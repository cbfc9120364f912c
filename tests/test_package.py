import re
import subprocess
import sys
import zipfile

import pytest

import safefit
from tests.support.tools import ROOT, python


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


@pytest.mark.parametrize("page", ["README.md", "docs/api.md"])
def test_the_examples_run(page):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert "safefit report" in python("\n".join(examples))
