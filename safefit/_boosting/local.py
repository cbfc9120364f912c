"""Training in this process, through XGBoost's own `fit`, and again with less when memory runs out."""

import contextlib
import copy
import sys
from collections.abc import Callable

from xgboost import DMatrix, collective
from xgboost.callback import TrainingCallback

from safefit._boosting.boosters import device_of
from safefit._boosting.callbacks import snapshot
from safefit._boosting.checkpoint.identity import LOCAL_FIT, data_identity
from safefit._boosting.checkpoint.store import BoosterCheckpoint
from safefit._boosting.data.datasets import Datasets, moved_to_host
from safefit._boosting.data.matrices import interrupts_deferred, matrix_from_chunks
from safefit._boosting.data.pages import page_folder
from safefit._boosting.guard import Guard
from safefit._boosting.planning.ladder import Ladder
from safefit._boosting.planning.trees import Bytes
from safefit._boosting.thread import TrainingThread
from safefit._boosting.upstream import (
    BaseModel,
    Keywords,
    XGBModel,
    device_parameter,
    given_parameters,
    names_accelerator,
)
from safefit._core.backoff import with_backoff
from safefit._core.checkpoint.file import Saved
from safefit._core.errors import MemoryBudgetError
from safefit._core.memory.host import HOST
from safefit._core.memory.meter import Meter
from safefit._core.memory.sizes import MIB, Limit
from safefit._core.run import Run
from safefit._core.serving import left_to_upstream
from safefit._core.tracebacks import unpin

_WORTH_TRIMMING = 32 * MIB


