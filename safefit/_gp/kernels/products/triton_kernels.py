"""Triton kernels for the product of an RBF or Matérn correlation matrix with vectors, and for its gradient.

A program owns one block of rows and walks along the columns, a step of a few at a time, as KeOps does (Charlier et al.
2021). Tiles are (STEP, BLOCK): Triton spreads the last axis over the threads, so each thread has whole rows, and sums
along them need neither shuffles nor shared memory. Distances come from differences, which do not cancel far from the
origin, and there is no `tl.dot` that could use TF32.

Arrays are packed as (blocks, columns, BLOCK) and filled up with zeros. So no load needs a mask, and only the start of a
block needs a 64-bit offset. Programs along the grid's second axis take turns at the steps, each with its own output.
`ORDER` is twice the smoothness, or 0 for RBF.
"""

import triton
import triton.language as tl


@triton.jit
def _block(packed: tl.tensor, block: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """Point to the first column of one block."""
    return packed + block.to(tl.int64) * (WIDTH * BLOCK) + tl.arange(0, BLOCK)[None, :]


@triton.jit
def _step(
    packed: tl.tensor, step: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr, STEP: tl.constexpr
) -> tl.tensor:
    """Point to the first column of one step's points. Loads are vectorised only while this has one axis."""
    block, place = step // (BLOCK // STEP), step % (BLOCK // STEP)
    return packed + block.to(tl.int64) * (WIDTH * BLOCK) + place * STEP + tl.arange(0, STEP)


@triton.jit
def _squared_distances(
    rows: tl.tensor, columns: tl.tensor, FEATURES: tl.constexpr, BLOCK: tl.constexpr, STEP: tl.constexpr
) -> tl.tensor:
    squares = tl.zeros((STEP, BLOCK), rows.dtype.element_ty)
    for feature in range(FEATURES):
        difference = tl.load(columns + feature * BLOCK)[:, None] - tl.load(rows + feature * BLOCK)
        squares += difference * difference
    return squares


@triton.jit
def _decay(x: tl.tensor) -> tl.tensor:
    """Compute exp(−x). In float32, exp2 is one instruction, and exp spends three more on denormal results."""
    return tl.exp(-x) if x.dtype == tl.float64 else tl.exp2(x * -1.4426950408889634)


@triton.jit
def _profile(squares: tl.tensor, ORDER: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Compute the correlation, and minus its derivative by the squared distance."""
    if ORDER == 0:
        correlation = _decay(squares)
        slope = correlation
    else:
        squares = tl.minimum(squares, 1e6)  # An overflow would give 0 × ∞.
        distance = tl.sqrt(squares)
        decay = _decay(distance)
        if ORDER == 1:
            correlation = decay
            # Like GPyTorch, this gives coincident points no gradient.
            slope = 0.5 * decay / tl.where(distance > 0, distance, float("inf"))
        elif ORDER == 3:
            correlation = decay + decay * distance
            slope = 0.5 * decay
        else:
            third = tl.full((1, 1), 1, squares.dtype) / 3  # Some versions round a literal to float32.
            correlation = decay * (1 + distance + third * squares)
            slope = 0.5 * third * (decay + decay * distance)
    return correlation, slope


@triton.jit(do_not_specialize=["first", "last"])
def product(
    points: tl.tensor,
    vectors: tl.tensor,
    out: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    ORDER: tl.constexpr,
    FEATURES: tl.constexpr,
    COUNT: tl.constexpr,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Add Σⱼ kᵢⱼ vⱼ over the steps from `first` to `last` to `out`, for COUNT ≤ 16 vectors."""
    block, turn = tl.program_id(0), tl.program_id(1)
    rows = _block(points, block, FEATURES, BLOCK)
    # A thread has all the slots of its rows, so the choice of a slot compiles to nothing, and so do unused slots.
    slots = tl.arange(0, 16)[:, None]
    sums = tl.zeros((16, BLOCK), points.dtype.element_ty)
    step = first + turn
    while step < last:  # The interpreter cannot run a `range` up to an argument.
        squares = _squared_distances(rows, _step(points, step, FEATURES, BLOCK, STEP), FEATURES, BLOCK, STEP)
        correlation, _ = _profile(squares, ORDER)
        theirs = _step(vectors, step, COUNT, BLOCK, STEP)
        for vector in tl.static_range(COUNT):
            part = tl.sum(correlation * tl.load(theirs + vector * BLOCK)[:, None], 0)[None, :]
            sums = tl.where(slots == vector, sums + part, sums)
        step += tl.num_programs(1)
    own = _block(out, turn * tl.num_programs(0) + block, COUNT, BLOCK) + slots * BLOCK
    tl.store(own, tl.load(own, slots < COUNT) + sums, slots < COUNT)


@triton.jit(do_not_specialize=["first", "last"])
def gradient(
    points: tl.tensor,
    vectors: tl.tensor,
    out: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    ORDER: tl.constexpr,
    FEATURES: tl.constexpr,
    COUNT: tl.constexpr,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Add Σⱼ wᵢⱼ slopeᵢⱼ (zⱼ − zᵢ) and then Σⱼ wᵢⱼ kᵢⱼ to `out`. `vectors` is [L, R], and W = L Rᵀ + R Lᵀ."""
    block, turn = tl.program_id(0), tl.program_id(1)
    rows, ours = _block(points, block, FEATURES, BLOCK), _block(vectors, block, 2 * COUNT, BLOCK)
    own = _block(out, turn * tl.num_programs(0) + block, FEATURES + 1, BLOCK)
    total = tl.zeros((1, BLOCK), points.dtype.element_ty)
    step = first + turn
    while step < last:
        columns, theirs = _step(points, step, FEATURES, BLOCK, STEP), _step(vectors, step, 2 * COUNT, BLOCK, STEP)
        correlation, slope = _profile(_squared_distances(rows, columns, FEATURES, BLOCK, STEP), ORDER)
        weights = tl.zeros((STEP, BLOCK), points.dtype.element_ty)
        for vector in range(COUNT):
            left, right = vector * BLOCK, (COUNT + vector) * BLOCK
            weights += tl.load(ours + left) * tl.load(theirs + right)[:, None]
            weights += tl.load(ours + right) * tl.load(theirs + left)[:, None]
        total += tl.sum(weights * correlation, 0)[None, :]
        weights *= slope
        # These sums are kept in memory, as registers would limit the number of features. An atomic does not wait for
        # its load, and only one thread adds to each address, so the result is the same every time.
        for feature in range(FEATURES):
            difference = tl.load(columns + feature * BLOCK)[:, None] - tl.load(rows + feature * BLOCK)
            tl.atomic_add(own + feature * BLOCK, tl.sum(weights * difference, 0)[None, :], sem="relaxed")
        step += tl.num_programs(1)
    tl.atomic_add(own + FEATURES * BLOCK, total, sem="relaxed")
