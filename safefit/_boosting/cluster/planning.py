"""The plan of a fit on a cluster: one histogram cache that suits every worker."""

import dataclasses
import functools
from typing import Any

import numpy as np

from safefit._boosting import upstream
from safefit._boosting.boosters import names_accelerator
from safefit._boosting.cluster import worker
from safefit._boosting.cluster.watch import Watch
from safefit._boosting.footprint import Shape
from safefit._boosting.parameters import trees_of
from safefit._boosting.planning import Choice, choose
from safefit._core.errors import MemoryBudgetError
from safefit._core.memory.sizes import Limit
from safefit._core.reporting.plan import Plan

# Each worker receives the quantile sketches of all: eight entries of 16 bytes for each bin, and a merged copy.
_SKETCH_BYTES_A_BIN = 2 * 8 * 16


class ClusterPlan:
    """Raises MemoryBudgetError if a worker's part does not fit."""

    def __init__(
        self, client: Any, watch: Watch, estimator: Any, matrices: list[Any], limit: Limit, arguments: dict[str, Any]
    ) -> None:
        def on(address: str, function: Any, *args: Any) -> Any:
            return client.submit(function, *args, workers=[address], pure=False)

        is_classifier = isinstance(estimator, upstream.XGBClassifier)
        settings = estimator.max_bin or 256, estimator.missing, is_classifier
        surveys = [
            [on(address, worker.holding, matrix.worker_map.get(address, []), *settings) for matrix in matrices]
            for address in watch.workers
        ]
        held = watch.wait(functools.partial(client.gather, surveys))
        rooms = watch.wait(functools.partial(client.gather, [on(each, worker.room, limit) for each in watch.workers]))
        training = [sets[0] for sets in held if sets[0] is not None]
        if not training:
            raise ValueError("X has no rows.")
        self.classes = np.unique(np.concatenate([holding.classes for holding in training]))
        self.budgets = {address: budget for address, (budget, _) in zip(watch.workers, rooms, strict=True)}

        trees = trees_of(estimator, self.classes, training[0].targets, arguments.get("sample_weight") is not None)
        # Trees grow on all rows, so they may have more leaves than a worker has rows.
        rows, bins = sum(each.shape.rows for each in training), max(each.shape.bins for each in training)
        choices: list[Choice] = []
        needs = []
        for address, sets, (budget, threads) in zip(watch.workers, held, rooms, strict=True):
            shapes = [_as_read(each.shape, bins, len(held), trees.method) for each in sets if each is not None]
            if shapes:
                own = dataclasses.replace(
                    trees, threads=threads, least_leaf_rows=trees.least_leaf_rows * shapes[0].rows / rows
                )
                try:
                    choices.append(choose(shapes, own, budget, names_accelerator(estimator.device)))
                    needs.append((choices[-1].estimate, budget, shapes[0].rows))
                except MemoryBudgetError as error:
                    remedy = f"That is on the worker {address}. {error.remedy} More workers would each hold less."
                    raise MemoryBudgetError(error.needed, error.allowed, remedy) from None
        cache = min((choice.route.cache for choice in choices if choice.route.cache), default=None)
        self.parameters = {"max_cached_hist_node": cache} if cache else {}
        self.tree_room = min((each.tree_room for each in choices if each.tree_room is not None), default=None)
        self.strategy = f"XGBoost, on {len(held)} Dask worker(s)" + (f", {cache:,} cached histograms" if cache else "")
        estimate, budget, own_rows = max(needs)
        details = f"{own_rows:,} of {rows:,} rows, {bins:,} bins"
        self.of_the_fullest_worker = Plan(self.strategy, details, "the fullest worker", estimate, budget)


def _as_read(shape: Shape, bins: int, workers: int, method: str) -> Shape:
    """The histogram method reads one partition at a time, and the others join them first."""
    copied = (shape.whole_bytes or 0) if method == "hist" else shape.size
    return dataclasses.replace(shape, bins=bins, whole_bytes=copied + workers * bins * _SKETCH_BYTES_A_BIN)