class LocalTrainer:
    """The driver's `Trainer` for data that this process can read."""

    kind, ladder_type = LOCAL_FIT, Ladder

    def __init__(
        self, estimator: XGBModel, upstream_fit: Callable[..., XGBModel], arguments: Keywords, limit: Limit, run: Run
    ) -> None:
        self._estimator, self._upstream_fit, self._arguments = estimator, upstream_fit, arguments
        self._limit, self._run, self._random_state = limit, run, estimator.random_state
        self._ladder = self.ladder_type(estimator, arguments, limit)
        self._is_on_gpu = False
        self._guard: Guard | None = None
        self._stop_at: int | None = None
        self.memory: Keywords = {}

    def data_identity(self) -> Keywords:
        data = (
            self._ladder.data
            if self._ladder.data.sources
            else Datasets(self._estimator, moved_to_host(self._arguments))
        )
        if not data.sources:
            raise TypeError("A checkpoint needs data that safefit can read: NumPy, SciPy, CuPy or a DataFrame.")
        return data_identity(data, data.arguments)

    def guard(self, saved: Saved | None) -> TrainingCallback:
        room, rounds, self._guard = self._ladder.room, self._estimator.get_num_boosting_rounds(), None
        self._guard = Guard(
            self._run, rounds, room, room.taken_at_first(saved) if room else Bytes(), True, self._stop_at
        )
        return self._guard

    def saver(self, checkpoint: BoosterCheckpoint) -> Callable[[Saved], None]:
        return checkpoint.store

    def supervise(self, attempt: Callable[[], Keywords]) -> Keywords:
        """Retry down the ladder, each time with the callbacks and the random state as the first attempt had them."""
        restore_callbacks, unused_random_state = snapshot(self._estimator.callbacks), copy.deepcopy(self._random_state)
        ladder, card, already_handling = self._ladder, self._ladder.card, sys.exception()

        def rewind() -> None:
            restore_callbacks()
            self._random_state = copy.deepcopy(unused_random_state)

        def guarded() -> Keywords:
            while True:
                try:
                    return attempt()
                except MemoryBudgetError as error:
                    if not self._makes_do():
                        raise
                    unpin(error, already_handling)
                HOST.trim()
                rewind()

        def shrink() -> None:
            fallbacks = ladder.fallbacks
            if not ladder.descend():
                raise self._run.ran_out("Free some memory, or lower max_depth or max_bin.")
            if ladder.fallbacks == fallbacks:
                self._run.note(f"Ran out of memory, and started again: {ladder.strategy}.")
            rewind()

        if card is None:
            return with_backoff(guarded, shrink, HOST)
        meter = Meter(card, steady=True)
        try:
            attributes = with_backoff(guarded, shrink, card)
        finally:
            peak = meter.stop()
        if self._is_on_gpu:
            self.memory = {
                "device": card.name,
                "peak_bytes": peak,
                "kept_bytes": min(peak, max(0, meter.held())),
                "limit_bytes": ladder.budget.card,
                "_memory_trace": meter.trace.packed(),
            }
        return attributes

    def train(self, callbacks: list[TrainingCallback], base: BaseModel, file: BoosterCheckpoint | None) -> Keywords:
        ladder, twin = self._ladder, copy.copy(self._estimator)
        self._run.strategy, self._run.budget = ladder.strategy, ladder.budget.host
        if not ladder.shapes:
            left_to_upstream("XGBoost reads this kind of data itself")
        for message in (*ladder.fallbacks, *ladder.data.warnings):
            self._run.fall_back(message)
        # A collective that the user has set up belongs to the calling thread.
        thread = TrainingThread() if ladder.card and not collective.is_distributed() else None
        callbacks = [thread, *callbacks] if thread else callbacks
        changes: Keywords = {"random_state": self._random_state, "callbacks": callbacks, "early_stopping_rounds": None}
        native = getattr(twin, "kwargs", {})
        if ladder.route.cache and "max_cached_hist_node" not in given_parameters(twin):
            changes["kwargs"] = native = native | {"max_cached_hist_node": ladder.route.cache}
        if ladder.left_the_gpu:  # In XGBoost 2, two more parameters may ask for a GPU.
            method = "hist" if twin.tree_method == "gpu_hist" else twin.tree_method
            changes |= {"device": "cpu", "tree_method": method, "kwargs": native | {"gpu_id": None}}
        arguments = ladder.data.arguments | {"verbose": False, "xgb_model": base}
        with contextlib.ExitStack() as cleanup:
            name, build = self._matrix_hook(cleanup)
            changes[name] = thread.on_caller(build) if thread and ladder.data.streamed else build
            twin.__dict__.update(changes)
            if thread:
                thread.run(lambda: self._upstream_fit(twin, **arguments))
            else:
                self._upstream_fit(twin, **arguments)
        ladder.data.encoder.record_in(twin.get_booster())
        if names_accelerator(device_parameter(twin)):
            self._check_device(device_of(twin.get_booster()))
        return {name: value for name, value in vars(twin).items() if name not in changes}

    def _makes_do(self) -> bool:
        """After trees outgrew the budget, find them more room, or else settle for the rounds before that."""
        if (guard := self._guard) is None or guard.outgrown_at is None:
            return False
        if guard.roomier:
            self._ladder.move_to(guard.roomier)
            self._run.note(f"The trees needed more room, so it started again: {self._ladder.strategy}.")
            return True
        # The round that was too large cannot be taken back: a slice of a booster loses the names of its categories.
        self._stop_at = guard.outgrown_at
        return self._stop_at > 0

    def _check_device(self, used: str | None) -> None:
        """Say so if a fit that asked for an accelerator did not run where it was asked to, or where it was planned."""
        ladder, run = self._ladder, self._run
        self._is_on_gpu = names_accelerator(used) if used else bool(ladder.card)
        if self._is_on_gpu != bool(ladder.card):
            run.strategy = f"{ladder.strategy.rpartition(', ')[0]}, on {used if self._is_on_gpu else 'the CPU'}"
            (run.fall_back if self._limit.given else run.note)(
                f"XGBoost trained on {used}, but the fit was planned for {(ladder.card or HOST).name}, so it was not "
                "held to a memory budget."
            )
        elif ladder.why_no_card:
            run.note(f"XGBoost was asked for a GPU, and trained on the CPU, because {ladder.why_no_card}.")

    def _matrix_hook(self, cleanup: contextlib.ExitStack) -> tuple[str, Callable[..., DMatrix]]:
        """Name the private method through which XGBoost's `fit` makes each matrix, and what to call instead."""
        estimator, ladder, data, route = self._estimator, self._ladder, self._ladder.data, self._ladder.route
        name = "_create_ltr_dmatrix" if data.ranking else "_create_dmatrix"
        folder = cleanup.enter_context(page_folder(ladder.disk_bytes)) if route.matrix == "pages" else None

        def whole(**given: object) -> DMatrix:
            with interrupts_deferred():
                matrix = getattr(estimator, name)(**data.encoded(given))
            if ladder.estimate > min(_WORTH_TRIMMING, ladder.budget.host // 2):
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

        return name, whole if route.matrix == "whole" else from_chunks
