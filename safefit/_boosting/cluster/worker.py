"""What runs on each worker: its survey of its own partitions, its meter, and its part in stopping and saving."""

import contextlib
import dataclasses
from typing import Any, NamedTuple

import numpy as np
from distributed import get_worker
from distributed.core import clean_exception
from xgboost import collective
from xgboost.callback import TrainingCallback

from safefit._boosting import survey
from safefit._boosting.footprint import Shape
from safefit._boosting.identity import checksum_of
from safefit._boosting.rounds import Rounds
from safefit._boosting.sources import Batches
from safefit._core.checkpoint.file import Saved
from safefit._core.memory.host import HOST
from safefit._core.memory.siblings import fair_share
from safefit._core.memory.sizes import MIB, Limit
from safefit._core.reporting.report import Report
from safefit._core.run import Run


class Holding(NamedTuple):
    """One worker's part of one data set."""

    shape: Shape
    classes: np.ndarray
    targets: int


@dataclasses.dataclass
class _Shift:
    """Also a plugin of the worker, so that it sees the training task's error."""

    run: Run
    tasks: Any
    failure: BaseException | None = None
    is_cancelled: bool = False
    saved: Saved | None = None

    def transition(self, key: Any, start: str, finish: str, **_: Any) -> None:
        task = self.tasks.get(key)
        if finish == "error" and "xgboost" in task.traceback_text and "src/collective" not in task.exception_text:
            self.failure = clean_exception(task.exception.data)[1]


# By fit and worker, because the workers of an in-process cluster share this module.
_SHIFTS: dict[tuple[str, str], _Shift] = {}


def holding(parts: list[dict[str, Any]], max_bin: int, missing: Any, classes: bool) -> Holding | None:
    if (batches := _batches_of(parts, classes)) is None:
        return None
    shape = survey.counted(batches, max_bin, missing, 4 * MIB)
    return Holding(
        dataclasses.replace(shape, whole_bytes=shape.held_bytes, chunkable=False), batches.y, batches.targets
    )


def checksum(part: dict[str, Any]) -> list[int]:
    pairs = ((part["data"], np.asarray(part[name])) for name in sorted(part) if name != "data")
    return [
        value for X, values in pairs if len(values) for value in checksum_of(Batches([(X, values)], "X", False, False))
    ]


def room(limit: Limit) -> tuple[int, int]:
    """This worker's budget, and its threads."""
    worker = get_worker()
    return limit.resolve(fair_share(HOST.free(), threads_share=False)), worker.state.nthreads


def begin(fit: str, budgets: dict[str, int], on_gpu: bool, dask_worker: Any) -> None:
    run = Run(HOST, Limit(budgets[dask_worker.address]))
    run.used_other_accelerator = on_gpu
    _SHIFTS[fit, dask_worker.address] = dask_worker.plugins[fit] = _Shift(run.__enter__(), dask_worker.state.tasks)


def news(fit: str, dask_worker: Any) -> tuple[int, float | None, Saved | None]:
    shift = _SHIFTS[fit, dask_worker.address]
    saved, shift.saved = shift.saved, None
    return shift.run.steps, shift.run.loss, saved


def failure(fit: str, dask_worker: Any) -> BaseException | None:
    return getattr(_SHIFTS.get((fit, dask_worker.address)), "failure", None)


def end(fit: str, dask_worker: Any) -> Report | None:
    """Releases. Training that is still under way stops after its round."""
    if (shift := _SHIFTS.pop((fit, dask_worker.address), None)) is None:
        return None
    shift.is_cancelled = True
    del dask_worker.plugins[fit]
    shift.run.__exit__(None, None, None)
    return shift.run.report


def keep(fit: str, saved: Saved) -> None:
    if collective.get_rank() == 0:
        with contextlib.suppress(KeyError):
            _SHIFTS[fit, get_worker().address].saved = saved


class RoundsTogether(TrainingCallback):
    """`Rounds` on each worker. If one has to stop, all do."""

    def __init__(self, fit: str, rounds: int, tree_room: int | None) -> None:
        super().__init__()
        self._fit, self._settings = fit, (rounds, tree_room)

    def before_training(self, model: Any) -> Any:
        self._shift = _SHIFTS.get((self._fit, get_worker().address))
        self._rounds = self._shift and Rounds(self._shift.run, *self._settings)
        return model

    def after_iteration(self, model: Any, epoch: int, evals_log: Any) -> bool:
        model.num_boosted_rounds()  # This may be a collective call, so every worker has to make it.
        stops = not (self._shift and self._rounds) or self._shift.is_cancelled
        stops = stops or bool(self._rounds and self._rounds.after_iteration(model, epoch, evals_log))
        return bool(collective.allreduce(np.array([stops], np.int32), collective.Op.MAX)[0])


def _batches_of(parts: list[dict[str, Any]], classes: bool) -> Batches | None:
    pairs = [(part["data"], part["label"]) for part in parts if part["data"].shape[0]]
    return Batches(pairs, "the partitions on a worker", False, classes) if pairs else None
