"""Fits that are killed at random moments, and fits that run out of memory at random allocations."""

import collections
import gc
import multiprocessing
import os
import random
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gpytorch.likelihoods import StudentTLikelihood
from torch.utils.data import DataLoader, TensorDataset

import safefit
from benchmarks.harness import Rows, fresh
from tests.support import zoo


def rows() -> Rows:
    yield from kills()
    yield from out_of_memory()
    yield from overhead()


def kills() -> Rows:
    count = fresh(kill_and_resume, 100, 0)
    result = f"{count['resumed']} resumed; {count['right']} of {count['fits']} fits ended on the unbroken result"
    yield f"{count['kills']} SIGKILLs, {count['in a write']} of them during a write", "no checkpoints", result


def out_of_memory() -> Rows:
    count = fresh(inject_faults, 200, 0)
    result = f"{count['right']} right, {count['refused']} `MemoryBudgetError`, "
    result += f"{count['wrong']} other; {count['leaked']} leaked"
    yield "Out of memory at 200 random allocations", "not run", result


def overhead() -> Rows:
    for kind in ("train_steps", "boosting"):
        share, saves = fresh(_share_of_saving, kind)
        yield (
            f"Default checkpoints of a long fit, {kind}",
            "no checkpoints",
            f"{share:.2%} of the time, in {saves} saves",
        )


def _loader(X: torch.Tensor, y: torch.Tensor) -> DataLoader:
    return DataLoader(TensorDataset(X, y), batch_size=32, shuffle=True)


def _steps(length: int = 1, **saving: Any) -> tuple[Any, np.ndarray]:
    torch.manual_seed(0)
    model, mll = zoo.plain_variational(*(data := zoo.data(200)))
    collections.deque(
        safefit.train_steps(mll, torch.optim.Adam(mll.parameters(), 0.02), 60 * length, _loader(*data), **saving), 0
    )
    return model, zoo.predict(model).numpy()


def _fit(**saving: Any) -> tuple[Any, np.ndarray]:
    model, mll = zoo.BOTORCH["single task"](*zoo.data(200, 6))
    safefit.fit_gpytorch_mll(mll, **saving)
    return model, np.array(safefit.report(model).loss)


def _boosting(length: int = 1, **saving: Any) -> tuple[Any, np.ndarray]:
    X, y = (tensor.numpy() for tensor in zoo.data(3000 * length, 6, noise=0.5))
    model = safefit.XGBRegressor(n_estimators=500, learning_rate=0.05, max_depth=4, early_stopping_rounds=20, n_jobs=1)
    model.fit(X[500:], y[500:], eval_set=[(X[:500], y[:500])], verbose=False, **saving)
    return model, np.concatenate([model.predict(X), model.evals_result()["validation_0"]["rmse"]])


# With how far from the unbroken result each may end. L-BFGS restarts, so it reaches the same loss by another path.
KINDS: dict[str, tuple[Callable[..., Any], float]] = {
    "train_steps": (_steps, 0),
    "fit": (_fit, 1e-3),
    "boosting": (_boosting, 0),
}


def kill_and_resume(kills: int, seed: int) -> collections.Counter[str]:
    """Each fit is killed again and again until it ends. A third of the kills wait for a write to begin."""
    torch.set_num_threads(1)  # Thread pools do not survive a fork.
    chance, count = random.Random(seed), collections.Counter[str]()
    expected = {kind: work()[1] for kind, (work, _) in KINDS.items()}
    for index, (kind, (work, tolerance)) in enumerate(KINDS.items()):
        started = time.perf_counter()
        work()
        seconds = time.perf_counter() - started
        while count["kills"] < (due := kills * (index + 1) // len(KINDS)):
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder) / "fit.ckpt"
                while not (path.with_suffix(".npy")).exists():
                    delay = chance.uniform(0, 0.6 * seconds) if count["kills"] < due else None
                    _run_child(work, path, delay, count["kills"] % 3 == 0, count)
                count["fits"] += 1
                count["right"] += np.allclose(np.load(path.with_suffix(".npy")), expected[kind], 0, tolerance)
    return count


