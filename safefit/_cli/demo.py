"""Three fits on real data, written as a user would write them."""

import torch
from botorch.models import SingleTaskGP, SingleTaskVariationalGP
from botorch.models.transforms import Normalize
from gpytorch.likelihoods import BernoulliLikelihood
from gpytorch.mlls import ExactMarginalLogLikelihood, VariationalELBO
from sklearn import datasets
from sklearn.metrics import accuracy_score, r2_score
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import minmax_scale
from torch.utils.data import DataLoader, TensorDataset

import safefit
from safefit._core.memory.sizes import format_bytes

_ROW = "{:<16}{:<28}{:<16}{:>8}{:>12}{:>12}"


def run_demo() -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    print(f"Fitting on {device}, predicting on the CPU. Scores are on a held-out quarter of the rows.\n")
    print(_ROW.format("model", "data", "score", "time", "peak", "kept"))
    for fit in (_exact_gp, _variational_gp, _classifier):
        name, data, score, model = fit(device)
        made = safefit.report(model)
        memory = format_bytes(made.peak_bytes), format_bytes(made.kept_bytes)
        print(_ROW.format(name, data, score, f"{made.seconds:.1f} s", *memory), flush=True)
    print("\nKept memory includes the code and thread pools that a library loads on first use.")


def _exact_gp(device: str) -> tuple[str, str, str, object]:
    X, X_test, y, y_test = map(torch.tensor, train_test_split(*datasets.load_diabetes(return_X_y=True), random_state=0))
    model = SingleTaskGP(X.to(device), y[:, None].to(device), input_transform=Normalize(X.size(1)))
    fitted = safefit.fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model)).model
    score = r2_score(y_test.numpy(), fitted.posterior(X_test).mean.detach().numpy())
    return "exact GP", f"diabetes, {len(X):,} rows", f"R² {score:.3f}", fitted


def _variational_gp(device: str) -> tuple[str, str, str, object]:
    """Tell malignant tumours from benign ones, in minibatches."""
    inputs, labels = datasets.load_breast_cancer(return_X_y=True)
    X, X_test, y, y_test = map(
        torch.tensor, train_test_split(minmax_scale(inputs), labels.astype(float), random_state=0)
    )
    model = SingleTaskVariationalGP(X.to(device), likelihood=BernoulliLikelihood(), inducing_points=X[:64].to(device))
    mll = VariationalELBO(model.likelihood, model.model, num_data=len(X))
    safefit.fit_gpytorch_mll(mll, data_loader=DataLoader(TensorDataset(X, y), batch_size=64, shuffle=True))
    score = accuracy_score(y_test.numpy(), (safefit.to_cpu(model).posterior(X_test).mean > 0).numpy())
    return "variational GP", f"breast cancer, {len(X):,} rows", f"accuracy {score:.3f}", model


def _classifier(device: str) -> tuple[str, str, str, object]:
    X, X_test, y, y_test = train_test_split(*datasets.load_digits(return_X_y=True), random_state=0)
    model = safefit.XGBClassifier(device=device).fit(X, y)
    score = accuracy_score(y_test, model.predict(X_test))
    return "XGBClassifier", f"digits, {len(X):,} rows", f"accuracy {score:.3f}", model
