"""The memory that XGBoost takes on the host, as arithmetic. Each term follows a structure in its source."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from safefit._boosting.upstream import IS_XGBOOST_3
from safefit._core.memory.sizes import KIB, MIB

_FIXED = 4 * MIB
_SLACK = 1.05
_SPARSE_BELOW = 0.2  # A column with fewer values than this share is stored with row numbers.
_HISTOGRAM_BIN = 16
_NODES_AT_ONCE = 512  # The children of the nodes that are expanded together.
_REGROWTH_HOLES = 40 * MIB  # The histograms share one array, whose smaller forms leave holes as it grows.
_PAGES_AT_ONCE = 5  # Three are fetched ahead.
# A node, with the copies that are made when `Booster.reset` saves the model and loads it again.
NODE_BYTES, _TREE_BYTES = 320, 8 * KIB


class Shape(NamedTuple):
    """The sizes of one data set.

    Attributes:
        counts: The values in each column that are not missing.
        bins: Over all columns.
        widest_column: The most bins in one column.
        longest_row: The most values in one row that are not missing.
        counted: If False, these are upper bounds, and any column may be nearly empty.
        size: Its bytes as it was given.
        whole_bytes: What handing it over whole would copy, or None if it comes in batches.
        held_bytes: What reading it in chunks holds, besides the chunk.
        chunkable: False where XGBoost has to read it by itself.
        device_values: For data that is on a GPU already, the values in its largest batch.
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
    chunkable: bool = True
    device_values: int = 0

    @property
    def columns(self) -> int:
        return len(self.counts)

    @property
    def values(self) -> int:
        return int(self.counts.sum())

    @property
    def is_dense(self) -> bool:
        return self.counted and self.values == self.rows * self.columns

    def quantised_bytes(self, widest_column: int) -> int:
        """Size the bin of each value, stored once by rows and once by columns."""
        width = 1 if widest_column <= 2**8 else 2 if widest_column <= 2**16 else 4
        if self.is_dense:
            return 8 * self.rows + 2 * width * self.values
        sparse = self.counts < _SPARSE_BELOW * self.rows
        slots = int(np.where(sparse, self.counts, self.rows).sum())
        row_numbers = 8 if sparse.any() or not self.counted else 0
        return int(8 * self.rows + 4 * self.values + slots * (width + row_numbers + 1 / 8))

    def sketch_bytes(self, max_bin: int) -> int:
        """Size the summaries from which the quantile cuts are chosen."""
        total = 0
        for count, columns in zip(*np.unique(self.counts, return_counts=True), strict=True):
            levels, step = 1, 8 * min(max_bin, count)
            while 2**levels * (limit := min(count, levels * step + 1)) < count:
                levels += 1
            summaries = 16 * limit * (levels + 5) if count > 2 * limit else 32 * limit
            total += columns * (summaries + 32 * min(count, step) + 512)
        return int(total)


