"""The GP jobs: training steps, default fits, predictions and acquisition, for every kind of model."""

import dataclasses
import random
import re
from collections.abc import Callable
from typing import Any

import botorch
import numpy as np
import threadpoolctl
import torch
from botorch import acquisition
from botorch.acquisition import multi_objective, objective
from botorch.sampling.get_sampler import get_sampler
from torch import Tensor

import safefit
from benchmarks.budgets import exact_models, kernels, variational_models
from benchmarks.budgets.job import Job, draw_limit, log_uniform
from benchmarks.budgets.shapes import Built, Shape
from benchmarks.harness import MIB

BOTORCH = exact_models.BOTORCH | variational_models.BOTORCH
KINDS = BOTORCH | exact_models.PLAIN | variational_models.PLAIN
# Relative to the largest entry of the answer: for the same computation, an iterative one, and a sampled one.
_ROUNDING, _ITERATIVE, _SAMPLED = {torch.float64: 1e-5, torch.float32: 0.02}, 0.1, 0.25
# What these models compute depends on random draws, or on a solve that upstream stops early.
_SAMPLING = ("deep", "softmax", "higher order", "latent kronecker")
_UPSTREAM_ROWS = 1000  # It predicts so many at a time, as anybody would who has read of its memory.


@dataclasses.dataclass(frozen=True, kw_only=True)
class _GP(Job):
    kind: str
    shape: Shape

    def prepare(self, ours: bool) -> Any:
        torch.manual_seed(0)
        built = KINDS[self.kind].build(self.shape, *self.shape.data())
        if built.batch:  # The first call draws q(u) at random. At its start, every prediction would be the prior's.
            with torch.no_grad():
                built.mll(_latent(built)(built.batch[0][:4]), built.batch[1][:4])
                for name, parameter in built.mll.named_parameters():
                    parameter.add_(0.5 * torch.randn_like(parameter) if name.endswith("variational_mean") else 0)
        return built

    def mismatch(self, ours: Any, theirs: Any, is_approximate: bool) -> str:
        allowed = _SAMPLED if self.kind in _SAMPLING else _ITERATIVE if is_approximate else _ROUNDING[self.shape.dtype]
        for name, expected in theirs.items():
            if ours[name].shape != expected.shape:
                return f"the {name} has the shape {ours[name].shape}, not {expected.shape}"
            error = np.abs(ours[name] - expected).max() / max(np.abs(expected).max(), 0.01)
            if not error <= allowed:
                return f"the {name} is off by {error:.2g}"
        return ""

    def remedied(self, error: safefit.MemoryBudgetError) -> list[Job]:
        jobs = super().remedied(error)
        if fewer := re.search(r"at most ([\d,]+) inducing points", error.remedy):
            shape = dataclasses.replace(self.shape, inducing=int(fewer[1].replace(",", "")))
            jobs.append(dataclasses.replace(self, shape=shape))
        return jobs


def _latent(built: Built) -> Any:
    return built.network or built.mll.model


def _loss(built: Built) -> Tensor:
    model = _latent(built)
    if built.batch:
        return -built.mll(model(built.batch[0]), built.batch[1])
    if hasattr(model, "posterior"):
        closure = botorch.optim.closures.get_loss_closure(built.mll)
        return closure().sum()
    return -built.mll(model(*model.train_inputs), model.train_targets).sum()


