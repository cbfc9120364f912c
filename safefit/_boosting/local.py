"""Training in this process, through XGBoost's own `fit`, and again with less when memory runs out."""

import contextlib
import copy
from collections.abc import Callable

from xgboost import DMatrix
from xgboost.callback import TrainingCallback

from safefit._boosting.callbacks import TreeBudget, snapshot
from safefit._boosting.checkpoint.identity import LOCAL_FIT, data_identity
from safefit._boosting.checkpoint.store import BoosterCheckpoint
from safefit._boosting.data.datasets import Datasets, moved_to_host
from safefit._boosting.data.matrices import interrupts_deferred, matrix_from_chunks
from safefit._boosting.data.pages import page_folder
from safefit._boosting.planning.ladder import Ladder
from safefit._boosting.upstream import BaseModel, Keywords, XGBModel, given_parameters
from safefit._core.backoff import with_backoff
from safefit._core.checkpoint.file import Saved
from safefit._core.memory.host import HOST
from safefit._core.memory.sizes import MIB, Limit
from safefit._core.run import Run

_WORTH_TRIMMING = 32 * MIB


class LocalTrainer:
    """The driver's `Trainer` for data that this process can read."""

    kind = LOCAL_FIT

    def __init__(
        self, estimator: XGBModel, upstream_fit: Callable[..., XGBModel], arguments: Keywords, limit: Limit, run: Run
    ) -> None:
        self._estimator, self._upstream_fit, self._arguments = estimator, upstream_fit, arguments
        self._limit, self._run, self._random_state = limit, run, estimator.random_state
        self._ladder = Ladder(estimator, Datasets(estimator, arguments), limit)
        self.memory: Keywords = {}

    def data_identity(self) -> Keywords:
        data = self._ladder.data if self._ladder.data.sources else self._data_on_host()
        if not data.sources:
            raise TypeError("A checkpoint needs data that safefit can read: NumPy, SciPy, CuPy or a DataFrame.")
        return data_identity(data, self._arguments)

    def tree_budget(self, saved_bytes: int) -> TrainingCallback:
        return TreeBudget(self._run, self._estimator.get_num_boosting_rounds(), self._ladder.tree_room, saved_bytes)

    def saver(self, checkpoint: BoosterCheckpoint) -> Callable[[Saved], None]:
        return checkpoint.store

    def supervise(self, attempt: Callable[[], Keywords]) -> Keywords:
        """Retry down the ladder, each time with the callbacks and the random state as the first attempt had them."""
        restore_callbacks, unused_random_state = snapshot(self._estimator.callbacks), copy.deepcopy(self._random_state)

        def shrink() -> None:
            if self._ladder.descend():
                self._run.note(f"Ran out of memory, and started again: {self._ladder.strategy}.")
            elif self._ladder.route.on_gpu:
                self._ladder = Ladder(self._estimator, self._data_on_host(), self._limit, leave_gpu=True)
            else:
                raise self._run.ran_out("Free some memory, or lower max_depth or max_bin.")
            restore_callbacks()
            self._random_state = copy.deepcopy(unused_random_state)

        return with_backoff(attempt, shrink, HOST)

    def train(self, callbacks: list[TrainingCallback], base: BaseModel, file: BoosterCheckpoint | None) -> Keywords:
        ladder, twin = self._ladder, copy.copy(self._estimator)
        self._run.strategy, self._run.budget = ladder.strategy, ladder.budget
        changes: Keywords = {"random_state": self._random_state, "callbacks": callbacks, "early_stopping_rounds": None}
        if ladder.route.cache:
            cache = given_parameters(twin).get("max_cached_hist_node", ladder.route.cache)
            changes["kwargs"] = getattr(twin, "kwargs", {}) | {"max_cached_hist_node": cache}
        for message in ladder.fallbacks:
            self._run.fall_back(message)
            changes["device"] = "cpu"
        with contextlib.ExitStack() as cleanup:
            changes |= self._matrix_hook(cleanup)
            twin.__dict__.update(changes)
            self._upstream_fit(twin, **ladder.data.arguments | {"verbose": False, "xgb_model": base})
        ladder.data.encoder.record_in(twin.get_booster())
        return {name: value for name, value in vars(twin).items() if name not in changes}

    def _data_on_host(self) -> Datasets:
        return Datasets(self._estimator, moved_to_host(self._arguments))

    def _matrix_hook(self, cleanup: contextlib.ExitStack) -> dict[str, Callable[..., DMatrix]]:
        """Name the private method through which XGBoost's `fit` makes each matrix, and what to call instead."""
        estimator, ladder, data, route = self._estimator, self._ladder, self._ladder.data, self._ladder.route
        name = "_create_ltr_dmatrix" if data.ranking else "_create_dmatrix"
        folder = cleanup.enter_context(page_folder(ladder.disk_bytes)) if route.matrix == "pages" else None

        def whole(**given: object) -> DMatrix:
            with interrupts_deferred():
                matrix = getattr(estimator, name)(**data.encoded(given))
            if ladder.estimate > min(_WORTH_TRIMMING, ladder.budget // 2):
                HOST.trim()
            return matrix

        def from_chunks(ref: DMatrix | None, **given: object) -> DMatrix:
            index = next(index for index, source in enumerate(data.sources) if source.X is given["data"])
            shape, train = ladder.shapes[index], ladder.shapes[0]
            pages = (folder / "matrix", route.page_bytes(shape, train)) if folder else None
            settings = {"ref": ref, "nthread": estimator.n_jobs, "max_bin": estimator.max_bin}
            matrix = matrix_from_chunks(data, index, route.chunk_rows(shape, train), pages, settings, given)
            if pages:
                cleanup.callback(matrix.__del__)  # It maps its pages, and a traceback could keep it alive.
            HOST.trim()
            return matrix

        return {name: whole if route.matrix == "whole" else from_chunks}
