"""What a plan and a checkpoint need to know of a DMatrix that the caller has built."""

import contextlib
import zlib
from collections.abc import Iterator
from typing import cast

import numpy as np
from xgboost import DMatrix
from xgboost.core import XGBoostError

from safefit._boosting.checkpoint.identity import checksum_of_values
from safefit._boosting.data.sources import Chunk, Source
from safefit._boosting.planning import survey
from safefit._boosting.planning.footprint import Shape
from safefit._core.memory.sizes import MIB
from safefit._tables import values

# A stored format, in the order of a checkpoint's checksums.
_FIELDS = "label", "weight", "base_margin", "label_lower_bound", "label_upper_bound", "feature_weights"


class MatrixSource:
    """Reads a DMatrix's values as sparse chunks, for the survey."""

    whole_bytes = held_bytes = kept_bytes = 0
    most_held = None

    def __init__(self, matrix: DMatrix) -> None:
        self._matrix, self.rows, self.columns = matrix, matrix.num_row(), matrix.num_col()
        self.size, self.categories = 16 * (matrix.num_nonmissing() + self.rows), cast(dict[str, object], {})

    def chunks(self, rows: int) -> Iterator[Chunk]:
        for start in range(0, self.rows, rows):
            yield Chunk(self._matrix.slice(np.arange(start, min(self.rows, start + rows)), True).get_data())


def is_quantised(matrix: DMatrix) -> bool:
    """Tell a QuantileDMatrix, in memory or paged, which has only the bins of its values."""
    return hasattr(matrix, "max_bin")


def bounded_shape(matrix: DMatrix, max_bin: int) -> Shape:
    """Bound a matrix's bins without reading its values. Those of a quantised one are known."""
    shape = survey.worst_case(cast(Source, MatrixSource(matrix)), max_bin, matrix.num_nonmissing())
    shape = shape._replace(chunkable=False, form="matrix")
    if not is_quantised(matrix):
        return shape
    bins = np.diff(matrix.get_quantile_cut()[0]).astype(np.int64)
    is_categorical = np.array([kind == "c" for kind in matrix.feature_types or "q" * len(bins)])
    levels = {int(at): int(bins[at]) for at in np.flatnonzero(is_categorical)}
    bins -= ~is_categorical  # A numeric column's first cut is its minimum.
    return shape._replace(bins=max(1, int(bins.sum())), widest_column=int(bins.max()), levels=levels, form="quantised")


def counted_shape(matrix: DMatrix, max_bin: int, chunk_bytes: int) -> Shape:
    """Count a matrix's values and bins in one pass, where it has the values and can be sliced."""
    with contextlib.suppress(XGBoostError):  # One in external memory cannot.
        if not is_quantised(matrix):
            shape = survey.counted(cast(Source, MatrixSource(matrix)), max_bin, None, chunk_bytes, matrix.feature_types)
            return shape._replace(chunkable=False, form="matrix")
    return bounded_shape(matrix, max_bin)


def checksums_of(matrix: DMatrix) -> list[int]:
    """Hash a matrix. Of a quantised one, the cuts stand for the values, which cannot be read in parts."""
    source, features = MatrixSource(matrix), 0
    if is_quantised(matrix):
        features = checksum_of_values(list(matrix.get_quantile_cut()))
    else:
        for chunk in source.chunks(max(1, MIB * source.rows // source.size)):
            features = values.checksum(chunk.X, features)
    fields = [matrix.get_uint_info("group_ptr"), *map(matrix.get_float_info, _FIELDS)]
    types = zlib.crc32(" ".join(kind for kind in matrix.feature_types or ()).encode())
    return [source.rows, source.columns, matrix.num_nonmissing(), features, types, *map(checksum_of_values, fields)]
