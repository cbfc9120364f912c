"""Memory growth over long loops, and whether the loader case learns."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from benchmarks.harness import Rows, fresh, measured, settled
from benchmarks.problems import fitter, loader_case, loader_case_rmse


def rows() -> Rows:
    yield from learning()
    yield from growth()


def learning() -> Rows:
    yield "Loader case, 128 inducing points", fresh(_loader_error, "botorch"), fresh(_loader_error, "safefit")


def growth() -> Rows:
    for job, function in (
        ("Loader case: growth over 2,000 steps (upstream: 250)", _loader_growth),
        ("Factorisation loop, 800 × 800 at rank 100: growth over 5,000 steps", _factorisation_growth),
    ):
        yield job, fresh(function, "botorch"), fresh(function, "safefit")
    by_hand, by_steps = fresh(_loop_growth, False), fresh(_loop_growth, True)
    yield "Loader case, in a loop that keeps its losses: growth over 2,000 steps (by hand: 250)", by_hand, by_steps


def _loader_error(library: str) -> str:
    model, mll, loader = loader_case(128)
    fit = fitter(library)
    with measured() as cost:
        fit(mll, data_loader=loader)
    return f"RMSE {loader_case_rmse(model):.3f}, {cost}"


def _growth(steps: int, run: Callable[[Callable[[int], None]], Any]) -> str:
    """The slope of 20 readings, taken after the first fifth of the steps."""
    readings = []

    def after(step: int) -> None:
        if step % (steps // 25) == 0 and step > steps // 5:
            readings.append((step, settled()))

    run(after)
    return f"{np.polyfit(*zip(*readings, strict=True), 1)[0] / 1024:.2f} KiB a step"


def _loader_growth(library: str) -> str:
    _, mll, loader = loader_case(128)
    steps = 2000 if library == "safefit" else 250

    def run(after: Callable[[int], None]) -> None:
        settings = {"step_limit": steps, "stopping_criterion": None, "callback": lambda _, result: after(result.step)}
        fitter(library)(mll, data_loader=loader, optimizer_kwargs=settings)

    return _growth(steps, run)


def _loop_growth(safe: bool) -> str:
    from safefit import train_steps

    model, mll, loader = loader_case(128)
    optimizer, losses = torch.optim.Adam(mll.parameters(), lr=0.01), []

    def by_steps(after: Callable[[int], None]) -> None:
        for step in train_steps(mll, optimizer, 2000, loader):
            losses.append(step.loss)
            after(len(losses))

    def by_hand(after: Callable[[int], None]) -> None:
        while len(losses) < 250:
            for x, y in loader:
                optimizer.zero_grad()
                (loss := -mll(model.model(x), y[:, 0])).backward()
                optimizer.step()
                model.likelihood.raw_noise.data.clamp_(min=1e-4)
                model.model.covar_module.raw_lengthscale.data.clamp_(min=0.025)
                losses.append(loss)
                after(len(losses))

    return _growth(2000, by_steps) if safe else _growth(250, by_hand)


def _factorisation_growth(library: str) -> str:
    from botorch.optim import core

    import safefit

    minimize = (safefit if library == "safefit" else core).torch_minimize
    torch.manual_seed(0)
    M = torch.rand(800, 800)
    W, H = torch.rand(800, 100, requires_grad=True), torch.rand(100, 800, requires_grad=True)

    def closure() -> Any:
        W.grad = H.grad = None
        loss = (M - W @ H).square().sum() + W.norm() + H.norm()
        loss.backward()
        return loss, [W.grad, H.grad]

    def run(after: Callable[[int], None]) -> None:
        parameters, optimizer = {"W": W, "H": H}, torch.optim.RMSprop([W, H])
        minimize(closure, parameters, None, lambda _, result: after(result.step), optimizer, step_limit=5000)

    return _growth(5000, run)
