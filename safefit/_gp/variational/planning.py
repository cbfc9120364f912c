"""How many rows of a batch a variational GP can take at once. This is arithmetic, and touches no tensor."""

import math
from dataclasses import dataclass, replace

from safefit._core.errors import MemoryBudgetError
from safefit._core.memory.host import HOST_MARGIN, HOST_SLACK, POOLED_BELOW

# Counts of live arrays besides the kernel's, measured: in the model's dtype, and in the float64 of factorisations.
_COPIES, _SQUARE_FLOAT64_COPIES, _CROSS_FLOAT64_COPIES = 6, 6, 1
_FEWEST_KERNEL_COPIES = 4
# A parameter has its gradient, an optimiser's two moments, and the copies that a failed step or fit goes back to.
_PARAMETER_COPIES = 5
_UNUSUAL_SHARE = 0.6
FEWEST_ROWS, _USEFUL_ROWS = 8, 256


@dataclass(frozen=True)
class Footprint:
    """The sizes that decide a variational GP's memory.

    Attributes:
        layers: For each set of inducing points, their number and how many latent functions use them.
        other_parameters: How many numbers are optimised besides q(u).
        kernel_entry: Bytes that the kernel allocates for each entry of one matrix.
        sampled_layers: The same for the layers of a deep GP after its first, which are computed for every sample.
        samples: How many samples go through those at once.
        is_usual: Whether its strategies are those that the counts were measured on. Others may take less, and are
            given the benefit of the doubt, as the first step is guarded.
    """

    layers: tuple[tuple[int, int], ...]
    other_parameters: int
    itemsize: int
    on_host: bool
    kernel_entry: float = 0.0
    sampled_layers: tuple[tuple[int, int], ...] = ()
    samples: int = 1
    is_usual: bool = True

    @property
    def inducing(self) -> int:
        return max((points for points, _ in self.layers + self.sampled_layers), default=0)

    def bytes_for(self, rows: int) -> int:
        own_dtype = _COPIES * self.itemsize + max(self.kernel_entry, _FEWEST_KERNEL_COPIES * self.itemsize)
        square, cross = own_dtype + _SQUARE_FLOAT64_COPIES * 8, own_dtype + _CROSS_FLOAT64_COPIES * 8
        slack = HOST_SLACK if self.on_host else 1.0
        layers = [*self.layers, *((points, self.samples * functions) for points, functions in self.sampled_layers)]
        squares = [functions * points**2 for points, functions in layers]
        fixed = sum(size * square * (slack if size * self.itemsize < POOLED_BELOW else 1.0) for size in squares)
        by_formula = sum(functions * points * rows * cross for points, functions in layers)
        others = _PARAMETER_COPIES * self.other_parameters * self.itemsize + HOST_MARGIN * self.on_host
        for_rows = max(by_formula, 64 * self.itemsize * rows)
        return int(fixed + for_rows * slack + others)

    def rows_within(self, budget: int) -> int:
        """Find the most rows that fit. Raises MemoryBudgetError if the inducing matrices alone do not."""
        allowed = budget if self.is_usual else budget / _UNUSUAL_SHARE
        if self.bytes_for(FEWEST_ROWS) > allowed:
            # Each part repeats the work on the inducing matrices, so room for only the fewest rows is no remedy.
            raise MemoryBudgetError(
                self.bytes_for(min(max(self.inducing, FEWEST_ROWS), _USEFUL_ROWS)), budget, self._remedy(budget)
            )
        rows = FEWEST_ROWS
        while self.bytes_for(more := math.ceil(rows * 1.1)) <= allowed:
            rows = more
        return rows

    def samples_within(self, budget: int, rows: int, most: int) -> int:
        """Find the most samples, up to `most`, that fit with so many rows."""
        return next(
            (count for count in range(most, 1, -1) if replace(self, samples=count).bytes_for(rows) <= budget), 1
        )

    def _remedy(self, budget: int) -> str:
        count = self.inducing
        while count and self._with_inducing(count).bytes_for(max(count, FEWEST_ROWS)) > budget:
            count = min(count - 1, int(count * 0.97))
        fewer = f", or use at most {count:,} inducing points in place of {self.inducing:,}" if count else ""
        return f"Raise memory_limit or free some memory{fewer}."

    def _with_inducing(self, count: int) -> "Footprint":
        layers, sampled = (
            tuple((min(points, count), functions) for points, functions in each)
            for each in (self.layers, self.sampled_layers)
        )
        return replace(self, layers=layers, sampled_layers=sampled)
