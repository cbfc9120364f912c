"""One fit of an estimator: check, plan, train, release, report."""

import contextlib
import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import xgboost

from safefit._boosting import resuming
from safefit._boosting.boosters import move_to_cpu, names_accelerator
from safefit._boosting.callbacks import fresh_callbacks, rewinder
from safefit._boosting.data import Data, moved_to_host
from safefit._boosting.footprint import page_bytes, page_count
from safefit._boosting.identity import data_identity, model_identity
from safefit._boosting.matrices import interrupts_deferred, matrix_from_chunks
from safefit._boosting.pages import page_folder
from safefit._boosting.parameters import given_parameters, is_forest
from safefit._boosting.planner import LEFT_THE_GPU, Planner
from safefit._boosting.rounds import Rounds, stop_reason
from safefit._boosting.saved_rounds import SavedRounds
from safefit._boosting.sources import is_batches
from safefit._core.backoff import with_backoff
from safefit._core.checkpoint.file import Checkpoint, CheckpointPath
from safefit._core.checkpoint.interval import SaveInterval
from safefit._core.memory.host import HOST
from safefit._core.memory.sizes import MIB, parse_limit
from safefit._core.run import Run
from safefit._tables.categories import UnknownCategoryError

_WORTH_TRIMMING = 32 * MIB


