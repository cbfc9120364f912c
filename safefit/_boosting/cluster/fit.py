"""One fit on a Dask cluster, through `xgboost.dask`: plan for each worker, train, release on each, report."""

import contextlib
import copy
import dataclasses
import functools
import uuid
from typing import Any

import numpy as np
import xgboost
from xgboost import dask as xgboost_dask
from xgboost.sklearn import _objective_decorator

from safefit._boosting import resuming, upstream
from safefit._boosting.boosters import move_to_cpu, names_accelerator
from safefit._boosting.callbacks import fresh_callbacks
from safefit._boosting.cluster import worker
from safefit._boosting.cluster.collections import sets_in
from safefit._boosting.cluster.planning import ClusterPlan
from safefit._boosting.cluster.watch import Watch, active_client, computed
from safefit._boosting.identity import model_identity
from safefit._boosting.parameters import given_parameters, method_of
from safefit._boosting.rounds import stop_reason
from safefit._boosting.saved_rounds import SavedRounds
from safefit._core.checkpoint.file import Checkpoint, CheckpointPath
from safefit._core.checkpoint.identity import described
from safefit._core.checkpoint.interval import SaveInterval
from safefit._core.memory.host import HOST
from safefit._core.memory.sizes import Limit, parse_limit
from safefit._core.reporting.plan import Plan
from safefit._core.reporting.report import Report, attach
from safefit._core.run import Run


