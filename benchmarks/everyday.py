"""Whole calls of `fit_gpytorch_mll` at everyday sizes, with its defaults: time, loss and held-out NLL."""

import statistics
import time
from typing import Any, NamedTuple

import torch

from benchmarks.everyday_problems import FAMILIES, SPECS, Data, Spec, data_of, mll_of, with_labels
from benchmarks.harness import Rows, fresh, fresh_process
from benchmarks.problems import fitter

_CLEARLY = 1e-3  # Nats a row.
# Upstream takes up to 20 s over one of these, so they get every fourth of the smaller problems, each its own quarter.
_OTHERS = FAMILIES[2:]
_SMALLER = [spec for spec in SPECS if spec.rows <= 100 and spec.columns <= 20]
_FIRST_CALLS = 2


class Result(NamedTuple):
    seconds: float
    loss: float
    held_out: float


def rows() -> Rows:
    yield from single_task()
    yield from others()
    yield from first_call()


def single_task() -> Rows:
    yield from _compare(dict.fromkeys(FAMILIES[:2], SPECS), repeats=2)


def others() -> Rows:
    yield from _compare({family: _SMALLER[index % 4 :: 4] for index, family in enumerate(_OTHERS)})


def first_call() -> Rows:
    runs = ([fresh(_first_call, library) for _ in range(_FIRST_CALLS)] for library in ("botorch", "safefit"))
    theirs, ours = ("{1:.2f} s, after {0:.2f} s to load the function".format(*min(each, key=sum)) for each in runs)
    yield "The first fit in a fresh process, 30 rows", theirs, ours


def _compare(problems: dict[str, list[Spec]], repeats: int = 1) -> Rows:
    # The two processes take turns, so that a change in the machine's speed falls on both.
    with fresh_process() as first, fresh_process() as second:
        turns = ((first, "botorch"), (second, "safefit"))
        for call, library in turns:
            call(_first_call, library)
        for family, specs in problems.items():
            pairs = [[call(_fastest, repeats, library, family, spec) for call, library in turns] for spec in specs]
            yield _summary(family, *zip(*pairs, strict=True))


def _summary(family: str, theirs: tuple[Result, ...], ours: tuple[Result, ...]) -> tuple[str, str, str]:
    def typical(results: tuple[Result, ...]) -> str:
        milliseconds = 1000 * statistics.geometric_mean(each.seconds for each in results)
        return f"{milliseconds:,.1f} ms, held-out NLL {statistics.fmean(each.held_out for each in results):.3f}"

    speeds = [a.seconds / b.seconds for a, b in zip(theirs, ours, strict=True)]
    excess = [b.loss - a.loss for a, b in zip(theirs, ours, strict=True)]
    speed = f"{statistics.geometric_mean(speeds):.1f} times as fast (at least {min(speeds):.1f})"
    optima = f"loss better in {sum(e < -_CLEARLY for e in excess)}, worse in {sum(e > _CLEARLY for e in excess)}"
    return f"Everyday fits, {family}: {len(ours)} problems", typical(theirs), f"{typical(ours)}: {speed}; {optima}"


def _first_call(library: str) -> tuple[float, float]:
    mll = mll_of("default", data_of(Spec("Hartmann", 30, 3, 0.05)))
    started = time.perf_counter()
    fit, loaded = fitter(library), time.perf_counter()
    fit(mll)
    return loaded - started, time.perf_counter() - loaded


def _fastest(repeats: int, library: str, family: str, spec: Spec) -> Result:
    """Each fit is of a new model. During the first, the other process's threads may still be spinning."""
    return min(_fit(library, family, spec) for _ in range(repeats))


def _fit(library: str, family: str, spec: Spec) -> Result:
    data = with_labels(family, data_of(spec))
    mll, fit = mll_of(family, data), fitter(library)
    started = time.perf_counter()
    fit(mll)
    seconds = time.perf_counter() - started
    held_out, model = _held_out_nll(mll.model, data), mll.train().model
    loss = -mll(model(*model.train_inputs), model.train_targets, model.transform_inputs(*model.train_inputs))
    return Result(seconds, loss.item(), held_out)


def _held_out_nll(model: Any, data: Data) -> float:
    """In units of the training targets' spread."""
    with torch.no_grad():
        posterior, spread = model.posterior(data.held_X, observation_noise=True), data.Y.std()
    predicted = torch.distributions.Normal(posterior.mean / spread, posterior.variance.sqrt() / spread)
    return -predicted.log_prob(data.held_Y / spread).mean().item()
