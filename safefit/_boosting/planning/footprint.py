"""The memory that XGBoost takes on the host, as arithmetic. Each term follows a structure in its source."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np

from safefit._boosting.planning.trees import NODES_AT_ONCE, TreeParams
from safefit._boosting.upstream import IS_XGBOOST_3
from safefit._core.memory.sizes import KIB, MIB

_FIXED = 3 * MIB
_SLACK = 1.05
SPARSE_BELOW = 0.2  # A column with fewer values than this share is stored with row numbers.
_HISTOGRAM_BIN = 16
_REGROWTH_HOLES = 40 * MIB  # The histograms share one array, whose smaller forms leave holes as it grows.
_PAGES_AT_ONCE = 5  # Three are fetched ahead.
_LEVEL_BYTES = 64  # A category's name and code: in each matrix, and about twice in the booster with its saved form.
_WEIGHT_BYTES = 32  # Of a linear booster, with its saved form.
DEFAULT_CACHE = 2**16


class Shape(NamedTuple):
    """The sizes of one data set.

    Attributes:
        counts: The values in each column that are not missing.
        repeats: How many columns each entry of `counts`, `distinct` and `runs` stands for.
        bins: Over all columns.
        widest_column: The most bins in one column.
        longest_row: The most values in one row that are not missing.
        counted: If False, these are upper bounds, and any column may be nearly empty.
        size: Its bytes as it was given.
        whole_bytes: What handing it over whole would copy, or None if it comes in batches.
        held_bytes: What reading it in chunks holds, besides the chunk.
        most_held: For a file, whose reading is sized by the budget: a bound on `held_bytes` in another one.
        chunkable: False where XGBoost has to read it by itself.
        device_values: For data that is on a GPU already, the values in its largest batch.
        kept_bytes: What reading it holds until the fit ends.
        levels: The number of categories in each categorical column, by position.
        distinct: The bins of each numeric column, where they were counted. A categorical one has 0.
        runs: How often each column's value changes from one row to the next, where that was counted.
        in_batches: Whether the caller hands it over in batches, whose size is theirs to choose.
        form: "table", or what the caller has made of it already: a "matrix" of its values, or a "quantised" one.
    """

    rows: int
    counts: np.ndarray
    bins: int
    widest_column: int
    longest_row: int
    counted: bool
    size: int
    whole_bytes: int | None
    held_bytes: int
    most_held: Callable[[int], int] | None = None
    chunkable: bool = True
    device_values: int = 0
    kept_bytes: int = 0
    levels: Mapping[int, int] = {}
    distinct: np.ndarray | None = None
    runs: np.ndarray | None = None
    repeats: np.ndarray | int = 1
    in_batches: bool = False
    form: Literal["table", "matrix", "quantised"] = "table"

    @property
    def columns(self) -> int:
        return self._sum(np.ones_like(self.counts))

    @property
    def values(self) -> int:
        return self._sum(self.counts)

    @property
    def is_dense(self) -> bool:
        return self.counted and self.values == self.rows * self.columns

    def quantised_bytes(self, widest_column: int) -> int:
        """Size the bin of each value, stored once by rows and once by columns."""
        width = 1 if widest_column <= 2**8 else 2 if widest_column <= 2**16 else 4
        if self.is_dense:
            return 8 * self.rows + 2 * width * self.values
        sparse = self.counts < SPARSE_BELOW * self.rows
        slots = self._sum(np.where(sparse, self.counts, self.rows))
        row_numbers = 8 if self._sum(sparse) or not self.counted else 0
        return int(8 * self.rows + 4 * self.values + slots * (width + row_numbers + 1 / 8))

    def sketch_bytes(self, max_bin: int, is_sorted: bool = False) -> int:
        """Size the summaries from which the quantile cuts are chosen.

        Each column has a queue, where a run of equal values is one entry. Only a full queue is summarised, into
        levels. It fills more than the first only if that happens twice, with many distinct values. Sorted columns
        need no queue.
        """
        counts = self.counts
        step = 8 * np.minimum(max_bin, counts)
        levels, limit = np.ones_like(counts), np.minimum(counts, step + 1)
        while (is_short := limit << levels < counts).any():
            levels += is_short
            limit = np.minimum(counts, levels * step + 1)
        runs = counts if self.runs is None else self.runs
        is_shallow = (runs < 4 * limit) | (False if self.distinct is None else self.distinct < max_bin)
        summaries = np.where(
            runs > 2 * limit, limit * np.where(is_shallow, 92, 16 * (levels + 5)), 16 * limit + 12 * runs
        )
        sizes = (32 * limit if is_sorted else summaries) + 16 * (np.minimum(counts, step) + np.minimum(counts, max_bin))
        return self._sum(512 + (sizes if self.distinct is None else sizes * (self.distinct > 0)))

    def with_max_bin(self, max_bin: int) -> "Shape":
        """Bound the bins that a lower `max_bin` would leave. Categories keep one each."""
        distinct = np.minimum(max_bin, self.counts if self.distinct is None else self.distinct)
        return self._replace(bins=min(self.bins, self._sum(distinct) + sum(self.levels.values())))

    def share(self, fraction: float) -> "Shape":
        """Estimate the shape of this fraction of the rows."""
        counts, rows = np.ceil(self.counts * fraction).astype(np.int64), math.ceil(self.rows * fraction)
        whole_bytes = self.whole_bytes and int(self.whole_bytes * fraction)
        return self._replace(
            rows=rows, counts=counts, size=int(self.size * fraction), whole_bytes=whole_bytes, runs=None
        )

    def _sum(self, by_column: np.ndarray) -> int:
        return int((by_column * self.repeats).sum())


class Route(NamedTuple):
    """One way of training. All grow the same trees, unless they leave the GPU.

    Attributes:
        matrix: How the data reaches XGBoost: "whole", in "chunks", or in "pages" on disk.
        cache: The `max_cached_hist_node` that safefit sets, if any.
        chunk_bytes: Of the data as it was given.
    """

    matrix: str
    cache: int | None
    chunk_bytes: int
    on_gpu: bool = False

    def chunk_rows(self, shape: Shape, train: Shape) -> int:
        size = max(shape.size, shape.quantised_bytes(train.widest_column))
        return max(1, min(shape.rows, self.chunk_bytes * shape.rows // max(1, size)))

    def page_bytes(self, shape: Shape, train: Shape) -> int:
        """Size one page, which also carries the cuts and a count for each bin."""
        share = self.chunk_rows(shape, train) / max(1, shape.rows)
        return int(share * shape.quantised_bytes(train.widest_column)) + 12 * train.bins + 32 * train.columns

    def page_count(self, shape: Shape, train: Shape) -> int:
        return math.ceil(shape.rows / self.chunk_rows(shape, train))


class Footprint:
    """What one fit takes on each route. Training data is first among the shapes."""

    def __init__(self, shapes: Sequence[Shape], trees: TreeParams) -> None:
        self.shapes, self.trees, self.train = shapes, trees._replace(rows=shapes[0].rows), shapes[0]
        is_sketched = trees.has_histograms and not self.train.device_values and self.train.form != "quantised"
        is_sorted = trees.method == "approx" and not trees.constant_hessian
        self._sketch = self.train.sketch_bytes(trees.max_bin, is_sorted) if is_sketched else 0
        self._quantised = [shape.quantised_bytes(self.train.widest_column) for shape in shapes]

    def building(self, route: Route) -> int:
        """Estimate the peak while the matrices are built."""
        shapes, stored = self.shapes, self._stored(route)
        if route.matrix == "whole":
            reading = max((shape.whole_bytes or 0) + 8 * shape.rows * (shape.form == "table") for shape in shapes)
            building = stored + self._sketch * (self.trees.method == "hist")
            # A fold is sliced before it is quantised, and half of what the slicing frees can be used again.
            building = max(reading, reading // 2 + building) if self.train.form == "matrix" else reading + building
        else:
            reading = max(shape.held_bytes + 3 * min(route.chunk_bytes, 2 * shape.size) for shape in shapes)
            building = reading + max(stored, self._sketch)
            building += 0 if IS_XGBOOST_3 else stored // 2  # It copies the rows so far for each chunk.
        if self.train.form == "matrix":  # It is quantised in the first round, beside the gradients.
            building += 12 * self.trees.outputs * self.train.rows + self.trees.base.resident
        return self._with_slack(building + 2 * self._labels())

    def growing(self, route: Route) -> int:
        """Estimate the peak while trees grow, without what depends on their size: themselves, and their histograms."""
        return self._with_slack(self._stored(route) + self._rows(route) + self._labels())

    def histograms(self, route: Route, leaves: int | None = None) -> int:
        """Size the histograms of trees with up to this many leaves, with no more than that many of them cached."""
        trees, train, cap = self.trees, self.train, route.cache or DEFAULT_CACHE
        if route.on_gpu or trees.method == "linear":
            return 0
        if leaves is not None:
            trees, cap = trees._replace(max_leaves=leaves), min(cap, leaves)
        made = trees.histograms(train.rows)
        if trees.method == "exact":
            return trees.boosters * 2 * made * 128 * (trees.threads + 1)
        held = min(made, max(trees.given_cache or cap, trees.histograms_at_once(train.rows))) + trees.threads - 1
        pages = route.page_count(train, train) if route.matrix == "pages" else 1
        bookkeeping = pages * (min(made, NODES_AT_ONCE // 2) * 12 * KIB + 96 * made) + 256 * made
        size = held * train.bins * _HISTOGRAM_BIN
        buffers = trees.outputs if trees.vector_leaves else 1
        return trees.boosters * (buffers * (size + min(size, _REGROWTH_HOLES)) + bookkeeping)

    def peak(self, route: Route, model: int = 0) -> int:
        """Estimate the peak if the histograms are at their most, and the trees take `model` bytes."""
        return max(self.building(route), self.growing(route) + self.histograms(route) + model)

    def largest_model(self, rounds: int | None = None) -> int:
        """Size the trees at their largest: those of all rounds, with any that the fit goes on from, or of some."""
        trees, levels = self.trees, max(self.train.levels.values(), default=0)
        grown = trees.round_of(trees.leaves(self.train.rows), levels).total
        return trees.base.total + trees.rounds * grown if rounds is None else rounds * grown

    def _with_slack(self, size: int) -> int:
        levels = _LEVEL_BYTES * sum(self.train.levels.values()) * (len(self.shapes) + 2)
        kept = sum(shape.kept_bytes for shape in self.shapes)
        return int(_SLACK * size) + self.trees.boosters * (levels + kept) + _FIXED

    def _labels(self) -> int:
        return sum(shape.rows for shape in self.shapes if shape.form == "table") * (4 * self.trees.targets + 4)

    def _stored(self, route: Route) -> int:
        return self.trees.boosters * sum(self._matrix(index, route) for index in range(len(self.shapes)))

    def _matrix(self, index: int, route: Route) -> int:
        shape, train, trees, quantised = self.shapes[index], self.train, self.trees, self._quantised[index]
        if shape.device_values or shape.form == "quantised" or (index and shape.form == "matrix"):
            return 0
        per_bin = (16 + 8 * trees.threads) * train.bins
        if route.matrix == "pages":
            return min(_PAGES_AT_ONCE, route.page_count(shape, train) + 1) * route.page_bytes(shape, train) + per_bin
        if trees.method == "hist":
            return quantised + per_bin
        plain = 8 * (shape.values + shape.rows)
        own = plain if shape.form == "table" else 0
        if index or route.on_gpu:
            return own
        if trees.method == "approx" and trees.constant_hessian:
            return own + quantised + per_bin
        # A second copy is sorted by column, and "approx" quantises again in each round while the last result is held.
        by_column = int(1.25 * plain) + (64 + 16 * trees.threads) * shape.columns
        return own + by_column + (2 * (quantised + per_bin) if trees.method == "approx" else 0)

    def _rows(self, route: Route) -> int:
        """Size what training keeps for each row. The host keeps its matrices and the objective's while a GPU trains."""
        trees, train = self.trees, self.train
        size = trees.objective_bytes * train.rows
        if route.on_gpu:
            return trees.boosters * size
        # A prediction and a gradient, a place in each parallel tree, and the blocks that sort the rows into nodes.
        copied_gradients = 8 * (trees.outputs if trees.vector_leaves else (trees.outputs > 1) + (trees.parallel > 1))
        places = 24 + 4 * trees.parallel if trees.has_histograms else 12 * (trees.method == "exact")
        size += train.rows * (12 * trees.outputs + copied_gradients + places + 8 * (trees.method == "approx"))
        size += sum(shape.rows for shape in self.shapes[1:]) * (12 * trees.outputs + 24)  # With the sorting for AUC.
        size += _WEIGHT_BYTES * train.columns * trees.outputs * (trees.method == "linear")
        # "approx" sketches in each round, and a later booster does while the earlier ones hold all this.
        return trees.boosters * size + self._sketch * (trees.method == "approx" or trees.boosters > 1)
