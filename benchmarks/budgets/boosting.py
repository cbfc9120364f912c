"""The boosting jobs: fits, the native API and predictions, for every booster, objective and kind of table."""

import dataclasses
import functools
import random
import re
import tempfile
from types import SimpleNamespace
from typing import Any

import numpy as np
import pandas as pd
import threadpoolctl
import xgboost

import safefit
import safefit.xgboost
from benchmarks.budgets import boosting_tables as tables
from benchmarks.budgets.job import Job, draw_limit, log_uniform
from benchmarks.harness import MIB
from safefit._core.memory.sizes import parse_limit

_ROUNDING = 1e-4
_SECONDS = 0.3  # For the rounds of a job, by a rough count of their work.
_QUERY_ROWS, _BATCH_ROWS, _SAMPLE_ROWS = 25, 3000, 400
_REGRESSIONS = (
    "reg:squarederror",
    "reg:absoluteerror",
    "reg:pseudohubererror",
    "reg:gamma",
    "reg:tweedie",
    "count:poisson",
    "survival:cox",
    "custom",
)
_RANKINGS = ("rank:ndcg", "rank:pairwise", "rank:map")
_ADAPTIVE = ("reg:absoluteerror", "reg:quantileerror")  # They refit their leaves, which not every method can.
_MANY_OUTPUTS = ("multi:softprob", "multi:softprob", "reg:squarederror", "reg:quantileerror", "binary:logistic")


@functools.cache
def _folder() -> tempfile.TemporaryDirectory[str]:
    """Make the folder for all tables. The forks are killed, so the process that was warmed has to remove it."""
    return tempfile.TemporaryDirectory()


