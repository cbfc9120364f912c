"""The drop-in for `xgboost.train`."""

import os
from collections.abc import Callable, Sequence
from typing import Any

from xgboost import Booster, DMatrix
from xgboost.callback import TrainingCallback

from safefit._boosting.callbacks import EvalsLog
from safefit._boosting.native.call import NativeCall, Parameters, positional_as_in
from safefit._boosting.native.driver import NativeDriver
from safefit._boosting.upstream import BaseModel
from safefit._core.checkpoint.file import CheckpointPath
from safefit._core.memory.sizes import MemoryLimit, parse_limit
from safefit._core.reporting.report import attach, report
from safefit._core.serving import upstream_function
from safefit._core.tracebacks import unpinning

_upstream_train = upstream_function("xgboost.training", "train")


@unpinning
@positional_as_in(_upstream_train)
def train(
    params: Parameters,
    dtrain: DMatrix,
    num_boost_round: int = 10,
    *,
    evals: Sequence[tuple[DMatrix, str]] | None = None,
    obj: Callable[..., Any] | None = None,
    maximize: bool | None = None,
    early_stopping_rounds: int | None = None,
    evals_result: EvalsLog | None = None,
    verbose_eval: bool | int | None = True,
    xgb_model: Booster | str | os.PathLike[str] | bytearray | None = None,
    callbacks: Sequence[TrainingCallback] | None = None,
    custom_metric: Callable[..., Any] | None = None,
    memory_limit: MemoryLimit = None,
    checkpoint: CheckpointPath = None,
    checkpoint_every: int | None = None,
    to_cpu: bool = True,
    **kwargs: Any,
) -> Booster:
    """Train a booster inside a memory budget. It takes every argument of `xgboost.train`, and grows the same trees.

    Args:
        memory_limit: Extra working memory that training may take, beside the matrices as they were passed: bytes, a
            string such as "512MiB", or a float in (0, 1] as a share of what is free. None is a safe share of that.
        checkpoint: A file to save the rounds in. The same call goes on from it.
        checkpoint_every: The rounds between two saves. By default they are timed so that saving costs little.
        to_cpu: Pass False to leave the booster on the device that it trained on.
        **kwargs: What only some versions of `xgboost.train` take, such as `feval`.

    Returns:
        An `xgboost.Booster` on the CPU. `safefit.report(booster)` says what training took.

    Raises:
        MemoryBudgetError: If no way of training fits.
        ValueError: For a malformed `memory_limit`, or the checkpoint of another fit.

    Example:
        booster = safefit.xgboost.train({"max_depth": 8}, xgboost.DMatrix(X, y), 100, memory_limit="2G")
    """
    limit = parse_limit(memory_limit)
    history: EvalsLog = {}
    call = NativeCall(params, num_boost_round, obj, custom_metric or kwargs.get("feval"), callbacks)
    call.early_stopping_rounds, call.maximize = early_stopping_rounds, maximize

    def fit(twin: NativeCall, X: DMatrix, y: None, evals: object, verbose: int, xgb_model: BaseModel) -> NativeCall:
        history.clear()
        twin._Booster = _upstream_train(
            twin.native_parameters(),
            X,
            num_boost_round,
            evals=evals,
            obj=obj,
            maximize=maximize,
            early_stopping_rounds=twin.early_stopping_rounds,
            evals_result=history,
            verbose_eval=verbose,
            xgb_model=xgb_model,
            callbacks=twin.callbacks,
            custom_metric=custom_metric,
            **kwargs,
        )
        return twin

    arguments = {"X": dtrain, "y": None, "evals": list(evals or ()), "verbose": verbose_eval, "xgb_model": xgb_model}
    NativeDriver(call, fit, arguments, checkpoint, checkpoint_every).fit(limit, to_cpu)
    if evals_result is not None:
        evals_result.update(history)
    attach(report(call), booster := call.get_booster())
    return booster
