"""What runs on each worker: its survey of its own partitions, its meter, and its part in stopping and saving."""

import dataclasses
from typing import NamedTuple

import numpy as np
from distributed import Worker, get_worker
from distributed.core import clean_exception
from xgboost import Booster, collective

from safefit._boosting.callbacks import EvalsLog
from safefit._boosting.cards import find_card
from safefit._boosting.checkpoint.identity import checksum_of, checksum_of_values
from safefit._boosting.data.sources import BatchSource
from safefit._boosting.guard import Guard
from safefit._boosting.planning import footprint, survey
from safefit._boosting.planning.room import Room
from safefit._boosting.planning.trees import Bytes
from safefit._boosting.upstream import Keywords
from safefit._core.checkpoint.file import Saved
from safefit._core.memory.host import HOST
from safefit._core.memory.reclaim import reclaim_everything
from safefit._core.memory.siblings import fair_share
from safefit._core.memory.sizes import MIB, Limit
from safefit._core.reporting.report import Report
from safefit._core.run import Run
from safefit._tables.arrays import is_on_device, on_host


class Shard(NamedTuple):
    """One worker's part of one data set."""

    shape: footprint.Shape
    classes: np.ndarray
    targets: int


class Resources(NamedTuple):
    """What one worker has: its share of the host's free memory, its threads, and the UUID of its GPU, if any."""

    host_free: int
    threads: int
    card: str | None
    card_free: int


@dataclasses.dataclass
class Monitor:
    """One fit's state on one worker. It is a plugin under the fit's name, so that it sees the training task's error."""

    run: Run
    worker: Worker
    failure: BaseException | None = None
    saved: Saved | None = None

    def transition(self, key: object, start: str, finish: str, **_: object) -> None:
        task = self.worker.state.tasks.get(key)
        if finish == "error" and "xgboost" in task.traceback_text and "src/collective" not in task.exception_text:
            self.failure = clean_exception(task.exception.data)[1]


def survey_shard(parts: list[Keywords], max_bin: int, missing: float | None, classes: bool) -> Shard | None:
    """Count the values and bins of this worker's partitions, if they have any rows."""
    if not (pairs := [(part["data"], part["label"]) for part in parts if part["data"].shape[0]]):
        return None
    batches = BatchSource(pairs, "the partitions on a worker", classes=classes)
    shape = survey.counted(batches, max_bin, missing, 4 * MIB)
    on_device = max(X.shape[0] * X.shape[1] * is_on_device(X) for X, _ in pairs)
    shape = shape._replace(whole_bytes=shape.held_bytes, chunkable=False, in_batches=False, device_values=on_device)
    return Shard(shape, batches.y, batches.targets)


def checksum(part: Keywords) -> list[int]:
    """Digest a partition: the checksums of its features with each of its other columns. That is a stored format."""
    if not part["data"].shape[0]:
        return []
    features, _, *rest = checksum_of(BatchSource([(part["data"], np.asarray(on_host(part["label"])))], "X"))
    columns = (checksum_of_values(part[name]) for name in sorted(part) if name != "data")
    return [value for column in columns for value in (features, column, *rest)]


def resources(device: str | None) -> Resources:
    """Measure this worker's memory, and that of the GPU which `device` leads to here."""
    host_free, threads = fair_share(HOST.free(), threads_share=False), get_worker().state.nthreads
    if not (card := find_card(device)[0]):
        return Resources(host_free, threads, None, 0)
    reclaim_everything([card])  # A fit on Dask is not retried, so idle caches go first.
    return Resources(host_free, threads, card.uuid, card.free())


def begin(fit: str, budgets: dict[str, int], on_gpu: bool, dask_worker: Worker) -> None:
    """Start to meter a fit."""
    run = Run(HOST, Limit(budgets[dask_worker.address]))
    run.used_other_accelerator = on_gpu
    dask_worker.plugins[fit] = Monitor(run.__enter__(), dask_worker)


def poll(fit: str, dask_worker: Worker) -> tuple[int, float | None, Saved | None]:
    """Hand over the count of rounds, the last score, and any rounds that wait to be saved."""
    monitor = dask_worker.plugins[fit]
    saved, monitor.saved = monitor.saved, None
    return monitor.run.steps, monitor.run.loss, saved


def failure(fit: str, dask_worker: Worker) -> BaseException | None:
    return getattr(dask_worker.plugins.get(fit), "failure", None)


def end(fit: str, dask_worker: Worker) -> Report | None:
    """Release and report. Training that is still under way stops after its round."""
    if monitor := dask_worker.plugins.pop(fit, None):
        monitor.run.__exit__(None, None, None)
    return monitor and monitor.run.report


def save(fit: str, saved: Saved) -> None:
    """Leave the rounds for the client's next poll. All workers have the same, so the first does it."""
    if collective.get_rank() == 0 and (monitor := get_worker().plugins.get(fit)):
        monitor.saved = saved


class SharedGuard(Guard):
    """The guard on each worker. All have the room of the fullest and the same trees, so all decide alike."""

    def __init__(self, fit: str, run: Run, rounds: int, room: Room | None, taken: Bytes) -> None:
        super().__init__(run, rounds, room, taken)
        self._fit, self._at_first = fit, (taken, 0)
        del self._run  # Each worker has its own.

    def before_training(self, model: Booster) -> Booster:
        monitor = get_worker().plugins.get(self._fit)
        self._run = monitor.run if monitor else Run(HOST)
        return super().before_training(model)

    def before_iteration(self, model: Booster, epoch: int, evals_log: EvalsLog) -> bool:
        return _on_any_worker(self._fit not in get_worker().plugins) or super().before_iteration(
            model, epoch, evals_log
        )

    def after_iteration(self, model: Booster, epoch: int, evals_log: EvalsLog) -> bool:
        model.num_boosted_rounds()  # This may be a collective call, so every worker has to make it.
        return super().after_iteration(model, epoch, evals_log)

    def _has_measured_room(self, size: int) -> bool:
        return not _on_any_worker(not super()._has_measured_room(size))


def _on_any_worker(is_so: bool) -> bool:
    return bool(collective.allreduce(np.array([is_so], np.int32), collective.Op.MAX)[0])
