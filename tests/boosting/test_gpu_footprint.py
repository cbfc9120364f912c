"""The arithmetic of a GPU's memory, against cases worked by hand. None of it has been measured on a card."""

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st

import safefit
from safefit._boosting.data.sources import TableSource
from safefit._boosting.planning import gpu_footprint, survey
from safefit._boosting.planning.footprint import Shape
from safefit._core.memory.sizes import GIB, MIB
from tests.support.versions import needs

pytestmark = needs(xgboost="3.0")

ROWS = 1_000_000
DENSE = Shape(ROWS, np.full(100, ROWS), 25_600, 256, 100, True, 400 * ROWS, 0, 0)
MISSING = DENSE._replace(counts=np.full(100, 900_000))
SPARSE = DENSE._replace(counts=np.full(100, 50_000), longest_row=20)


def trees(labels=(0, 1), kind="XGBRegressor", weighted=False, **parameters):
    return survey.tree_params(getattr(safefit, kind)(**parameters), np.array(labels), 1, weighted)


@pytest.mark.parametrize(
    ("shape", "matrix", "upload"),
    [
        (DENSE, 100_000_000, 108_000_000),  # 256 symbols take 8 bits.
        (MISSING, 112_500_000, 368_000_000),  # 257 take 9, and the host's bins are 4 bytes wide.
        (SPARSE, 37_500_000, 28_000_000),  # 25,601 take 15, for 20 places a row.
        (DENSE._replace(widest_column=1024), 125_000_000, 208_000_000),
        (DENSE._replace(widest_column=2), 12_500_000, 108_000_000),
        (DENSE._replace(counted=False), 187_500_000, 408_000_000),  # For all that is known, no row is full.
    ],
)
def test_matrices(shape, matrix, upload):
    assert (gpu_footprint.ellpack_bytes(shape, shape), gpu_footprint.upload_bytes(shape, shape)) == (matrix, upload)


def test_rows():
    assert gpu_footprint.row_bytes(trees()) == 32 + 12 + 4
    assert gpu_footprint.row_bytes(trees(range(10), "XGBClassifier")) == 32 + 120 + 4 + 8
    assert gpu_footprint.row_bytes(trees(num_parallel_tree=100)) == 32 + 12 + 400


@pytest.mark.parametrize(
    ("depth", "cap", "histograms"),
    [(6, 4096, 96), (12, 4096, 6144), (16, 4096, 12_288), (6, 1, 49), (12, 1, 3073), (16, 1, 3073), (12, 511, 4096)],
)
def test_histograms(depth, cap, histograms):
    assert gpu_footprint.peak_histograms(trees(max_depth=depth), ROWS, cap) == histograms


def allocated(batches, cap):
    """The most histograms that two buffers hold when they follow XGBoost's rule, batch after batch."""
    cached = buffer = overflow = peak = 0
    for count in batches:
        if cached >= cap and count > overflow:
            peak, overflow = max(peak, buffer + overflow + count), count
        elif cached < cap and (cached := cached + count) > buffer:
            grown = max(2 * buffer, cached)
            peak, buffer = max(peak, buffer + grown), grown
    return peak


@given(st.integers(1, 16), st.sampled_from([1, 3, 63, 64, 511, 1023, 1024, 4096]), st.booleans())
def test_the_count_bounds_the_allocator(depth, cap, loss_guided):
    at_once = 2 if loss_guided else 2048
    batches = [min(2**level, at_once) for level in range(depth) for _ in range(max(1, 2**level // at_once))]
    policy = "lossguide" if loss_guided else "depthwise"
    estimate = gpu_footprint.peak_histograms(trees(max_depth=depth, grow_policy=policy), ROWS, cap)
    assert allocated(batches, cap) <= estimate <= 2 * allocated(batches, cap) + 4


@pytest.mark.parametrize("depth", [4, 8, 12, 16])
def test_every_cap_saves_memory(depth):
    batches = [min(2**level, 2048) for level in range(depth) for _ in range(max(1, 2**level // 2048))]
    caps = list(gpu_footprint.gpu_caches(DENSE, trees(max_depth=depth)))
    peaks = [allocated(batches, cap or 4096) for cap in caps]
    assert peaks == sorted(peaks, reverse=True)
    assert peaks[1] < peaks[0]
    assert (caps[0], caps[-1]) == (None, 1)
    assert allocated(batches, 2 ** (depth - 1)) >= allocated(batches, 4096) > allocated(batches, 1)


def test_whole_fits():
    def peak(shapes, cache=None, free=80 * GIB, **parameters):
        return (gpu_footprint.gpu_bytes(shapes, trees(**parameters), cache, free) - 64 * MIB) / 1.05

    # The matrix, 48 bytes a row, and the upload, which is larger than 96 histograms of 409,600 bytes.
    assert peak([DENSE]) == pytest.approx(100e6 + 48e6 + 108e6)
    # At depth 12 the histograms are larger, and 2,048 nodes search 100 features.
    assert peak([DENSE], max_depth=12) == pytest.approx(148e6 + 6144 * 409_600 + 56 * 100 * 2048)
    assert peak([DENSE], 1, max_depth=12) == pytest.approx(148e6 + 3073 * 409_600 + 56 * 100 * 2048)
    assert peak([DENSE, DENSE]) == pytest.approx(200e6 + 48e6 + 36e6 + 108e6 + 96 * 409_600 + 56 * 100 * 32)
    on_device = DENSE._replace(device_values=100 * ROWS)
    assert (peak([on_device]), peak([on_device], weighted=True)) == pytest.approx((1600e6, 2400e6))
    assert gpu_footprint.gpu_bytes([on_device], trees(), None, GIB) == int(0.8 * GIB)  # It sketches in windows.


def test_xgboost_2_packs_less_and_takes_no_cap(monkeypatch):
    monkeypatch.setattr(gpu_footprint, "IS_XGBOOST_3", False)
    deep = trees(max_depth=12)
    assert gpu_footprint.ellpack_bytes(DENSE, DENSE) == 187_500_000
    assert list(gpu_footprint.gpu_caches(DENSE, deep)) == [None]
    assert gpu_footprint.tree_bytes(DENSE, deep._replace(given_cache=1), None) > 6144 * 409_600


@pytest.mark.parametrize("convert", [np.asarray, scipy.sparse.csr_array])
def test_the_longest_row_is_found(convert):
    X = np.ones((50, 4))
    X[:, 0], X[:40, 1], X[41:, 2] = np.nan, -1, np.nan
    assert survey.counted(TableSource(convert(X), X[:, 3], False), 256, -1, 100).longest_row == 3