def _run_child(work: Callable[..., Any], path: Path, delay: float | None, in_a_write: bool, count: Any) -> None:
    def run() -> None:
        had_checkpoint = path.exists()
        model, result = work(checkpoint=path, checkpoint_every=1)
        assert had_checkpoint == (safefit.report(model).resumed_at is not None)
        np.save(path.with_name("unfinished.npy"), result)
        os.replace(path.with_name("unfinished.npy"), path.with_suffix(".npy"))

    def is_writing() -> bool:
        return any(name.endswith(".partial") for name in set(os.listdir(path.parent)) - before)

    before = set(os.listdir(path.parent))
    (child := multiprocessing.get_context("fork").Process(target=run)).start()
    child.join(delay)
    while in_a_write and child.is_alive() and not is_writing():
        pass
    child.kill()
    child.join()
    if child.exitcode > 0:
        raise RuntimeError("A fit could not resume.")
    count["resumed"] = count["kills"]
    if child.exitcode < 0 and not path.with_suffix(".npy").exists():
        count["kills"] += 1
        count["in a write"] += is_writing()


def _jobs_on(device: torch.device) -> list[tuple[Callable[[], Any], dict[str, Any] | None]]:
    """What builds each MLL, and the options of its fit, or None for `train_steps`."""
    X, Y = zoo.data(40)
    few = {"optimizer_kwargs": {"options": {"maxiter": 3}}}

    def robust(X: torch.Tensor, Y: torch.Tensor) -> Any:
        return zoo.plain_variational(X, Y, likelihood=StudentTLikelihood())

    jobs = [
        (zoo.BOTORCH["single task"], few),
        (zoo.PLAIN["deep kernel"], few),
        (robust, {"data_loader": _loader(X, Y), "optimizer_kwargs": {"step_limit": 3}}),
        (_with_only_q_to_fit, {"data_loader": _loader(X, Y)}),
        (zoo.plain_variational, None),
    ]
    return [(lambda build=build: build(X.to(device), Y.to(device))[1], options) for build, options in jobs]


def _with_only_q_to_fit(X: torch.Tensor, Y: torch.Tensor) -> Any:
    """And the mean, whose optimum does not depend on the path to it."""
    model, mll = zoo.plain_variational(X, Y)
    for name, parameter in mll.named_parameters():
        parameter.requires_grad_("distribution" in name or "mean_module" in name)
    return model, mll


def inject_faults(faults: int, seed: int) -> collections.Counter[str]:
    """Allocations are counted from the call into safefit, so none of those that build the model fails."""
    from tests.support.simulated_device import DEVICE, state

    chance, count = random.Random(seed), collections.Counter[str]()

    def run(build: Callable[[], Any], options: dict[str, Any] | None, fail_at: int | None) -> Any:
        """The parameters, or the error. This frame is in its traceback, so it lets go of the model."""
        torch.manual_seed(0)
        mll = build()
        state.allocations, state.fail_at = 0, fail_at
        try:
            if options is None:
                list(safefit.train_steps(mll, torch.optim.Adam(mll.parameters(), 0.05), 3, _loader(*zoo.data(40))))
            else:
                safefit.fit_gpytorch_mll(mll, to_cpu=False, **options)
            state.fail_at = None
            return torch.cat([parameter.detach().cpu().ravel() for parameter in mll.parameters()])
        except Exception as error:
            return error
        finally:
            mll = state.fail_at = None

    jobs = [(job, run(*job, None), state.allocations) for job in _jobs_on(DEVICE)]
    gc.collect()
    gc.freeze()
    for index in range(faults):
        (job, expected, allocations), before = jobs[index % len(jobs)], state.live
        result = run(*job, chance.randint(1, allocations))
        is_right = isinstance(result, torch.Tensor) and torch.allclose(result, expected, 1e-4, 1e-4)
        gc.collect()  # With any error still held, as a notebook holds it.
        count["right" if is_right else "refused" if isinstance(result, safefit.MemoryBudgetError) else "wrong"] += 1
        count["leaked"] += state.live > before
        del result
    return count


def _share_of_saving(kind: str) -> tuple[float, int]:
    from safefit._core.checkpoint.interval import SaveInterval

    saving, times = SaveInterval.saving, []

    class Timed:
        def __init__(self, *args: Any) -> None:
            self._inner = saving(*args)

        def __enter__(self) -> None:
            self._started = time.perf_counter()
            self._inner.__enter__()

        def __exit__(self, *error: Any) -> None:
            self._inner.__exit__(*error)
            times.append(time.perf_counter() - self._started)

    SaveInterval.saving = lambda *args: Timed(*args)  # type: ignore[method-assign, assignment, return-value]
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        model, _ = KINDS[kind][0](100 if kind == "train_steps" else 600, checkpoint=f"{folder}/fit.ckpt")
    return sum(times) / safefit.report(model).seconds, len(times)
