"""One fit of an estimator, in this process or on Dask: check, plan, train, release, report."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Protocol

from xgboost.callback import TrainingCallback

from safefit._boosting.boosters import move_to_cpu
from safefit._boosting.callbacks import InOrder, callbacks_of, fresh_callbacks
from safefit._boosting.checkpoint.callback import STEPS, Checkpointer, booster_in
from safefit._boosting.checkpoint.store import BoosterCheckpoint
from safefit._boosting.data.datasets import names_files
from safefit._boosting.local import LocalTrainer
from safefit._boosting.upstream import BaseModel, Keywords, XGBModel, device_parameter, is_forest, names_accelerator
from safefit._core.checkpoint.file import CheckpointPath, Saved
from safefit._core.checkpoint.interval import SaveInterval
from safefit._core.memory.host import HOST
from safefit._core.memory.sizes import Limit
from safefit._core.reporting.report import attach
from safefit._core.run import Run
from safefit._core.serving import left_to_upstream
from safefit._tables.arrays import is_batches, is_dask
from safefit._tables.categories import UnknownCategoryError


class Trainer(Protocol):
    """Where the trees grow. It has planned the fit by the time that it is built.

    Attributes:
        kind: The name of its fits in a checkpoint.
        memory: Once it has trained, the fields of the report that were measured on a GPU or on a worker.
    """

    kind: str
    memory: Keywords

    def data_identity(self) -> Keywords:
        """Describe the data, for a checkpoint."""

    def guard(self, saved: Saved | None) -> TrainingCallback:
        """Make the callback that counts rounds, and holds the trees to the budget, with any that are resumed."""

    def saver(self, checkpoint: BoosterCheckpoint) -> Callable[[Saved], None]:
        """Make the function with which a callback saves its rounds."""

    def train(self, callbacks: list[TrainingCallback], base: BaseModel, file: BoosterCheckpoint | None) -> Keywords:
        """Train once with just these callbacks, and return the attributes of the fitted estimator."""

    def supervise(self, attempt: Callable[[], Keywords]) -> Keywords:
        """Call `attempt`, and deal with the ways in which training fails here."""


class Driver:
    """Fits an estimator. Training runs on a shallow copy, so that a fit that fails leaves the estimator as it was.

    Args:
        upstream_fit: The `fit` of XGBoost's class, which `arguments` are for.
        path: The `checkpoint` argument, and `every` is `checkpoint_every`.
    """

    def __init__(
        self,
        estimator: XGBModel,
        upstream_fit: Callable[..., XGBModel],
        arguments: Keywords,
        path: CheckpointPath,
        every: int | None,
    ) -> None:
        self._estimator, self._upstream_fit, self._arguments = estimator, upstream_fit, arguments
        self._path, self._interval = path, SaveInterval(path, every)
        self._run = Run(HOST, models=[estimator], steady=True)

    def fit(self, limit: Limit, to_cpu: bool) -> None:
        estimator, on_gpu = self._estimator, names_accelerator(device_parameter(self._estimator))
        self._run.used_other_accelerator = on_gpu
        with self._run as run, fresh_callbacks(estimator.callbacks):
            has_callbacks = (estimator.callbacks, estimator.early_stopping_rounds) != (None, None)
            if has_callbacks and is_forest(estimator) and not is_dask(self._arguments["X"]):  # As XGBoost's `fit`.
                raise NotImplementedError(
                    "A random forest grows in one round, so `early_stopping_rounds` and `callbacks` are not "
                    "implemented for it. Leave them out."
                )
            attributes, memory = self._train(limit)
            estimator.__dict__.update(attributes)
            # A continued model brings its own device. Training has already emptied the buffers.
            if to_cpu and (on_gpu or self._arguments.get("xgb_model") is not None):
                move_to_cpu(estimator.get_booster())
            if run.status == "finished":
                run.end("finished", self._stop_reason())
        attach(dataclasses.replace(run.report, **memory), estimator)

    def _train(self, limit: Limit) -> tuple[Keywords, Keywords]:
        """Plan and train. The trainer's copies of the data end with this call, before the release."""
        try:
            trainer = self._trainer(limit)
        except Exception as error:
            is_refusal = isinstance(error, MemoryError | Warning | UnknownCategoryError)
            if is_refusal or self._path is not None or not _is_upstreams_form(self._arguments):
                raise
            obstacle = f"{type(error).__name__}: {error}"
        else:
            if self._path is None:
                return trainer.supervise(lambda: self._attempt(trainer, None)), trainer.memory
            base, data = self._arguments.get("xgb_model"), trainer.data_identity()
            with BoosterCheckpoint(self._path, trainer.kind, self._estimator, base, data) as checkpoint:
                return trainer.supervise(lambda: self._attempt(trainer, checkpoint)), trainer.memory
        return self._train_unplanned(obstacle), {}

    def _trainer(self, limit: Limit) -> Trainer:
        if not is_dask(self._arguments["X"]):
            return LocalTrainer(self._estimator, self._upstream_fit, self._arguments, limit, self._run)
        from safefit._boosting.dask.trainer import DaskTrainer

        return DaskTrainer(self._estimator, self._arguments, limit, self._run)

    def _attempt(self, trainer: Trainer, checkpoint: BoosterCheckpoint | None) -> Keywords:
        """Train from the last round that was saved."""
        run, base, progress = self._run, self._arguments.get("xgb_model"), None
        if saved := checkpoint.load() if checkpoint else None:
            run.resumed_at = saved.progress[STEPS]
        run.steps, run.status = run.resumed_at or 0, "finished"
        callbacks = [trainer.guard(saved), *callbacks_of(self._estimator, self._arguments["verbose"])]
        if saved:
            base, progress = booster_in(saved), saved.progress
        del saved  # Its payload is as large as the trees.
        if checkpoint is None:
            return trainer.train([InOrder(callbacks)], base, None)
        rounds = self._estimator.get_num_boosting_rounds()
        checkpointer = Checkpointer(callbacks, rounds, progress, self._interval, trainer.saver(checkpoint))
        try:
            return trainer.train([checkpointer], base, checkpoint)
        except KeyboardInterrupt:
            checkpointer.save()
            raise

    def _train_unplanned(self, obstacle: str) -> Keywords:
        """Hand XGBoost a call that could not be sized. Nearly always it is a bad one, and XGBoost says why."""
        left_to_upstream(obstacle)
        try:
            twin = self._upstream_fit(copy.copy(self._estimator), **self._arguments)
        except Exception as error:
            error.add_note(f"safefit could not plan this fit either. {obstacle}")
            raise
        self._run.strategy, self._run.steps = "as XGBoost does it, unplanned", twin.get_booster().num_boosted_rounds()
        self._run.fall_back(f"This fit could not be planned, so it was not held to a memory budget. {obstacle}")
        return twin.__dict__

    def _stop_reason(self) -> str:
        if self._run.steps >= self._estimator.get_num_boosting_rounds():
            return "all rounds were trained"
        best = self._estimator.get_booster().attr("best_iteration")
        return "a callback stopped it" if best is None else f"early stopping, with the best score at round {best}"


def _is_upstreams_form(arguments: Keywords) -> bool:
    """Tell whether XGBoost's own `fit` could make anything of the call: it knows no batches, files or Dask."""
    X, sets = arguments["X"], arguments.get("eval_set")
    has_batches = "y" not in arguments or any(map(is_batches, [X, *(sets if isinstance(sets, list) else ())]))
    return not (has_batches or is_dask(X) or names_files(arguments))
