"""Training on a Dask cluster, through `xgboost.dask`, with a meter and a release on each worker."""

import contextlib
import copy
import functools
import uuid
from collections.abc import Callable

import numpy as np
import xgboost.dask
from xgboost.callback import TrainingCallback
from xgboost.sklearn import _objective_decorator

from safefit._boosting.checkpoint.identity import DASK_FIT, partitions_identity
from safefit._boosting.checkpoint.store import BoosterCheckpoint
from safefit._boosting.dask import plan, worker
from safefit._boosting.planning.trees import Bytes
from safefit._boosting.upstream import (
    BaseModel,
    Keywords,
    XGBClassifier,
    XGBModel,
    booster_of,
    configure_fit,
    names_accelerator,
)
from safefit._core.checkpoint.file import Saved
from safefit._core.memory.sizes import Limit
from safefit._core.run import Run

_MEASURED = "peak_bytes", "kept_bytes", "limit_bytes", "_memory_trace"


class DaskTrainer:
    """The driver's `Trainer` for Dask collections. It does not retry."""

    kind = DASK_FIT

    def __init__(self, estimator: XGBModel, arguments: Keywords, limit: Limit, run: Run) -> None:
        self._estimator, self._arguments, self._run, self._name = estimator, arguments, run, uuid.uuid4().hex
        self._plan = plan.ClusterPlan(estimator, arguments, limit)
        self.memory: Keywords = {}

    def data_identity(self) -> Keywords:
        workers = self._plan.workers
        parts = [[part for held in matrix.worker_map.values() for part in held] for matrix in self._plan.matrices]
        checksums = workers.gather([workers.client.map(worker.checksum, each) for each in parts])
        return partitions_identity(checksums, self._plan.evaluated, self._arguments.get("feature_weights"))

    def guard(self, saved: Saved | None) -> TrainingCallback:
        room, rounds = self._plan.room, self._estimator.get_num_boosting_rounds()
        return worker.SharedGuard(self._name, self._run, rounds, room, room.taken_at_first(saved) if room else Bytes())

    def saver(self, checkpoint: BoosterCheckpoint) -> Callable[[Saved], None]:
        return functools.partial(worker.save, self._name)

    def supervise(self, attempt: Callable[[], Keywords]) -> Keywords:
        """Meter every worker and release it afterwards. If training fails, raise the error that came first."""
        workers, reports, self._run.strategy = self._plan.workers, [], self._plan.fullest_worker.strategy
        try:
            workers.run(worker.begin, self._name, self._plan.budgets, names_accelerator(self._estimator.device))
            attributes = attempt()
        except xgboost.core.XGBoostError as error:
            # When one worker fails, the others lose their connection to it, and any of the errors may come first.
            raise next(filter(None, workers.run(worker.failure, self._name)), error) from None
        finally:
            self._plan.matrices.clear()
            with contextlib.suppress(OSError, RuntimeError):  # The error that is on its way says more.
                reports = list(filter(None, workers.survivors().run(worker.end, self._name)))
        for report in sorted(reports, key=lambda report: report.peak_bytes):
            self.memory = {"device": "the fullest worker"} | {name: getattr(report, name) for name in _MEASURED}
            for message in report.fallbacks:
                self._run.fall_back(message)
                self._run.end(report.status, report.stop_reason)
        return attributes

    def train(self, callbacks: list[TrainingCallback], base: BaseModel, file: BoosterCheckpoint | None) -> Keywords:
        estimator, workers, matrices = self._estimator, self._plan.workers, self._plan.matrices
        attributes, parameters = _parameters_of(estimator, self._plan.classes)
        metric, parameters, weights = configure_fit(
            estimator, parameters | self._plan.parameters, self._arguments.get("feature_weights")
        )
        matrices[0].feature_weights = None if weights is None else np.asarray(weights)
        result = workers.wait(
            lambda: xgboost.dask.train(
                workers.client,
                parameters,
                matrices[0],
                estimator.get_num_boosting_rounds(),
                evals=[(matrices[index], f"validation_{at}") for at, index in enumerate(self._plan.evaluated)],
                obj=_objective_decorator(estimator.objective) if callable(estimator.objective) else None,
                custom_metric=metric,
                xgb_model=None if base is None else booster_of(base).copy(),
                verbose_eval=False,
                callbacks=callbacks,
            ),
            meanwhile=lambda: self._poll(file),
        )
        self._poll(file)
        booster = result["booster"]
        if not hasattr(self._arguments["X"], "columns"):
            booster.feature_names = None
        booster.set_param({"nthread": estimator.n_jobs or 0})  # It has the workers' number.
        return attributes | {"_Booster": booster} | ({"evals_result_": result["history"]} if result["history"] else {})

    def _poll(self, checkpoint: BoosterCheckpoint | None) -> None:
        """Bring the count of rounds up to date, and save those that a worker has left for it."""
        for steps, loss, saved in self._plan.workers.run(worker.poll, self._name):
            if (steps := steps + (self._run.resumed_at or 0)) > self._run.steps:
                self._run.steps = steps - 1
                self._run.advance(loss)
            if saved and checkpoint:
                checkpoint.store(saved)


def _parameters_of(estimator: XGBModel, classes: np.ndarray) -> tuple[Keywords, Keywords]:
    """Work out the attributes that a fit gives the estimator, and the native parameters."""
    parameters = copy.copy(estimator).get_xgb_params()
    if not isinstance(estimator, XGBClassifier):
        return {}, parameters
    if not np.array_equal(classes, expected := np.arange(len(classes))):
        raise ValueError(f"The classes must be numbered {expected}, but y has {classes}. Encode the labels first.")
    parameters.setdefault("objective", "binary:logistic")
    if len(classes) > 2:
        is_softmax = parameters["objective"] == "multi:softmax"
        parameters |= {"num_class": len(classes), "objective": "multi:softmax" if is_softmax else "multi:softprob"}
    objective = estimator.objective if callable(estimator.objective) else parameters["objective"]
    return {"n_classes_": len(classes), "objective": objective}, parameters
