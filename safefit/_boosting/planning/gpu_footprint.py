"""The memory that XGBoost takes on a GPU, as arithmetic. Each function names the file of its source that it follows."""

from collections.abc import Iterator, Sequence

from safefit._boosting.planning.footprint import Shape
from safefit._boosting.planning.trees import TreeParams
from safefit._boosting.upstream import IS_XGBOOST_3
from safefit._core.memory.sizes import MIB

_FIXED = 64 * MIB  # Half of it is the room that the histograms reserve at the start.
_SLACK = 1.05
_DEFAULT_CACHE = 4096
_NODES_AT_ONCE = 2048  # The children of the 1,024 nodes that are expanded together.
_HISTOGRAM_BIN, _SPLIT_CANDIDATE = 16, 56
_CACHED_BINS_IN_2 = 2**27  # XGBoost 2 stops its cache at this many bins, whatever it is told.
_SKETCH_SHARE, _MAX_SKETCH_VALUES = 0.8, 2**31 - 1


def gpu_bytes(shapes: Sequence[Shape], trees: TreeParams, cache: int | None, free: int) -> int:
    """Estimate the peak on the device, above the data that is there already. Training data comes first.

    Args:
        cache: The `max_cached_hist_node` that safefit sets, if any.
        free: What is free on the device. XGBoost sketches in windows that take a share of it at the most.
    """
    train = shapes[0]
    matrices = [ellpack_bytes(shape, train) for shape in shapes]
    held = sum(matrices) + train.rows * row_bytes(trees)
    held += sum(shape.rows for shape in shapes[1:]) * (12 * trees.outputs + 24)  # Predictions, and sorting for AUC.
    # Data on the device is quantised into a second matrix, a batch at a time, before training starts.
    second = max(size * each.device_values // max(1, each.values) for each, size in zip(shapes, matrices, strict=True))
    sketch = min(train.device_values, _MAX_SKETCH_VALUES) * (24 if trees.weighted else 16)
    if trees.method == "hist":
        # An evaluation set on the host is uploaded at its first score, beside the first tree's histograms.
        uploads = [upload_bytes(shape, train) for shape in shapes]
        growing = max(uploads[0], tree_bytes(train, trees, cache) + max(uploads[1:], default=0))
    else:  # The raw values are on the device too, and "approx" sketches them in each round, weighted by the Hessians.
        held += sum(8 * (shape.values + shape.rows) for shape in shapes)
        growing = tree_bytes(train, trees, cache) + 24 * train.values if trees.method == "approx" else 0
    sketching = min(int(_SLACK * sketch) + _FIXED, int(_SKETCH_SHARE * free))
    return max(sketching, int(_SLACK * trees.boosters * max(sum(matrices) + second, held + growing)) + _FIXED)


def ellpack_bytes(shape: Shape, train: Shape) -> int:
    """Size a quantised matrix, which has the same number of packed symbols for every row (ellpack_page.cu)."""
    if IS_XGBOOST_3 and shape.counted and shape.longest_row == shape.columns:
        symbols = train.widest_column + (not shape.is_dense)  # Bins are numbered by column, with one for missing.
    else:
        symbols = train.bins + 1
    return shape.rows * shape.longest_row * max(1, (symbols - 1).bit_length()) // 8


def upload_bytes(shape: Shape, train: Shape) -> int:
    """Size the copy of the host's quantised matrix from which the device's is made (ellpack_page.cu)."""
    if shape.device_values:
        return 0
    width = 4 if not shape.is_dense or train.widest_column > 2**16 else 2 if train.widest_column > 2**8 else 1
    return 8 * shape.rows + width * shape.values


def row_bytes(trees: TreeParams) -> int:
    """Size a row's label, prediction, gradients and place, and its leaf in each parallel tree (updater_gpu_hist.cu)."""
    return 32 + 12 * trees.outputs + 4 * trees.parallel + 8 * (trees.outputs > 1) + trees.objective_bytes


def tree_bytes(train: Shape, trees: TreeParams, cache: int | None) -> int:
    """Size the histograms of one tree, and the search for its splits (evaluate_splits.cu)."""
    outputs = trees.outputs if trees.vector_leaves else 1
    cap = (trees.given_cache or cache or _DEFAULT_CACHE) if IS_XGBOOST_3 else _CACHED_BINS_IN_2 // train.bins + 1
    histograms = peak_histograms(trees, train.rows, cap) * train.bins * _HISTOGRAM_BIN
    return outputs * (histograms + _SPLIT_CANDIDATE * train.columns * _nodes_at_once(trees, train.rows))


def peak_histograms(trees: TreeParams, rows: int, cap: int) -> int:
    """Count the histograms that there is room for at the peak (histogram.cuh).

    A whole level is cached as long as there are fewer than `cap` before it, in a buffer that grows by doubling.
    Later levels share a second buffer. While either grows, its old half is there too.
    """
    made, at_once = trees.histograms(rows), _nodes_at_once(trees, rows)
    cached = min(made, cap - 1 + min(cap, at_once))
    first = 3 if trees.loss_guided and cached > 1 else 1  # Two at a time, it holds 1, 3, 6, 12 and so on.
    buffer = first << ((cached - 1) // first).bit_length()
    return buffer + max(buffer // 2, at_once * 3 // 2 if made > cap else 0)


def gpu_caches(train: Shape, trees: TreeParams) -> Iterator[int | None]:
    """Yield no cap, then the caps that save memory, down to 1.

    Full levels make 2ᵏ − 1 histograms, and a cap of 2ᵏ would let one more level in.
    """
    yield None
    if not IS_XGBOOST_3 or trees.given_cache is not None or trees.method not in ("hist", "approx"):
        return
    last = peak_histograms(trees, train.rows, _DEFAULT_CACHE)
    for cap in (2**power - 1 for power in range(11, 0, -1)):
        if (peak := peak_histograms(trees, train.rows, cap)) < (last if cap == 1 else 0.9 * last):
            last = peak
            yield cap


def _nodes_at_once(trees: TreeParams, rows: int) -> int:
    return min(2 if trees.loss_guided else _NODES_AT_ONCE, max(1, trees.histograms(rows) // 2))
