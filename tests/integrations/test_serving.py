"""The recipes of docs/serving.md, and plain pickles in an environment that has no safefit."""

import pickle
import subprocess
import sys
from importlib.metadata import version

import numpy as np
import xgboost

import safefit
from tests.support.served import served_models
from tests.support.tools import examples_in, python

PLAIN, MLFLOW, ONNX = examples_in("docs/serving.md")
OFFLINE = {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true", "ORT_DISABLE_TELEMETRY": "1"}

SERVER = """
import importlib.util, pickle
assert importlib.util.find_spec("safefit") is None
with open("plain.pickle", "rb") as file:
    predictions = {name: model.predict_proba(X) for name, (model, X) in pickle.load(file).items()}
with open("predictions.pickle", "wb") as file:
    pickle.dump(predictions, file)
try:
    with open("ours.pickle", "rb") as file:
        pickle.load(file)
except ModuleNotFoundError as error:
    print(error.name)
"""


def test_plain_pickles_predict_the_same_without_safefit(tmp_path):
    models, server = served_models(tmp_path), tmp_path / "server" / "bin" / "python"
    (tmp_path / "plain.pickle").write_bytes(pickle.dumps(safefit.to_cpu(models, plain=True)))
    (tmp_path / "ours.pickle").write_bytes(pickle.dumps(models))
    # The build for the CPU is a fraction of the size, and only Linux has two.
    pins = [f"xgboost{'-cpu' * (sys.platform == 'linux')}=={xgboost.__version__}"]
    pins += [f"{name}=={version(name)}" for name in ("numpy", "pandas", "pyarrow", "scikit-learn", "scipy")]
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "server"], check=True)
    subprocess.run(
        [sys.executable, "-m", "pip", "--python", server, "install", "-q", "--no-compile", *pins], check=True
    )

    done = subprocess.run([server, "-I", "-c", SERVER], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.split() == ["safefit"], done.stderr
    predictions = pickle.loads((tmp_path / "predictions.pickle").read_bytes())
    for name, (model, X) in models.items():
        np.testing.assert_array_equal(predictions[name], model.predict_proba(X), name)


def test_mlflow_serves_the_model_and_does_not_require_safefit(tmp_path):
    check = "print((probabilities == model.predict_proba(X)).all())"
    assert python(PLAIN + MLFLOW + check, cwd=tmp_path, **OFFLINE).splitlines()[-1] == "True"
    requirements = (tmp_path / "served" / "requirements.txt").read_text()
    assert "xgboost" in requirements
    assert "safefit" not in requirements


def test_onnx_gives_the_models_probabilities(tmp_path):
    check = "print(abs(probabilities - trees.predict_proba(X)).max(), (labels == trees.predict(X)).all())"
    error, is_same = python(PLAIN + ONNX + check, cwd=tmp_path, **OFFLINE).split()[-2:]
    assert float(error) < 1e-5
    assert is_same == "True"
