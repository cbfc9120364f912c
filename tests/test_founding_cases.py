"""The five reports that safefit was built for, scaled down. The million-point case is in tensors/test_solves.py."""

import math

import botorch
import pytest
import torch
from botorch.models import SingleTaskVariationalGP
from gpytorch.mlls import VariationalELBO
from torch.utils.data import DataLoader, TensorDataset

import safefit
from safefit._core.memory.sizes import MIB
from tests.support.tools import allocated, live_graphs, python


def loader_case(n, inducing, batch_size, device="cpu"):
    torch.manual_seed(0)
    X = torch.linspace(0, 1, n).unsqueeze(-1)
    Y = torch.sin(4 * math.pi * X + 0.2 * torch.randn_like(X))
    points = X[torch.randint(n, (inducing,))]
    model = SingleTaskVariationalGP(X[:10].to(device), Y[:10].to(device), inducing_points=points.to(device))
    loader = DataLoader(TensorDataset(X, Y), batch_size=batch_size, shuffle=True)
    return model, VariationalELBO(model.likelihood, model.model, n), loader


def held_out_rmse(model):
    X = torch.rand(1000, 1)
    Y = torch.sin(4 * math.pi * X + 0.2 * torch.randn_like(X))
    return (model.posterior(X).mean - Y).square().mean().sqrt().item()


@pytest.mark.filterwarnings("ignore")
def test_the_loader_case_learns():
    model, mll, loader = loader_case(10_000, 64, 512)
    safefit.fit_gpytorch_mll(mll, data_loader=loader)
    assert held_out_rmse(model) <= 0.16

    control, mll, loader = loader_case(10_000, 64, 512)
    botorch.fit_gpytorch_mll(mll, data_loader=loader, optimizer_kwargs={"step_limit": 100})
    assert held_out_rmse(control) > 0.6


@pytest.mark.filterwarnings("ignore")
def test_the_loader_case_does_not_grow(device):
    model, mll, loader = loader_case(512, 16, 64, device)
    losses, held = [], []
    settings = {
        "step_limit": 8,
        "stopping_criterion": lambda loss: losses.append(loss),
        "callback": lambda *_: held.append(allocated(device, collect=True)),
    }
    safefit.fit_gpytorch_mll(mll, data_loader=loader, optimizer_kwargs=settings)
    assert held[-1] - held[3] <= 4 * 512  # The four scalars that the rule kept, in CUDA's smallest blocks.

    graphs = live_graphs()
    mll.train()
    for x, y in loader:
        (loss := -mll(model.model(x.to(device)), y[:, 0].to(device))).backward()
        losses.append(loss)
    safefit.release(model)
    assert [loss.grad_fn is None for loss in losses] == [True] * 8 + [False] * 8
    assert live_graphs() >= graphs + 8


def test_the_factorisation_loop_does_not_grow(device):
    M = torch.rand(60, 60).to(device)
    W, H = (torch.rand(shape).to(device).requires_grad_() for shape in [(60, 5), (5, 60)])
    losses, held = [], []

    def closure():
        W.grad = H.grad = None
        loss = (M - W @ H).square().sum() + W.norm() + H.norm()
        loss.backward(retain_graph=True)
        held.append(allocated(device))
        return loss, [W.grad, H.grad]

    safefit.torch_minimize(
        closure, {"W": W, "H": H}, optimizer=torch.optim.RMSprop, step_limit=20, stopping_criterion=losses.append
    )
    assert losses[-1] < losses[0] / 2
    assert held[-1] - held[-11] <= 10 * 512

    losses += [closure()[0] for _ in range(11)]
    assert held[-1] - held[-11] > 10 * M.nbytes


@pytest.mark.parametrize(
    ("kind", "models", "rows"), [("XGBRegressor", 5, 400_000), ("XGBClassifier", 40, 50_000)], ids=["folds", "search"]
)
def test_kept_boosters_hold_no_training_buffers(kind, models, rows):
    code = f"""
        import numpy as np, psutil, safefit, xgboost

        X = np.random.default_rng(0).normal(size=({rows}, 6))
        y = X[:, 0] > X[:, 1]

        def by_safefit():
            return safefit.{kind}(n_estimators=2, max_depth=5, n_jobs=1).fit(X, y)

        def by_hand():
            table = xgboost.QuantileDMatrix(X, y, nthread=1)
            booster = xgboost.Booster({{"max_depth": 5, "nthread": 1}}, [table])
            booster.update(table, 0)
            return booster

        for fit in (by_safefit, by_hand):
            fit()
            safefit.release()
            start = psutil.Process().memory_info().rss
            kept = [fit() for _ in range({models})]
            if fit is by_hand:
                safefit.release()
            print(psutil.Process().memory_info().rss - start)
    """
    ours, control = map(int, python(code).split())
    assert ours < 8 * MIB
    assert control > 24 * MIB
