"""Training on a thread that then ends, which is the only way to free the cache that XGBoost keeps on a GPU."""

import contextlib
import contextvars
import functools
import os
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import xgboost
from xgboost.callback import TrainingCallback

from safefit._boosting.callbacks import EvalsLog


class TrainingThread(TrainingCallback):
    """Runs one attempt at a fit. As the fit's first callback, it ends the training when the caller is interrupted."""

    def __init__(self) -> None:
        self._requests: SimpleQueue[Callable[[], xgboost.DMatrix] | None] = SimpleQueue()
        self._replies: SimpleQueue[xgboost.DMatrix | None] = SimpleQueue()
        self._is_abandoned = False

    def run(self, train: Callable[[], object]) -> None:
        """Call `train` with the caller's settings, and return when its thread is gone."""
        # Each of these belongs to the calling thread.
        settings = [xgboost.config_context(**xgboost.get_config())]
        if cupy := sys.modules.get("cupy"):
            settings += [cupy.cuda.Device(), cupy.cuda.get_current_stream()]

        context = contextvars.copy_context()

        def work() -> None:
            with contextlib.ExitStack() as stack:
                for setting in settings:
                    stack.enter_context(setting)
                train()

        with ThreadPoolExecutor(1, "safefit-train") as thread:
            native_id, training = thread.submit(threading.get_native_id).result(), thread.submit(context.run, work)
            try:
                training.add_done_callback(lambda _: self._requests.put(None))
                for request in iter(self._requests.get, None):
                    self._replies.put(request())
            finally:
                self._is_abandoned = True
                self._replies.put(None)
        # Before Python 3.13, `join` returns while the thread's native destructors have yet to run.
        while os.path.exists(f"/proc/self/task/{native_id}"):
            time.sleep(0.001)
        training.result()

    def on_caller(self, build: Callable[..., xgboost.DMatrix]) -> Callable[..., xgboost.DMatrix]:
        """Make a function run on the calling thread, to which a reader of batches may be tied, as SQLite's is."""

        def relayed(**arguments: object) -> xgboost.DMatrix:
            self._requests.put(functools.partial(build, **arguments))
            if (matrix := self._replies.get()) is None:
                raise KeyboardInterrupt
            return matrix

        return relayed

    def before_iteration(self, model: xgboost.Booster, epoch: int, evals_log: EvalsLog) -> bool:
        if self._is_abandoned:
            raise KeyboardInterrupt
        return False