def _pseudo_huber(labels: np.ndarray, margins: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    error = margins - labels
    return error / np.sqrt(1 + error**2), np.ones_like(error)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Boosting(Job):
    """`noise` is 0 for a target that small trees can fit. `trees` are rounds or, in a forest, parallel trees."""

    table: str
    rows: int
    columns: int
    levels: int
    objective: str
    outputs: int
    noise: float
    trees: int
    parameters: dict[str, Any]

    def prepare(self, ours: bool) -> SimpleNamespace:
        """A tiny call of the same kind starts the libraries' threads and pools."""
        tiny = dataclasses.replace(self, rows=max(100, 2 * self.outputs), columns=min(self.columns, 12), trees=1)
        tiny = dataclasses.replace(tiny, levels=3, limit=2048 * MIB, parameters=self.parameters | {"max_depth": 2})
        (tiny.safefit if ours else tiny.upstream)(tiny.data(ours))
        return self.data(ours)

    def data(self, ours: bool) -> SimpleNamespace:
        folder = tempfile.TemporaryDirectory(dir=_folder().name)
        X, signal = tables.table(self.table, self.rows, self.columns, self.levels, folder.name)
        return SimpleNamespace(X=X, y=self._targets(signal), folder=folder)

    def _targets(self, signal: np.ndarray) -> np.ndarray:
        wide = self.outputs if self.objective in ("reg:squarederror", "binary:logistic") else 1
        score = (signal[:, :1] > 0) + 0.5 * np.sign(signal[:, 1:2]) + self.noise * signal[:, :1] * signal[:, 2:]
        score = (score + self.noise * np.random.default_rng(1).standard_normal((self.rows, wide))).squeeze()
        if self.objective == "multi:softprob":
            return np.argsort(np.argsort(score + 1e-3 * signal[:, 0])) * self.outputs // self.rows
        if self.objective in ("binary:logistic", *_RANKINGS):
            return (score > 0.5).astype(np.int8)
        return np.exp(score / 4)

    def native_parameters(self) -> dict[str, Any]:
        own: dict[str, Any] = {} if self.objective == "custom" else {"objective": self.objective}
        if self.objective == "reg:quantileerror":
            own["quantile_alpha"] = np.linspace(0.1, 0.9, self.outputs)
        return self.parameters | own

    def estimator(self, library: Any, is_forest: bool = False) -> Any:
        parameters = self.native_parameters() | ({"memory_limit": self.limit} if library is safefit else {})
        parameters.setdefault("objective", _pseudo_huber)
        kind = "Classifier" if self.objective in ("multi:softprob", "binary:logistic") else "Regressor"
        name = "XGBRanker" if self.objective in _RANKINGS else f"XGB{'RF' * is_forest}{kind}"
        categorical = self.table in tables.CATEGORICAL
        return getattr(library, name)(n_estimators=self.trees, n_jobs=1, enable_categorical=categorical, **parameters)

    def queries(self, rows: int) -> dict[str, Any]:
        return {"qid": np.arange(rows) // _QUERY_ROWS} if self.objective in _RANKINGS else {}

    def mismatch(self, ours: Any, theirs: Any, is_approximate: bool) -> str:
        if ours.shape != theirs.shape:
            return f"the answer has the shape {ours.shape}, not {theirs.shape}"
        if np.array_equal(ours, theirs, equal_nan=True):  # Both may have diverged.
            return ""
        error = np.abs(ours - theirs).max() / max(np.abs(theirs).max(), 0.01)
        return "" if error <= _ROUNDING else f"the answer is off by {error:.2g}"

    def remedied(self, error: safefit.MemoryBudgetError) -> list[Job]:
        jobs = super().remedied(error)
        for name, value in re.findall(r"(?:[Ll]ower|[Ss]et) (\w+) to '?(\w+)", error.remedy):
            value = int(value) if value.isdigit() else value
            if name in ("n_estimators", "num_boost_round"):
                jobs.append(dataclasses.replace(self, trees=value))
            else:
                jobs.append(dataclasses.replace(self, parameters=self.parameters | {name: value}))
        if share := re.search(r"(\d+)% of the rows", error.remedy):
            jobs.append(dataclasses.replace(self, rows=self.rows * int(share[1]) // 100))
        return jobs


def _finished(model: Any, limit: int) -> Any:
    """Count a fit that stopped short of its rounds as a refusal. Its warning has the same remedies."""
    if (report := safefit.report(model)).status == "stopped":
        warning = report.fallbacks[-1]
        raise safefit.MemoryBudgetError(
            parse_limit(re.findall(r"[\d.]+ [MGT]iB", warning)[1]).size or 0, limit, warning
        )
    return model


def _whole(X: Any) -> Any:
    return pd.read_parquet(X) if isinstance(X, str) else X.collect() if hasattr(X, "collect") else X


def _first_rows(X: Any) -> Any:
    X = _whole(X)
    return X.tocsr()[:_SAMPLE_ROWS] if hasattr(X, "tocsr") else X[:_SAMPLE_ROWS]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Fit(_Boosting):
    """`extra` is "forest", "weights", "evaluation", "continued" or nothing."""

    extra: str

    def data(self, ours: bool) -> SimpleNamespace:
        data = super().data(ours)
        data.options = self.queries(self.rows) | {"verbose": False}
        if self.extra == "weights":
            data.options["sample_weight"] = 1.0 + np.arange(self.rows) % 3
        if self.extra == "evaluation":
            other = dataclasses.replace(self, rows=max(self.rows // 2, self.outputs), extra="").data(ours)
            data.other, data.options["eval_set"] = other, [(_whole(other.X), other.y)]
        if self.extra == "continued":
            data.options["xgb_model"] = self.upstream(data).get_booster()
        return data

    def upstream(self, data: SimpleNamespace) -> Any:
        return self.estimator(xgboost, self.extra == "forest").fit(_whole(data.X), data.y, **data.options)

    def safefit(self, data: SimpleNamespace) -> Any:
        X, y = data.X, data.y
        if self.table == "batches":
            X, y = [(X[at : at + _BATCH_ROWS], y[at : at + _BATCH_ROWS]) for at in range(0, len(y), _BATCH_ROWS)], None
        return _finished(self.estimator(safefit, self.extra == "forest").fit(X, y, **data.options), self.limit)

    def answer(self, data: SimpleNamespace, model: Any) -> np.ndarray:
        return model.predict(_first_rows(data.X), output_margin=True)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Native(_Boosting):
    """`call` is "train", "train quantised", "cv" or "cv with early stopping". The matrix is built beforehand."""

    call: str

    def data(self, ours: bool) -> SimpleNamespace:
        data = super().data(ours)
        options = self.queries(self.rows) | {"enable_categorical": True, "nthread": 1}
        if self.call == "train quantised":
            data.matrix = xgboost.QuantileDMatrix(data.X, data.y, max_bin=self.parameters.get("max_bin"), **options)
        else:
            data.matrix = xgboost.DMatrix(data.X, data.y, **options)
        return data

    def upstream(self, data: SimpleNamespace, library: Any = xgboost, **options: Any) -> Any:
        parameters = self.native_parameters() | {"nthread": 1}
        parameters |= {"num_class": self.outputs} if self.objective == "multi:softprob" else {}
        if self.objective == "custom":
            options["obj"] = lambda margins, matrix: _pseudo_huber(matrix.get_label(), margins)
        if self.call == "cv with early stopping":
            options["early_stopping_rounds"] = 3
        return getattr(library, self.call.split()[0])(parameters, data.matrix, self.trees, **options)

    def safefit(self, data: SimpleNamespace) -> Any:
        return _finished(self.upstream(data, safefit.xgboost, memory_limit=self.limit), self.limit)

    def answer(self, data: SimpleNamespace, result: Any) -> np.ndarray:
        if isinstance(result, pd.DataFrame):
            return result.to_numpy()
        return result.predict(xgboost.DMatrix(_first_rows(data.X), enable_categorical=True), output_margin=True)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Predict(_Boosting):
    method: str | None

    def data(self, ours: bool) -> SimpleNamespace:
        data = super().data(ours)
        sample = _first_rows(data.X)
        labels = np.arange(sample.shape[0]) % self.outputs if self.objective == "multi:softprob" else data.y
        data.model = self.estimator(xgboost).fit(sample, labels[:_SAMPLE_ROWS], **self.queries(sample.shape[0]))
        return data

    def upstream(self, data: SimpleNamespace) -> np.ndarray:
        X, model = _whole(data.X), data.model
        if self.method == "contributions":
            matrix = xgboost.DMatrix(X, enable_categorical=True, nthread=1)
            return model.get_booster().predict(matrix, pred_contribs=True)
        if self.method == "margin":
            return model.predict(X, output_margin=True)
        return getattr(model, self.method or "predict")(X)

    def safefit(self, data: SimpleNamespace) -> Any:
        return safefit.predict(data.model, data.X, method=self.method, memory_limit=self.limit, progress=False).mean

    def uncounted(self, result: np.ndarray) -> int:
        return int(result.nbytes)

    def answer(self, data: SimpleNamespace, result: np.ndarray) -> np.ndarray:
        return np.array(result[:: 1 + result.size // 20_000], np.float64)


def draw(rng: random.Random) -> Job:
    kind = rng.choices([Fit, Native, Predict], [6, 2, 2])[0]
    while (common := _draw_common(rng, kind)) is None:
        pass
    parameters, objective, outputs = common["parameters"], common["objective"], common["outputs"]
    if kind is Native:
        call = rng.choice(["train", "cv", "cv with early stopping", *["train quantised"] * _is_hist(parameters)])
        return Native(**common | {"trees": max(1, common["trees"] // (3 if "cv" in call else 1))}, call=call)
    if kind is Predict:
        methods = [None, "margin", *["predict_proba"] * 2 * (objective in ("multi:softprob", "binary:logistic"))]
        if parameters.get("booster") != "gblinear" and "multi_strategy" not in parameters:
            methods += ["apply", *["contributions"] * (outputs * common["columns"] * common["rows"] < 1e7)]
        small = {name: value for name, value in parameters.items() if name != "num_parallel_tree"} | {"max_depth": 3}
        return Predict(**common | {"trees": 2, "parameters": small}, method=rng.choice(methods))
    extras = ["", "continued"]
    if objective not in (*_RANKINGS, "custom") and common["table"] != "batches":
        extras += ["weights", "evaluation"]
    if _is_hist(parameters) and not {"booster", "num_parallel_tree"} & {*parameters}:
        extras += ["forest"] * (objective not in (*_RANKINGS, *_ADAPTIVE))
    return Fit(**common, extra=rng.choice(extras))


def _draw_common(rng: random.Random, kind: type) -> dict[str, Any] | None:
    """Draw what every kind of job has, or nothing if one round of it would take too long."""
    shape = rng.choice(["long", "wide", "many outputs"])
    objectives = _MANY_OUTPUTS if shape == "many outputs" else (*_REGRESSIONS, *_RANKINGS, *["binary:logistic"] * 3)
    objective = rng.choice(objectives)
    outputs = log_uniform(rng, 3, 200 if objective == "multi:softprob" else 30) if shape == "many outputs" else 1
    parameters = _draw_parameters(rng, objective, outputs)
    is_hist, is_linear = _is_hist(parameters), parameters.get("booster") == "gblinear"

    left_out = {"parquet", "lazy"} if kind is Native else set()
    left_out |= {"batches"} if kind is not Fit or not is_hist or objective in _RANKINGS else set()
    if is_linear or parameters["tree_method"] == "exact" or "multi_strategy" in parameters:
        left_out |= {*tables.CATEGORICAL}
    table = rng.choice([each for each in [*tables.KINDS, *tables.SPARSE, "csr", "categories"] if each not in left_out])

    columns = width = log_uniform(rng, 100, 1500) if shape == "wide" else log_uniform(rng, 2, 40)
    if table in tables.SPARSE:
        columns, width = log_uniform(rng, 30, 200_000 if shape == "wide" else 2000), tables.VALUES_A_SPARSE_ROW
    values = log_uniform(rng, 6e5, 3e6) * (4 if kind is Predict else 1 if is_hist else 0.3)
    rows, levels = max(500, int(values / (width + 2 * outputs))), log_uniform(rng, 3, 20_000)

    bins = min(rows * width, columns * min(rows, parameters.get("max_bin", 256)))
    bins += 3 * levels * (table in tables.CATEGORICAL)
    leaves = min(parameters.get("max_leaves", rows // 8), 2 ** (parameters.get("max_depth", 6) or 20))
    by_rows = rows * (width + (100 if objective in (*_RANKINGS, *_ADAPTIVE, "survival:cox") else 20))
    a_tree = by_rows * (5e-9 if is_hist or is_linear else 6e-8) + leaves * (2e-8 * bins + 2e-5) * (not is_linear)
    a_round = outputs * parameters.get("num_parallel_tree", 1) * a_tree
    if a_round > 2 * _SECONDS and kind is not Predict:
        return None
    return {
        "limit": draw_limit(rng),
        "table": table,
        "rows": rows,
        "columns": columns,
        "levels": levels,
        "objective": objective,
        "outputs": outputs,
        "noise": rng.choice([0.0, 0.3, 1.0]),
        "trees": max(1, min(6 if parameters.get("booster") == "dart" else 300, int(_SECONDS / a_round))),
        "parameters": parameters,
    }


def _is_hist(parameters: dict[str, Any]) -> bool:
    return parameters.get("tree_method") == "hist"


def _draw_parameters(rng: random.Random, objective: str, outputs: int) -> dict[str, Any]:
    booster = rng.choices(["gbtree", "dart", "gblinear"], [8, 1, 1])[0]
    is_adaptive = objective in _ADAPTIVE
    if booster == "gblinear" and not is_adaptive:
        return {"booster": booster, "updater": rng.choice(["shotgun", "coord_descent"])}
    method = rng.choices(["hist", "approx", "exact"], [6, 1, 0 if is_adaptive else 1])[0]
    parameters: dict[str, Any] = {"tree_method": method, "max_depth": rng.choice([1, 3, 6, 6, 8, 10, 14])}
    options: list[dict[str, Any]] = [
        {"subsample": 0.7, "colsample_bynode": 0.8},
        {"max_bin": rng.choice([16, 64, 1024])},
        {"min_child_weight": rng.choice([0, 30])},
    ]
    if not is_adaptive:
        options.append({"num_parallel_tree": log_uniform(rng, 2, 30)})
    if method != "exact":
        options.append({"grow_policy": "lossguide", "max_depth": 0, "max_leaves": log_uniform(rng, 4, 2000)})
    if method == "hist" and booster == "gbtree" and outputs > 1 and not is_adaptive:
        options += [{"multi_strategy": "multi_output_tree"}] * 2
    for option in options:
        parameters |= option if rng.random() < 0.2 else {}
    return parameters | ({"booster": "dart", "rate_drop": 0.2} if booster == "dart" else {})


def warm() -> None:
    threadpoolctl.threadpool_limits(1)
    common = {"limit": 24 * MIB, "rows": 300, "columns": 3, "levels": 3, "outputs": 1, "noise": 1.0, "trees": 2}
    common |= {"objective": "binary:logistic", "parameters": {"max_depth": 12}, "table": "float32"}
    for job in (Fit(**common, extra=""), Native(**common, call="cv"), Predict(**common, method=None)):
        job.upstream(job.data(False))
        job.safefit(job.data(True))
