"""The plan of a fit on a cluster: one histogram cache that suits every worker."""

import collections

import numpy as np
from xgboost.dask import DaskDMatrix, DaskQuantileDMatrix

from safefit._boosting.dask import worker
from safefit._boosting.dask.cluster import Workers, active_client, persisted
from safefit._boosting.dask.collections import sets_in
from safefit._boosting.planning.footprint import Footprint, Shape
from safefit._boosting.planning.refusal import refusal
from safefit._boosting.planning.room import GUARDED, Room
from safefit._boosting.planning.routes import Budget, Choice, choose
from safefit._boosting.planning.survey import tree_params
from safefit._boosting.upstream import (
    Keywords,
    XGBClassifier,
    XGBModel,
    XGBRanker,
    device_parameter,
    names_accelerator,
    tree_method,
)
from safefit._core.errors import MemoryBudgetError
from safefit._core.memory.sizes import Limit
from safefit._core.reporting.plan import Plan

# Each worker receives the quantile sketches of all: eight entries of 16 bytes for each bin, and a merged copy.
_SKETCH_BYTES_PER_BIN = 2 * 8 * 16


class ClusterPlan:
    """Puts the data on the workers, and plans for what each of them holds.

    Attributes:
        matrices: The distinct data sets, training first. `evaluated` says which of them each evaluation uses.
        workers: Those that hold any of the data, with their `budgets` on the host by address.
        parameters: The native parameters that the plan sets.
        room: What the fullest worker has for the trees, if the largest would not fit.

    Raises:
        MemoryBudgetError: If a worker's part does not fit.
    """

    def __init__(self, estimator: XGBModel, arguments: Keywords, limit: Limit) -> None:
        if arguments.get("y") is None:
            raise ValueError(f"{type(estimator).__name__} requires y to be passed, but the target y is None.")
        client = active_client()
        sets, self.evaluated = sets_in(arguments, isinstance(estimator, XGBRanker))
        shared = {name: getattr(estimator, name) for name in ("missing", "enable_categorical", "feature_types")}
        self.matrices: list[DaskDMatrix] = []
        for rows in persisted(client, sets):
            if tree_method(estimator) == "hist":
                quantiles: Keywords = {"max_bin": estimator.max_bin, "ref": self.matrices[0] if self.matrices else None}
                self.matrices.append(DaskQuantileDMatrix(client, **rows, **shared, **quantiles))
            else:
                self.matrices.append(DaskDMatrix(client, **rows, **shared))
        self.workers = workers = Workers(client, {address for each in self.matrices for address in each.worker_map})

        settings = estimator.max_bin or 256, estimator.missing, isinstance(estimator, XGBClassifier)
        shards = [
            workers.submit(worker.survey_shard, {at: (held.get(at, []), *settings) for at in workers.addresses})
            for held in (matrix.worker_map for matrix in self.matrices)
        ]
        resources = workers.submit(worker.resources, dict.fromkeys(workers.addresses, (device_parameter(estimator),)))
        if not (training := [shard for shard in shards[0].values() if shard]):
            raise ValueError("X has no rows.")
        self.classes = np.unique(np.concatenate([shard.classes for shard in training]))
        budgets = _budgets(resources, limit)
        self.budgets = {address: budget.host for address, budget in budgets.items()}

        weighted, base = arguments.get("sample_weight") is not None, arguments.get("xgb_model")
        trees, fits = tree_params(estimator, self.classes, training[0].targets, weighted, base), {}
        total, bins = sum(each.shape.rows for each in training), max(each.shape.bins for each in training)
        choices: dict[tuple[int, int, int, str], Choice] = {}
        for address, budget in budgets.items():
            held, threads = [each[address] for each in shards], resources[address].threads
            if shapes := [_as_read(shard.shape, bins, len(resources), trees.method) for shard in held if shard]:
                # Trees grow on all rows, so they may have more leaves than a worker has rows.
                own = trees._replace(threads=threads, min_leaf_rows=trees.min_leaf_rows * shapes[0].rows / total)
                try:
                    if (choice := choose(fit := Footprint(shapes, own), budget, retries=False)) is None:
                        raise refusal(fit, budget)
                except MemoryBudgetError as error:
                    remedy = f"That is on the worker {address}. {error.remedy} More workers would each hold less."
                    raise MemoryBudgetError(error.needed, error.allowed, remedy) from None
                choices[choice.estimate, budget.card or budget.host, shapes[0].rows, address] = choice
                fits[address] = fit, budget, choice.route
        cache = min((each.route.cache for each in choices.values() if each.route.cache), default=None)
        self.parameters = {"max_cached_hist_node": cache} if cache else {}
        rooms = (Room.if_short(fit, budget, route._replace(cache=cache)) for fit, budget, route in fits.values())
        self.room = min(filter(None, rooms), key=lambda room: room.size, default=None)
        strategy = f"XGBoost, on {len(resources)} Dask worker(s)" + (f", {cache:,} cached histograms" if cache else "")
        if names_accelerator(device_parameter(estimator)):
            strategy += f", on {len({each.card for each in resources.values() if each.card}) or 'no'} GPU(s)"
        estimate, allowed, own_rows, _ = max(choices)
        details = f"{own_rows:,} of {total:,} rows, {bins:,} bins" + GUARDED * bool(self.room)
        self.fullest_worker = Plan(strategy, details, "the fullest worker", estimate, allowed)


def _budgets(resources: dict[str, worker.Resources], limit: Limit) -> dict[str, Budget]:
    """Give each worker its budget. The limit is for its GPU if it has one, and those on one GPU share what is free."""
    sharing = collections.Counter(each.card for each in resources.values())
    return {
        address: Budget(Limit().resolve(host), limit.resolve(free // sharing[card]), free, 0)
        if card
        else Budget(limit.resolve(host), host_free=host)
        for address, (host, _, card, free) in resources.items()
    }


def _as_read(shape: Shape, bins: int, workers: int, method: str) -> Shape:
    """Charge a shard for how it is read: the histogram method takes one partition at a time, and others join them."""
    copied = (shape.whole_bytes or 0) if method == "hist" else shape.size
    return shape._replace(bins=bins, whole_bytes=copied + workers * bins * _SKETCH_BYTES_PER_BIN)