class ClusterFit:
    def __init__(self, estimator: Any, arguments: dict[str, Any], path: CheckpointPath, every: int | None) -> None:
        if arguments["y"] is None:
            raise ValueError(f"{type(estimator).__name__} requires y to be passed, but the target y is None.")
        self._estimator, self._arguments, self._path = estimator, arguments, path
        self._limit, self._pace = parse_limit(getattr(estimator, "memory_limit", None)), SaveInterval(path, every)
        self._client, self._name = active_client(), uuid.uuid4().hex
        self._rounds = estimator.get_num_boosting_rounds()
        self._checkpoint: SavedRounds | None = None
        self._run = Run(HOST, models=[estimator])

    def run(self) -> None:
        estimator, run = self._estimator, self._run
        with run, fresh_callbacks(estimator.callbacks):
            matrices, evaluated = self._matrices()
            watch, plan = self._plan_for(matrices, self._limit)
            run.strategy = plan.strategy
            self._open_checkpoint(watch, matrices, evaluated)
            try:
                watch.on_each(worker.begin, self._name, plan.budgets, names_accelerator(estimator.device))
                with self._checkpoint or contextlib.nullcontext():
                    fitted = self._train(watch, plan, matrices, evaluated)
                    self._hear_news(watch)
            except xgboost.core.XGBoostError as error:
                # When one worker fails, the others lose their connection to it, and any of the errors may come first.
                causes = [cause for cause in watch.on_each(worker.failure, self._name).values() if cause is not None]
                raise causes[0] if causes else error from None
            finally:
                del matrices
                reports = self._release(watch)
            for message in {message for report in reports for message in report.fallbacks}:
                run.fall_back(message)
            vars(estimator).update(fitted)  # After the warnings, which the user may have made errors.
            if run.fallbacks:
                run.end("stopped", "more trees would outgrow the budget")
            else:
                run.end("finished", stop_reason(estimator.get_booster(), run.steps, self._rounds))
        if reports:
            attach(_with_memory_of(max(reports, key=lambda report: report.peak_bytes), run.report), estimator)

    def plan(self, limit: Limit) -> Plan:
        return self._plan_for(self._matrices()[0], limit)[1].of_the_fullest_worker

    def _plan_for(self, matrices: list[Any], limit: Limit) -> tuple[Watch, ClusterPlan]:
        watch = Watch(self._client, {address for matrix in matrices for address in matrix.worker_map})
        return watch, ClusterPlan(self._client, watch, self._estimator, matrices, limit, self._arguments)

    def _matrices(self) -> tuple[list[Any], list[int]]:
        estimator, arguments = self._estimator, self._arguments
        sets, evaluated = sets_in(arguments, isinstance(estimator, upstream.XGBRanker))
        sets = computed(self._client, sets)
        shared = {name: getattr(estimator, name) for name in ("missing", "enable_categorical", "feature_types")}
        matrices: list[Any] = []
        for rows in sets:
            if method_of(given_parameters(estimator)) == "hist":
                quantiles = {"max_bin": estimator.max_bin, "ref": matrices[0] if matrices else None}
                matrices.append(xgboost_dask.DaskQuantileDMatrix(self._client, **rows, **shared, **quantiles))
            else:
                matrices.append(xgboost_dask.DaskDMatrix(self._client, **rows, **shared))
        return matrices, evaluated

    def _open_checkpoint(self, watch: Watch, matrices: list[Any], evaluated: list[int]) -> None:
        if self._path is None:
            return
        data: dict[str, Any] = {"order of the evaluation sets": evaluated}
        for index, matrix in enumerate(matrices):
            parts = [part for held in matrix.worker_map.values() for part in held]
            sums = watch.wait(functools.partial(self._client.gather, self._client.map(worker.checksum, parts)))
            data[f"checksum of the partitions of set {index}"] = sorted(sums)
        model = model_identity(self._estimator, self._arguments.get("xgb_model"))
        weights = self._arguments.get("feature_weights")
        data["feature_weights"] = None if weights is None else described(np.asarray(weights))
        checkpoint = Checkpoint(self._path, "XGBoost fit on Dask", {"model": model, "data": data})
        self._checkpoint = SavedRounds(checkpoint, self._estimator)

    def _train(self, watch: Watch, plan: ClusterPlan, matrices: list[Any], evaluated: list[int]) -> dict[str, Any]:
        """The attributes of the fitted estimator."""
        estimator, arguments = self._estimator, self._arguments
        fitted, parameters = _parameters_of(estimator, plan.classes)
        continued, metric, parameters, weights = estimator._configure_fit(
            arguments.get("xgb_model"), parameters | plan.parameters, arguments.get("feature_weights")
        )
        matrices[0].feature_weights = None if weights is None else np.asarray(weights)
        verbose = arguments.get("verbose", not isinstance(estimator, upstream.XGBRanker))
        callbacks = [worker.RoundsTogether(self._name, self._rounds, plan.tree_room), *(estimator.callbacks or ())]
        callbacks += resuming.implied_callbacks(estimator, verbose)
        if self._checkpoint is not None:
            if (saved := self._checkpoint.load()) is not None:
                continued, self._run.resumed_at = resuming.booster_in(saved), saved.progress["steps"]
            keep = functools.partial(worker.keep, self._name)
            callbacks = [resuming.Resuming(callbacks, self._rounds, saved and saved.progress, self._pace, keep)]
        result = watch.wait(
            lambda: xgboost_dask.train(
                self._client,
                parameters,
                matrices[0],
                self._rounds,
                evals=[(matrices[index], f"validation_{at}") for at, index in enumerate(evaluated)],
                obj=_objective_decorator(estimator.objective) if callable(estimator.objective) else None,
                custom_metric=metric,
                xgb_model=xgboost.Booster(model_file=continued) if continued is not None else None,
                verbose_eval=False,
                callbacks=callbacks,
            ),
            meanwhile=lambda: self._hear_news(watch),
        )
        booster = result["booster"]
        if not hasattr(arguments["X"], "columns"):
            booster.feature_names = None
        booster.set_param({"nthread": estimator.n_jobs or 0})  # It has the workers' number.
        if estimator.to_cpu:
            move_to_cpu(booster)
        return fitted | {"_Booster": booster} | ({"evals_result_": result["history"]} if result["history"] else {})

    def _hear_news(self, watch: Watch) -> None:
        run = self._run
        for steps, loss, saved in watch.on_each(worker.news, self._name).values():
            if (steps := steps + (run.resumed_at or 0)) > run.steps:
                run.steps = steps - 1
                run.advance(loss)
            if saved is not None and self._checkpoint is not None:
                self._checkpoint.store(saved)

    def _release(self, watch: Watch) -> list[Report]:
        with contextlib.suppress(OSError, RuntimeError):  # The error that is on its way says more.
            if (left := watch.survivors()).workers:
                return [report for report in left.on_each(worker.end, self._name).values() if report is not None]
        return []


def _parameters_of(estimator: Any, classes: np.ndarray) -> tuple[dict[str, Any], dict[str, Any]]:
    """The attributes that a fit gives the estimator, and the native parameters."""
    parameters, fitted = copy.copy(estimator).get_xgb_params(), {}
    if isinstance(estimator, upstream.XGBClassifier):
        if not np.array_equal(classes, expected := np.arange(len(classes))):
            raise ValueError(f"The classes must be numbered {expected}, but y has {classes}. Encode the labels first.")
        fitted["n_classes_"] = len(classes)
        parameters.setdefault("objective", "binary:logistic")
        if len(classes) > 2:
            is_softmax = parameters["objective"] == "multi:softmax"
            parameters |= {"num_class": len(classes), "objective": "multi:softmax" if is_softmax else "multi:softprob"}
        if not callable(estimator.objective):
            fitted["objective"] = parameters["objective"]
    return fitted, parameters


def _with_memory_of(fullest: Report, own: Report) -> Report:
    memory = {name: getattr(fullest, name) for name in ("peak_bytes", "kept_bytes", "limit_bytes", "_memory_trace")}
    return dataclasses.replace(own, device="the fullest worker", **memory)