class TreeParams(NamedTuple):
    """The parameters that bear on memory.

    Attributes:
        method: "hist", "approx", "exact" or "linear".
        max_depth: 0 for no bound, as is `max_leaves`.
        min_leaf_rows: The fewest rows that `min_child_weight` lets a leaf have.
        outputs: Classes, targets or quantiles.
        vector_leaves: Whether one tree serves all outputs.
        parallel: TreeParams for each output in a round.
        objective_bytes: What the objective and the weights take for a row, beyond a gradient.
        may_stop: Whether it may end before `rounds`.
        given_cache: The user's `max_cached_hist_node`.
    """

    method: str
    max_depth: int
    max_leaves: int
    loss_guided: bool
    min_leaf_rows: float
    max_bin: int
    outputs: int
    vector_leaves: bool
    parallel: int
    rounds: int
    objective_bytes: int
    weighted: bool
    may_stop: bool
    threads: int
    given_cache: int | None

    def leaves(self, rows: int) -> int:
        by_rows = max(2, int(rows / self.min_leaf_rows))
        return min(by_rows, self.max_leaves or by_rows, 2 ** min(self.max_depth or 62, 62))

    def histograms(self, rows: int) -> int:
        """Count those that a tree makes. The last level needs none."""
        return min(2 * self.leaves(rows), 2 ** min(self.max_depth or 62, 62))

    def histograms_at_once(self, rows: int) -> int:
        return min(2 if self.loss_guided else _NODES_AT_ONCE, max(1, self.histograms(rows) // 2))

    def model_bytes(self, nodes_per_tree: int, rounds: int) -> int:
        if self.method == "linear":
            return 0
        count = rounds * self.parallel * (1 if self.vector_leaves else self.outputs)
        return count * (_TREE_BYTES + nodes_per_tree * (NODE_BYTES + 48 * self.outputs * self.vector_leaves))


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


def working_bytes(shapes: Sequence[Shape], trees: TreeParams, route: Route) -> tuple[int, int]:
    """Estimate the peaks while matrices are built and while trees grow, without the trees. Training data is first."""
    train, outputs = shapes[0], trees.outputs
    stored = sum(_matrix_bytes(shape, train, trees, route) for shape in shapes if not shape.device_values)
    labels = sum(shape.rows for shape in shapes) * (4 * outputs + 4)
    sketch = train.sketch_bytes(trees.max_bin) if trees.method in ("hist", "approx") and not train.device_values else 0
    if route.matrix == "whole":
        reading = max((shape.whole_bytes or 0) + 8 * shape.rows for shape in shapes)
        building = reading + stored + sketch
    else:
        reading = max(shape.held_bytes + 3 * min(route.chunk_bytes, 2 * shape.size) for shape in shapes)
        building = reading + max(stored, sketch)
        building += 0 if IS_XGBOOST_3 else stored // 2  # It copies the rows so far for each chunk.
    growing = stored + trees.objective_bytes * train.rows  # The host keeps its matrices while a GPU trains.
    if not route.on_gpu:
        growing += _row_bytes(trees) * train.rows + _histogram_bytes(train, trees, route)
        growing += sum(shape.rows for shape in shapes[1:]) * (12 * outputs + 24)  # Predictions, and sorting for AUC.
        growing += sketch if trees.method == "approx" else 0
    return int(_SLACK * (building + 2 * labels)) + _FIXED, int(_SLACK * (growing + labels)) + _FIXED


def _matrix_bytes(shape: Shape, train: Shape, trees: TreeParams, route: Route) -> int:
    per_bin = (24 + 8 * trees.threads) * train.bins
    if route.matrix == "pages":
        return min(_PAGES_AT_ONCE, route.page_count(shape, train) + 1) * route.page_bytes(shape, train) + per_bin
    if trees.method == "hist":
        return shape.quantised_bytes(train.widest_column) + per_bin
    plain = 8 * (shape.values + shape.rows)
    if shape is not train or route.on_gpu:
        return plain
    # A second copy is sorted by column, and "approx" quantises again in each round while the last result is held.
    return int(2.25 * plain) + (2 * shape.quantised_bytes(train.widest_column) if trees.method == "approx" else 0)


def _row_bytes(trees: TreeParams) -> int:
    """Size a row's prediction and gradient, its place, and the blocks that sort the rows into nodes."""
    copied_gradients = 8 * (trees.outputs if trees.vector_leaves else (trees.outputs > 1) + (trees.parallel > 1))
    return 12 * trees.outputs + copied_gradients + 28 + 16 * (trees.method == "approx")


def _histogram_bytes(train: Shape, trees: TreeParams, route: Route) -> int:
    made, at_once = trees.histograms(train.rows), trees.histograms_at_once(train.rows)
    if trees.method in ("exact", "linear"):
        return 2 * made * 128 * (trees.threads + 1) * (trees.method == "exact")
    cap = trees.given_cache or route.cache or 2**16
    held = min(made, max(cap, at_once)) + trees.threads
    pages = route.page_count(train, train) if route.matrix == "pages" else 1
    bookkeeping = pages * (min(made, _NODES_AT_ONCE // 2) * 12 * KIB + 96 * made) + 256 * made
    size = held * train.bins * _HISTOGRAM_BIN * (trees.outputs if trees.vector_leaves else 1)
    return size + min(size * 3 // 5, _REGROWTH_HOLES) + bookkeeping
