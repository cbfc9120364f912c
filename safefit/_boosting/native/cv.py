"""The drop-in for `xgboost.cv`."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np
from xgboost import Booster, DMatrix
from xgboost.callback import EarlyStopping, EvaluationMonitor, TrainingCallback

from safefit._boosting.callbacks import EvalsLog, InOrder
from safefit._boosting.native.call import NativeCall, Parameters, positional_as_in
from safefit._boosting.native.driver import NativeDriver
from safefit._boosting.native.folds import Folds
from safefit._boosting.native.matrices import is_quantised
from safefit._boosting.upstream import Keywords
from safefit._core.memory.host import HOST
from safefit._core.memory.sizes import Limit, MemoryLimit, parse_limit
from safefit._core.reporting.report import Report, attach, report
from safefit._core.serving import upstream_function
from safefit._core.tracebacks import unpinning

# From "test-rmse-mean" and the like to the value in each round.
Scores: TypeAlias = dict[str, list[float]]
Preprocessor: TypeAlias = Callable[[DMatrix, DMatrix, Keywords], tuple[DMatrix, DMatrix, Keywords]]

_upstream_cv = upstream_function("xgboost.training", "cv")
_SHARES = "subsample", "colsample_bytree", "colsample_bylevel", "colsample_bynode"


@unpinning
@positional_as_in(_upstream_cv)
def cv(
    params: Parameters,
    dtrain: DMatrix,
    num_boost_round: int = 10,
    *,
    nfold: int = 3,
    stratified: bool = False,
    folds: Any = None,
    metrics: str | Sequence[str] = (),
    obj: Callable[..., Any] | None = None,
    maximize: bool | None = None,
    early_stopping_rounds: int | None = None,
    fpreproc: Preprocessor | None = None,
    as_pandas: bool = True,
    verbose_eval: bool | int | None = None,
    show_stdv: bool = True,
    seed: int = 0,
    callbacks: Sequence[TrainingCallback] | None = None,
    shuffle: bool = True,
    custom_metric: Callable[..., Any] | None = None,
    memory_limit: MemoryLimit = None,
    to_cpu: bool = True,
    **kwargs: Any,
) -> Any:
    """Cross-validate inside a memory budget. It takes every argument of `xgboost.cv`, and gives the same scores.

    It holds one fold at a time. Early stopping and callbacks see every fold in each round, and sampling draws for all
    folds from one generator, so with those it holds all of them.

    Args:
        memory_limit: Extra working memory that it may take, as for `train`. The slices of `dtrain` count.
        to_cpu: Has no effect, since no booster is returned.
        **kwargs: What only some versions of `xgboost.cv` take, such as `feval`.

    Returns:
        The mean and standard deviation of each score in each round: a DataFrame, or else a dict of lists.
        `safefit.report` takes the DataFrame.

    Raises:
        MemoryBudgetError: If no way of training fits.

    Example:
        scores = safefit.xgboost.cv({"max_depth": 8}, xgboost.DMatrix(X, y), 100, nfold=5, memory_limit="2G")
    """
    limit = parse_limit(memory_limit)
    if not isinstance(dtrain, DMatrix) or is_quantised(dtrain):
        raise (ValueError if isinstance(dtrain, DMatrix) else TypeError)(
            f"`{type(dtrain).__name__}` is not yet supported: cv slices the values of its data. Pass a DMatrix."
        )
    call = NativeCall(params, num_boost_round, obj, custom_metric, callbacks)
    options = kwargs | {"metrics": metrics, "obj": obj, "custom_metric": custom_metric}
    chosen = Folds(dtrain, nfold, stratified, folds, seed, shuffle)
    validation = _Validation(call, chosen, fpreproc, options, verbose_eval, show_stdv, early_stopping_rounds, maximize)
    try:
        scores, made = validation.run(dtrain, limit, bool(early_stopping_rounds or call.callbacks) or _samples(params))
    except _FoldSamples:
        scores, made = validation.run(dtrain, limit, together=True)
    with contextlib.suppress(ImportError):
        if as_pandas:
            import pandas as pd

            attach(made, table := pd.DataFrame.from_dict(scores))
            return table
    return scores


class _FoldSamples(Exception):
    """`fpreproc` has turned sampling on."""


@dataclasses.dataclass
class _Validation:
    """Has XGBoost's own `cv` train the folds, all at once or one by one. They reach it through `fpreproc`."""

    call: NativeCall
    folds: Folds
    preprocess: Preprocessor | None
    options: Keywords
    verbose: int | None
    show_stdv: bool
    patience: int | None
    maximize: bool | None
    random_state: Any = dataclasses.field(default_factory=np.random.get_state)

    def run(self, matrix: DMatrix, limit: Limit, together: bool) -> tuple[Scores, Report]:
        self._together, count = together, len(self.folds) if together else 1
        arguments: Keywords = {"X": matrix, "y": None, "evals": (), "verbose": False}
        arguments |= {"folds_at_once": count, "shares": self.folds.shares}
        NativeDriver(self.call, self._fit, arguments, None, None).fit(limit, to_cpu=False)
        return self._scores, report(self.call)

    def _fit(self, twin: NativeCall, **_: object) -> NativeCall:
        np.random.set_state(self.random_state)  # For `fpreproc`, in a second attempt.
        callbacks, count = list(twin.callbacks or ()), len(self.folds)
        twin._Booster = Booster({"num_feature": 1})  # The driver expects one that can be asked for its rounds.
        tables: list[Scores] = []
        monitors: list[EvaluationMonitor] = (
            [_Monitor(tables, int(self.verbose), self.show_stdv)] if self.verbose else []
        )
        if self._together:
            monitors = [EvaluationMonitor(period=each.period, show_stdv=self.show_stdv) for each in monitors]
            stoppers = [EarlyStopping(rounds=self.patience, maximize=self.maximize)] if self.patience else []
            self._scores = self._train(twin, range(count), [*callbacks, *monitors, *stoppers])
            if stoppers and self._scores:
                twin._Booster.set_attr(best_iteration=min(map(len, self._scores.values())) - 1)
            return twin
        for fold in range(count):
            tables.append(self._train(twin, [fold], [*callbacks, *monitors * (fold == count - 1)]))
            HOST.trim()
        self._scores = {}
        for name in (name.removesuffix("-mean") for name in tables[0] if name.endswith("-mean")):
            rounds_by_fold = list(zip(*(table[f"{name}-mean"] for table in tables), strict=True))
            self._scores[f"{name}-mean"] = [np.mean(each) for each in rounds_by_fold]
            self._scores[f"{name}-std"] = [np.std(each) for each in rounds_by_fold]
        return twin

    def _train(self, twin: NativeCall, folds: Iterable[int], callbacks: list[TrainingCallback]) -> Scores:
        remaining, states = list(folds), [np.random.get_state()]

        def next_fold(_: DMatrix, __: DMatrix, params: Keywords) -> tuple[DMatrix, DMatrix, Keywords]:
            if states:  # XGBoost has just seeded NumPy's generator again, to choose folds that are not used.
                np.random.set_state(states.pop())
            train, test = self.folds.matrices(remaining.pop(0))
            if self.preprocess is not None:
                train, test, params = self.preprocess(train, test, params)
                if not self._together and _samples(params):
                    raise _FoldSamples
            return train, test, params

        return _upstream_cv(
            twin.native_parameters(),
            DMatrix(np.zeros((1, 1)), nthread=1),
            twin.get_num_boosting_rounds(),
            folds=[([0], [0])] * len(remaining),
            fpreproc=next_fold,
            as_pandas=False,
            callbacks=[InOrder(callbacks)],
            **self.options,
        )