class Fit:
    """XGBoost's own `fit` runs on a shallow copy, so that the estimator's parameters are never touched, and a fit
    that fails leaves it as it was."""

    def __init__(
        self,
        estimator: Any,
        upstream_fit: Callable[..., Any],
        arguments: dict[str, Any],
        path: CheckpointPath,
        every: int | None,
    ) -> None:
        self._path, self._pace = path, SaveInterval(path, every)
        self._checkpoint: SavedRounds | None = None
        self._estimator, self._upstream_fit, self._arguments = estimator, upstream_fit, arguments
        self._limit = parse_limit(estimator.memory_limit)
        self._run = Run(HOST, models=[estimator], steady=True)
        self._run.used_other_accelerator = names_accelerator(estimator.device)
        self._random_state = estimator.random_state
        self._unused_random_state = copy.deepcopy(estimator.random_state)

    def run(self) -> None:
        estimator = self._estimator
        with self._run as run, fresh_callbacks(estimator.callbacks):
            self._rewind_callbacks = rewinder(estimator.callbacks)
            vars(estimator).update(self._fit())
            # A continued model brings its own device. Training has already emptied the buffers.
            if estimator.to_cpu and (run.used_other_accelerator or self._arguments.get("xgb_model") is not None):
                move_to_cpu(estimator.get_booster())

    def _fit(self) -> dict[str, Any]:
        """The attributes of the fitted estimator."""
        try:
            self._plan(self._arguments)
        except (MemoryError, Warning, UnknownCategoryError):
            raise
        except Exception as error:
            if self._path is not None or _has_batches(self._arguments):
                raise
            obstacle = f"{type(error).__name__}: {error}"
        else:
            self._open_checkpoint()
            with self._checkpoint or contextlib.nullcontext():
                fitted = with_backoff(self._attempt, self._shrink, HOST)
            del self._data, self._planner
            return fitted
        return self._fit_unplanned(obstacle)

    def _fit_unplanned(self, obstacle: str) -> dict[str, Any]:
        """Hand XGBoost a call that could not be sized. Nearly always it is a bad one, and XGBoost says why."""
        twin, run = copy.copy(self._estimator), self._run
        try:
            self._upstream_fit(twin, **self._arguments)
        except Exception as error:
            error.add_note(f"safefit could not plan this fit either. {obstacle}")
            raise
        run.strategy, run.steps = "as XGBoost does it, unplanned", twin.get_booster().num_boosted_rounds()
        run.fall_back(f"This fit could not be planned, so it was not held to a memory budget. {obstacle}")
        return vars(twin)

    def _plan(self, arguments: dict[str, Any], on_gpu: bool | None = None) -> None:
        self._data = Data(self._estimator, arguments)
        self._planner = Planner(self._estimator, self._data, self._limit, on_gpu)
        self._run.budget = self._planner.budget

    def _open_checkpoint(self) -> None:
        if self._path is None:
            return
        data = self._data if self._data.sources else Data(self._estimator, moved_to_host(self._arguments))
        if not data.sources:
            raise TypeError("A checkpoint needs data that safefit can read: NumPy, SciPy, CuPy or a DataFrame.")
        model = model_identity(self._estimator, self._arguments.get("xgb_model"))
        identity = {"model": model, "data": data_identity(data, self._arguments)}
        self._checkpoint = SavedRounds(Checkpoint(self._path, "XGBoost fit", identity), self._estimator)

    def _shrink(self) -> None:
        run, planner = self._run, self._planner
        if planner.shrink():
            run.note(f"Ran out of memory, and started again: {planner.strategy}.")
        elif planner.route.on_gpu:
            self._plan(moved_to_host(self._arguments), on_gpu=False)
        else:
            raise run.ran_out("Free some memory, or lower max_depth or max_bin.")
        self._rewind_callbacks()
        self._random_state = copy.deepcopy(self._unused_random_state)

    def _attempt(self) -> dict[str, Any]:
        """The attributes of the fitted estimator."""
        estimator, planner, run = self._estimator, self._planner, self._run
        run.strategy, run.steps = planner.strategy, 0
        if planner.left_the_gpu:
            run.fall_back(LEFT_THE_GPU)
        planned = estimator.get_num_boosting_rounds()
        rounds = Rounds(run, planned, planner.choice.tree_room)
        with contextlib.ExitStack() as cleanup:
            changes = {"random_state": self._random_state, **self._matrix_hook(cleanup)}
            if not is_forest(estimator):  # It has one round, and refuses callbacks.
                changes["callbacks"] = [rounds, *(estimator.callbacks or ())]
            if planner.route.cache and "max_cached_hist_node" not in given_parameters(estimator):
                changes["kwargs"] = getattr(estimator, "kwargs", {}) | {"max_cached_hist_node": planner.route.cache}
            if planner.left_the_gpu:
                changes["device"] = "cpu"
            twin = copy.copy(estimator)
            vars(twin).update(changes)
            if self._checkpoint is None:
                self._upstream_fit(twin, **self._data.arguments)
            else:
                (self._train_saving_at_the_end if is_forest(twin) else self._train_saving_rounds)(
                    twin, self._checkpoint
                )
        self._data.coding.record_in(twin.get_booster())
        run.steps = planned if is_forest(estimator) else run.steps
        if rounds.outgrown:
            run.end("stopped", "more trees would outgrow the budget")
        else:
            run.end("finished", stop_reason(twin.get_booster(), run.steps, planned))
        return {name: value for name, value in vars(twin).items() if name not in changes}

    def _train_saving_rounds(self, twin: Any, checkpoint: SavedRounds) -> None:
        arguments, planned, progress = dict(self._data.arguments), twin.get_num_boosting_rounds(), None
        if (saved := checkpoint.load()) is not None:
            arguments["xgb_model"], progress = resuming.booster_in(saved), saved.progress
            self._run.steps = self._run.resumed_at = progress["steps"]
            twin.callbacks[0].count_saved(len(saved.payload))
            del saved
        callbacks = twin.callbacks + resuming.implied_callbacks(twin, arguments.get("verbose", not self._data.ranking))
        saver = resuming.Resuming(callbacks, planned, progress, self._pace, checkpoint.store)
        twin.callbacks, twin.early_stopping_rounds = [saver], None
        try:
            self._upstream_fit(twin, **arguments | {"verbose": False})
        except KeyboardInterrupt:
            saver.save()
            raise
        twin.early_stopping_rounds = self._estimator.early_stopping_rounds

    def _train_saving_at_the_end(self, twin: Any, checkpoint: SavedRounds) -> None:
        """XGBoost grows a whole forest in one round."""
        if (saved := checkpoint.load()) is None:
            self._upstream_fit(twin, **self._data.arguments)
            scores = getattr(twin, "evals_result_", {}) if self._arguments.get("eval_set") else {}
            checkpoint.store(resuming.saved_form(twin.get_booster(), 1, scores))
            return
        twin.get_num_boosting_rounds, self._run.resumed_at = lambda: 0, 1
        self._upstream_fit(twin, **self._data.arguments | {"xgb_model": resuming.booster_in(saved)})
        del twin.get_num_boosting_rounds
        vars(twin).update({"evals_result_": scores} if (scores := saved.progress["scores"]) else {})

    def _matrix_hook(self, cleanup: contextlib.ExitStack) -> dict[str, Any]:
        """The private method through which XGBoost's `fit` makes each matrix, and what to call instead."""
        estimator, data, planner = self._estimator, self._data, self._planner
        name, route = "_create_ltr_dmatrix" if data.ranking else "_create_dmatrix", planner.route
        folder: Path | None = None
        if route.matrix == "pages":
            sizes = [
                (page_count(each, planner.shapes[0], route), page_bytes(each, planner.shapes[0], route))
                for each in planner.shapes
            ]
            folder = cleanup.enter_context(page_folder(sum(count * size for count, size in sizes)))

        def whole(**given: Any) -> xgboost.DMatrix:
            with interrupts_deferred():
                matrix = getattr(estimator, name)(**data.whole(given))
            if planner.choice.estimate > min(_WORTH_TRIMMING, planner.budget // 2):
                HOST.trim()
            return matrix

        def from_chunks(ref: Any, **given: Any) -> xgboost.DMatrix:
            index = data.index_of(given["data"])
            source, shape = data.sources[index], planner.shapes[index]
            if data.ranking and given["group"] is None and given["qid"] is None and source.qid is None:
                raise ValueError("Ranking needs the queries. Pass `qid` or `group`, or give X a `qid` column.")
            pages = None if folder is None else (folder / "matrix", sizes[index][1])
            settings = {"ref": ref, "nthread": estimator.n_jobs, "max_bin": estimator.max_bin}
            rows = route.chunk_rows(shape, planner.shapes[0].widest_column)
            matrix = matrix_from_chunks(source, data.coding, rows, pages, settings, given)
            if pages:
                cleanup.callback(matrix.__del__)  # It maps its pages, and a traceback could keep it alive.
            HOST.trim()
            return matrix

        return {name: whole if route.matrix == "whole" else from_chunks}


def _has_batches(arguments: dict[str, Any]) -> bool:
    """Whether the call uses a form that is safefit's own, of which XGBoost would make nothing."""
    sets = arguments.get("eval_set")
    return "y" not in arguments or any(map(is_batches, [arguments["X"], *(sets if isinstance(sets, list) else ())]))
