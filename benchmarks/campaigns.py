"""Whole campaigns on Hartmann's function in 6 dimensions: the same program, without and with `install`.

Each has 50 rounds of one point from 100 random rows, for 5 seeds.
The part `ax` needs tests/integrations/requirements.txt.
"""

import importlib.util
import logging
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from botorch import fit_gpytorch_mll
from botorch.acquisition import qLogExpectedImprovement
from botorch.models import SingleTaskGP
from botorch.optim import optimize_acqf
from botorch.test_functions import Hartmann
from gpytorch.mlls import ExactMarginalLogLikelihood

import safefit
from benchmarks.harness import MIB, Rows, fresh, resident

ROUNDS, SEEDS, FIRST_ROWS = 50, 5, 100
_HARTMANN = Hartmann(negate=True)
# From the first rows, it yields the value that each round finds.
Loop = Callable[[torch.Tensor], Iterator[float]]


class Outcome(NamedTuple):
    seconds: float
    bests: list[float]
    growth: float

    def __str__(self) -> str:
        best = f"best {np.mean(self.bests):.3f} ± {np.std(self.bests):.3f}"
        return f"{self.seconds:.3g} s, {best}, grows by {self.growth / MIB:.2f} MiB a round"


def rows() -> Rows:
    yield from plain()
    if importlib.util.find_spec("ax"):
        yield from ax()


def plain(rounds: int = ROUNDS, seeds: int = SEEDS) -> Rows:
    yield _row("A BoTorch loop with qLogEI", _botorch_loop, rounds, seeds)


def ax(rounds: int = ROUNDS, seeds: int = SEEDS) -> Rows:
    yield _row("Ax with qLogNEI", _ax_loop, rounds, seeds)


def _row(name: str, loop: Loop, rounds: int, seeds: int) -> tuple[str, str, str]:
    theirs, ours = (fresh(_campaigns, loop, is_installed, rounds, seeds) for is_installed in (False, True))
    job = f"{name}: {rounds} rounds from {FIRST_ROWS} rows, mean of {seeds} seeds"
    return job, str(theirs), f"{ours}: {theirs.seconds / ours.seconds:.1f} times as fast"


def _campaigns(loop: Loop, is_installed: bool, rounds: int, seeds: int) -> Outcome:
    """The growth is the mean slope of resident memory after the first fifth of the rounds, with no collection."""
    if is_installed:
        safefit.install()
    next(loop(torch.rand(10, 6, dtype=torch.float64)))  # Imports are no part of a campaign.
    started, bests, slopes = time.perf_counter(), [], []
    for seed in range(seeds):
        torch.manual_seed(seed)
        found = loop(X := torch.rand(FIRST_ROWS, 6, dtype=torch.float64))
        values, readings = zip(*((next(found), resident()) for _ in range(rounds)), strict=True)
        bests.append(max(*values, float(_HARTMANN(X).max())))
        slopes.append(np.polyfit(range(rounds // 5, rounds), readings[rounds // 5 :], 1)[0])
    return Outcome((time.perf_counter() - started) / seeds, bests, float(np.mean(slopes)))


def _botorch_loop(X: torch.Tensor) -> Iterator[float]:
    Y = _HARTMANN(X).unsqueeze(-1)
    while True:
        model = SingleTaskGP(X, Y)
        fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
        function = qLogExpectedImprovement(model, Y.max())
        point, _ = optimize_acqf(function, _HARTMANN.bounds.to(X), q=1, num_restarts=10, raw_samples=512)
        X, Y = torch.cat([X, point]), torch.cat([Y, _HARTMANN(point).unsqueeze(-1)])
        yield float(Y[-1])


def _ax_loop(X: torch.Tensor) -> Iterator[float]:
    from ax import Client, RangeParameterConfig
    from ax.adapter.registry import Generators
    from ax.generation_strategy.generation_strategy import GenerationNode, GenerationStrategy
    from ax.generation_strategy.generator_spec import GeneratorSpec

    logging.disable(logging.INFO)
    names, client = [f"x{index}" for index in range(6)], Client()
    client.configure_experiment([RangeParameterConfig(name, (0.0, 1.0), "float") for name in names])
    client.configure_optimization(objective="value")
    # Ax's defaults are 20 restarts from 1,024 points.
    options = {"model_gen_options": {"optimizer_kwargs": {"num_restarts": 5, "raw_samples": 256}}}
    node = GenerationNode("BoTorch", [GeneratorSpec(Generators.BOTORCH_MODULAR, generator_gen_kwargs=options)])
    client.set_generation_strategy(GenerationStrategy(nodes=[node]))
    for row in X:
        index = client.attach_trial(dict(zip(names, row.tolist(), strict=True)))
        client.complete_trial(index, {"value": float(_HARTMANN(row))})
    while True:
        ((index, point),) = client.get_next_trials(max_trials=1).items()
        value = float(_HARTMANN(torch.tensor([point[name] for name in names], dtype=X.dtype)))
        client.complete_trial(index, {"value": value})
        yield value