class _Monitor(EvaluationMonitor):
    """Prints the scores over all folds, as each round of the last fold ends."""

    def __init__(self, earlier: list[Scores], period: int, show_stdv: bool) -> None:
        super().__init__(period=period, show_stdv=show_stdv)
        self._earlier = earlier

    def after_iteration(self, model: Booster, epoch: int, evals_log: EvalsLog) -> bool:
        def over_folds(name: str, last: float) -> list[tuple[float, float]]:
            scores = [*(table[f"{name}-mean"][epoch] for table in self._earlier), last]
            return [(float(np.mean(scores)), float(np.std(scores)))]

        log: EvalsLog = {
            data: {metric: over_folds(f"{data}-{metric}", scores[-1][0]) for metric, scores in logs.items()}
            for data, logs in evals_log.items()
        }
        return super().after_iteration(model, epoch, log)


def _samples(params: Parameters) -> bool:
    """Tell whether a fold's trees depend on what the other folds have drawn from XGBoost's one random generator."""
    given = {name: value for name, value in dict(params or {}).items() if value is not None}
    if any(_is_on(given.get(name)) for name in ("rate_drop", "one_drop")):
        return True
    draws = (
        any(float(given.get(name, 1)) < 1 for name in _SHARES)
        or given.get("feature_selector") in ("shuffle", "random")
        or given.get("lambdarank_pair_method") == "mean"
    )
    return draws and not _is_on(given.get("seed_per_iteration"))


def _is_on(value: object) -> bool:
    return str(value).lower() not in ("none", "false", "0", "0.0")