@dataclasses.dataclass(frozen=True, kw_only=True)
class Step(_GP):
    """One training step, with a step size of zero: its loss and its gradient."""

    def prepare(self, ours: bool) -> Any:
        built = super().prepare(ours)
        parameters, sums = list(torch.nn.ModuleList([built.mll, _latent(built)]).train().parameters()), []

        def keep_gradient(*_: object) -> None:
            sums.extend(
                part.sum().item()
                for each in parameters
                if each.grad is not None
                for part in each.grad.flatten().chunk(50)
            )

        optimizer = torch.optim.SGD(parameters, lr=0)
        optimizer.register_step_pre_hook(keep_gradient)
        return built, optimizer, sums

    def upstream(self, prepared: Any) -> float:
        built, optimizer, _ = prepared
        (loss := _loss(built)).backward()
        optimizer.step()
        return loss.item()

    def safefit(self, prepared: Any) -> float:
        built, optimizer, _ = prepared
        (step,) = safefit.train_steps(
            built.mll, optimizer, 1, built.batch and [built.batch], self.limit, model=built.network
        )
        return step.loss

    def answer(self, prepared: Any, result: float) -> Any:
        is_sampled = self.kind in ("deep", "softmax")
        return {"loss": np.array(result)} | ({} if is_sampled else {"gradient": np.array(prepared[2])})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Fit(_GP):
    """The default fit, which must end no worse than BoTorch's."""

    def upstream(self, built: Built) -> None:
        botorch.fit_gpytorch_mll(built.mll)

    def safefit(self, built: Built) -> None:
        safefit.fit_gpytorch_mll(built.mll, memory_limit=self.limit)

    def answer(self, built: Built, result: None) -> float:
        built.mll.train()
        return _loss(built).item()

    def mismatch(self, ours: float, theirs: float, is_approximate: bool) -> str:
        allowed = (_ITERATIVE if is_approximate else 1e-3) * max(1, abs(theirs))
        return "" if ours <= theirs + allowed else f"it ends at {ours:.4f}, and upstream at {theirs:.4f}"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Predict(_GP):
    points: int

    def prepare(self, ours: bool) -> Any:
        built = super().prepare(ours)
        return built.model.eval(), built.points(self.points)

    @torch.no_grad()
    def upstream(self, prepared: Any) -> list[Tensor]:
        model, points = prepared
        call, means, variances = getattr(model, "posterior", model), [], []
        for part in zip(*(x.split(_UPSTREAM_ROWS // self.shape.outputs) for x in points), strict=True):
            output = call(*part)
            means.append(output.mean)
            variances.append(output.variance)
        axis = int(self.kind in ("deep", "sigma points", "ensemble saas", "dirichlet"))
        return [torch.cat(means, axis), torch.cat(variances, axis)]

    def safefit(self, prepared: Any) -> list[Tensor]:
        model, points = prepared
        result = safefit.predict(model, points if len(points) > 1 else points[0], memory_limit=self.limit)
        return [result.mean, result.variance]

    def answer(self, prepared: Any, result: list[Tensor]) -> Any:
        moments = zip(("mean", "variance"), result, strict=True)
        return {name: (moment.mean() if self.kind in _SAMPLING else moment).numpy() for name, moment in moments}

    def uncounted(self, result: list[Tensor]) -> int:
        return sum(moment.nbytes for moment in result)


def _sampler(model: Any, X: Tensor, samples: int) -> Any:
    sampler = get_sampler(model.posterior(X[:1]), torch.Size([samples]), seed=0)
    safefit.release(model)
    return sampler


def _first_output(model: Any) -> Any:
    return objective.GenericMCObjective(lambda samples, X=None: samples[..., 0]) if model.num_outputs > 1 else None


def _monte_carlo(kind: Any, *names: str) -> Callable[..., Any]:
    def make(model: Any, X: Tensor, sampler: Any) -> Any:
        given = {"best_f": 1.0, "beta": 2.0, "X_baseline": X, "prune_baseline": False, "cache_root": False}
        return kind(model, sampler=sampler, objective=_first_output(model), **{name: given[name] for name in names})

    return make


def _hypervolume(model: Any, X: Tensor, sampler: Any) -> Any:
    outcomes = multi_objective.IdentityMCMultiOutputObjective([0, 1])
    kind = multi_objective.logei.qLogNoisyExpectedHypervolumeImprovement
    return kind(model, [-2.0, -2.0], X[:8], sampler, outcomes, cache_root=False)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "qLogEI": _monte_carlo(acquisition.qLogExpectedImprovement, "best_f"),
    "qLogNEI": _monte_carlo(acquisition.qLogNoisyExpectedImprovement, "X_baseline", "prune_baseline", "cache_root"),
    "qUCB": _monte_carlo(acquisition.qUpperConfidenceBound, "beta"),
    "qSR": _monte_carlo(acquisition.qSimpleRegret),
    "qLogNEHVI": _hypervolume,
    "LogEI": lambda model, X, sampler: acquisition.LogExpectedImprovement(model, 1.0),
    "qKG": lambda model, X, sampler: acquisition.qKnowledgeGradient(model, 4, sampler=None),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Acquire(_GP):
    """A short search. The value that is returned must be the function's, and no worse than upstream's."""

    function: str
    q: int
    samples: int
    raw_samples: int

    def prepare(self, ours: bool) -> Any:
        built = super().prepare(ours)
        (X,) = built.points(20)
        function = _FUNCTIONS[self.function](built.model, X, _sampler(built.model.eval(), X, self.samples))
        safefit.release(built.model)
        bounds = torch.tensor([[0.0], [1.0]]).expand(-1, self.shape.columns).to(X)
        options: dict[str, Any] = {"maxiter": 3, "seed": 0}
        options |= {"raw_inner_samples": 32, "num_inner_restarts": 2} if self.function == "qKG" else {}
        fixed = {self.shape.columns - 1: 0.0} if self.kind in ("mixed", "multi-task", "contextual tasks") else None
        torch.manual_seed(0)
        search = {
            "q": self.q,
            "num_restarts": 4,
            "raw_samples": self.raw_samples,
            "retry_on_optimization_warning": False,
        }
        return {"acq_function": function, "bounds": bounds, "options": options, "fixed_features": fixed} | search

    def upstream(self, arguments: dict[str, Any]) -> Any:
        return botorch.optim.optimize_acqf(**arguments)

    def safefit(self, arguments: dict[str, Any]) -> Any:
        return safefit.optimize_acqf(**arguments, memory_limit=self.limit)

    @torch.no_grad()
    def answer(self, arguments: dict[str, Any], result: Any) -> tuple[float, float]:
        candidates, value = result
        is_repeatable = self.function != "qKG"  # Its value is at fantasy points too, which are not returned.
        return value.item(), (arguments["acq_function"](candidates[None]) if is_repeatable else value).item()

    def mismatch(self, ours: Any, theirs: Any, is_approximate: bool) -> str:
        (claimed, real), best = ours, theirs[1]
        if not abs(claimed - real) <= 1e-4 * max(1, abs(real)) + 2 * abs(theirs[0] - best):
            return f"it claims {claimed:.6g} for candidates that are worth {real:.6g}"
        return "" if real >= best - 0.02 * max(1, abs(best)) else f"it finds {real:.4g}, and upstream {best:.4g}"


def _draw_shape(rng: random.Random, name: str, scale: float) -> Shape:
    """Draw a long, a wide or a many-output shape, with at most `scale` of the rows that the kind allows."""
    kind = KINDS[name]
    kernel = rng.choice(list(kernels.EVERY)) if kind.kernels else ""
    widest = min(kind.columns, 5 if kernel in kernels.NARROW else kind.columns)
    columns = log_uniform(rng, 2, widest if rng.random() < 0.35 else min(widest, 12))
    outputs = log_uniform(rng, 2, kind.outputs) if kind.outputs > 1 else 1
    most = kind.size * scale / (outputs if kind.coupled else outputs**0.45) / (2 if kernel in kernels.NARROW else 1)
    inducing = log_uniform(rng, kind.inducing / 6, kind.inducing) if kind.inducing else 0
    return Shape(max(20, log_uniform(rng, most / 5, most)), columns, outputs, inducing, kernel)


def draw(rng: random.Random) -> Job:
    call, limit = rng.choices([Step, Fit, Predict, Acquire], [6, 2, 7, 5])[0], draw_limit(rng)
    names = [*KINDS, *["plain", "any kernel"] * 4]
    if call in (Fit, Acquire):  # Upstream cannot do these for the rest, or takes minutes.
        names = [name for name in names if name in BOTORCH and name not in _SAMPLING]
        names = [name for name in names if call is Acquire or name not in ("variational", "pairwise", "kronecker")]
    name = rng.choice(names)
    shape = _draw_shape(rng, name, {Fit: 0.15, Acquire: 0.8}.get(call, 1))
    if call is Fit:
        shape = dataclasses.replace(shape, columns=min(shape.columns, 6), outputs=min(shape.outputs, 3))
    needs_float64 = name == "pairwise" or shape.kernel == "orthogonal additive"
    if call in (Step, Predict) and not needs_float64 and rng.random() < 0.2:
        shape = dataclasses.replace(shape, dtype=torch.float32)
    if call is Predict:
        points = log_uniform(rng, 2, 300 if name in _SAMPLING else 4000 // shape.outputs)
        return Predict(limit=limit, kind=name, shape=shape, points=points)
    if call is not Acquire:
        return call(limit=limit, kind=name, shape=shape)
    further = ["qLogNEHVI"] * 3 if shape.outputs > 1 else ["LogEI"] + ["qKG"] * (name == "single task")
    function = rng.choice(["qLogEI", "qLogNEI", "qUCB", "qSR", *further])
    q = 1 if function == "LogEI" else log_uniform(rng, 1, 5 if function in ("qLogNEHVI", "qKG") else 8)
    raw_samples = max(8, log_uniform(rng, 16, 256) // (q * shape.outputs * (1 + shape.columns // 100)))
    shape = dataclasses.replace(shape, outputs=min(shape.outputs, 6), columns=min(shape.columns, 300))
    samples = log_uniform(rng, 32, 128 if function == "qLogNEHVI" else 512)
    return Acquire(
        limit=limit, kind=name, shape=shape, function=function, q=q, samples=samples, raw_samples=raw_samples
    )


def warm() -> None:
    torch.set_num_threads(1)
    threadpoolctl.threadpool_limits(1)
    small, long = Shape(20, 2, 1, 8, "sum"), Shape(500, 2, 1, 8, "sum")
    jobs = [Step(limit=64 * MIB, kind=kind, shape=long) for kind in ("single task", "whitened")]
    jobs += [Predict(limit=64 * MIB, kind="any kernel", shape=long, points=300)]
    jobs += [Fit(limit=64 * MIB, kind="single task", shape=small)]
    jobs += [Acquire(limit=16 * MIB, kind="single task", shape=small, function="qLogEI", q=2, samples=8, raw_samples=8)]
    for job in jobs:
        job.upstream(job.prepare(False))
        job.safefit(job.prepare(True))
