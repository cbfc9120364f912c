"""The product of an RBF or Matérn correlation matrix with a few vectors, fused and threaded for the CPU.

Points are packed in blocks, feature by feature, so that every inner loop runs along one block and LLVM vectorises
it. Four rows share each pass, and each correlation is used for both of its places in the matrix.
"""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numba
import numpy as np
import torch
from numba.extending import overload
from torch import Tensor

from safefit._gp.kernels.products.packing import packed, unpacked
from safefit._gp.kernels.stationary import LOWEST_EXPONENT
from safefit._torch.distributed import SINGLE_RANK, Ranks

_BLOCK = 256
_FAST_MATH = {"contract", "reassoc", "nsz", "arcp", "nnan", "ninf"}
_TAYLOR = tuple(1 / math.factorial(order) for order in range(12, -1, -1))


def fused_product(z: Tensor, vectors: Tensor, smoothness: float, ranks: Ranks = SINGLE_RANK) -> Tensor:
    points = packed(z, len(z.mT) + len(z.mT) % 2, _BLOCK).numpy()
    given = packed(vectors, len(vectors.mT), _BLOCK).numpy()
    product = torch.zeros(given.shape, dtype=z.dtype, device="cpu").numpy()
    threads = min(torch.get_num_threads(), max(1, len(points) // 4))
    order = 0 if math.isinf(smoothness) else round(2 * smoothness)
    arguments = points, given, product, order, points.dtype.type(LOWEST_EXPONENT[z.dtype])
    # torch aligns its arrays for the widest vector registers, which NumPy and Numba do not.
    scratch = z.new_empty(threads, 4 + given.shape[1], _BLOCK).numpy()
    # Numba's own thread pools do not survive a fork, or calls from two threads at once.
    with ThreadPoolExecutor(max(1, threads - 1)) as pool:
        for total in range(ranks.rank, len(points), ranks.size):
            others = [pool.submit(_round, *arguments, scratch, total, share) for share in range(1, threads)]
            _round(*arguments, scratch, total, 0)
            for other in others:
                other.result()
    return unpacked(torch.from_numpy(product), len(z))


def _compiled(function: Callable[..., Any]) -> Any:
    options = {"nogil": True, "fastmath": _FAST_MATH, "error_model": "numpy"}
    try:
        return numba.njit(function, cache=True, **options)
    except RuntimeError:  # No folder for the cache can be written to.
        return numba.njit(function, **options)


def _exp(x: float) -> float:
    """exp(x) for a moderate x ≤ 0, in arithmetic that vectorises. A call to the C library would not."""
    raise NotImplementedError("This exists only inside compiled code.")


@overload(_exp, jit_options={"fastmath": _FAST_MATH, "forceinline": True})
def _exp_for(x: Any) -> Callable[[Any], Any]:
    single = x == numba.float32
    real: Any
    real, whole, bias, digits = (np.float32, np.int32, 127, 23) if single else (np.float64, np.int64, 1023, 52)
    terms = tuple(map(real, _TAYLOR[6:] if single else _TAYLOR))

    def exp(x: Any) -> Any:
        twos = np.rint(x * real(1 / math.log(2)))
        rest = x - twos * real(math.log(2))
        series = real(0)
        for term in terms:
            series = series * rest + term
        return series * whole((np.int32(twos) + bias) << digits).view(real)

    return exp


@_compiled
def _round(
    points: np.ndarray,
    given: np.ndarray,
    product: np.ndarray,
    order: int,
    lowest: float,
    scratch: np.ndarray,
    total: int,
    share: int,
) -> None:
    """Pairs of blocks whose indices have the same sum have no block in common, so their threads need no lock."""
    work = scratch[share, :4].reshape(-1)
    # Summing a block apart before it joins the product keeps float32's rounding error from growing with n.
    column_sums = scratch[share, 4:]
    turn = total
    for first in range(len(points)):
        second = (total - first) % len(points)
        if second > first:
            continue
        turn += 1
        if turn % len(scratch) != share:
            continue
        column_sums[:] = 0
        for row in range(0, _BLOCK, 4):
            _squared_distances(points[first], row, points[second], work)
            _correlations(work, order, lowest)
            _accumulate(work, given[first], row, given[second], product[first], column_sums)
        if first != second:
            product[second] += column_sums


@_compiled
def _squared_distances(left: np.ndarray, row: int, right: np.ndarray, work: np.ndarray) -> None:
    """Features come in pairs, which halves the trips through `work`."""
    for j in range(4 * _BLOCK):
        work[j] = 0
    for pair in range(len(left) // 2):
        x, y = 2 * pair, 2 * pair + 1
        ax, bx, cx, dx = left[x, row], left[x, row + 1], left[x, row + 2], left[x, row + 3]
        ay, by, cy, dy = left[y, row], left[y, row + 1], left[y, row + 2], left[y, row + 3]
        for j in range(_BLOCK):
            u, v = right[x, j], right[y, j]
            work[j] += (ax - u) * (ax - u) + (ay - v) * (ay - v)
            work[j + _BLOCK] += (bx - u) * (bx - u) + (by - v) * (by - v)
            work[j + 2 * _BLOCK] += (cx - u) * (cx - u) + (cy - v) * (cy - v)
            work[j + 3 * _BLOCK] += (dx - u) * (dx - u) + (dy - v) * (dy - v)


@_compiled
def _correlations(work: np.ndarray, order: int, lowest: float) -> None:
    """`order` is twice the smoothness, or 0 for RBF."""
    if order == 0:
        for j in range(4 * _BLOCK):
            work[j] = _exp(max(-work[j], lowest))
        return
    real = work.dtype.type
    linear, quadratic = real(order > 1), real((order > 3) / 3)
    for j in range(4 * _BLOCK):
        distance = min(np.sqrt(work[j]), -lowest)
        work[j] = _exp(-distance) * (real(1) + distance * (linear + distance * quadratic))


@_compiled
def _accumulate(
    work: np.ndarray, left: np.ndarray, row: int, right: np.ndarray, row_sums: np.ndarray, column_sums: np.ndarray
) -> None:
    for vector in range(len(left)):
        a, b, c, d = left[vector, row], left[vector, row + 1], left[vector, row + 2], left[vector, row + 3]
        sum_a = sum_b = sum_c = sum_d = work.dtype.type(0)
        for j in range(_BLOCK):
            k_a, k_b, k_c, k_d = work[j], work[j + _BLOCK], work[j + 2 * _BLOCK], work[j + 3 * _BLOCK]
            other = right[vector, j]
            sum_a += k_a * other
            sum_b += k_b * other
            sum_c += k_c * other
            sum_d += k_d * other
            column_sums[vector, j] += k_a * a + k_b * b + k_c * c + k_d * d
        row_sums[vector, row] += sum_a
        row_sums[vector, row + 1] += sum_b
        row_sums[vector, row + 2] += sum_c
        row_sums[vector, row + 3] += sum_d
