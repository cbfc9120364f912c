"""Test points, as people hold them, turned into checked chunks on the model's device."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from safefit._gp.loaders.batches import as_tensor, require_finite
from safefit._gp.loaders.labels import signed
from safefit._gp.loaders.layout import column_names, has_rows_first, takes_tokens, widths_of
from safefit._tables.arrays import forget_pages, rows_of
from safefit._tables.conversion import as_table, to_numpy


class Inputs:
    """Chunks run along the last axis but one, or along all the leading axes once those are `flatten`ed.

    For a network that comes before the GP, they run along the first axis.
    """

    def __init__(self, X: Any, model: Any, device: torch.device, dtype: torch.dtype) -> None:
        several = isinstance(X, tuple) and len(getattr(model, "train_inputs", None) or ()) > 1
        first, *others = X if several else [X]
        # Members that were fitted on different columns can still be given an array.
        has_labels = hasattr(type(first), "columns") or hasattr(first, "iloc")
        tables = [as_table(first, names=column_names(model) if has_labels else None), *map(as_table, others)]
        if not all(table.shape for table in tables):
            raise ValueError("X is a single number. Pass one row for each point.")
        self._tables = [table if len(table.shape) > 1 else _as_column(table) for table in tables]
        self._device, self._dtype, self.is_flat = device, dtype, False
        self._keeps_integers, self._rows_first = several or takes_tokens(model), has_rows_first(model)
        shape = self._tables[0].shape
        self.batch_shape: list[int]
        *self.batch_shape, self.rows, columns = (shape[0], shape[-1]) if self._rows_first else shape
        self._rows = self.rows
        self.point_shapes = tuple(
            tuple(table.shape[1:] if self._rows_first else (*table.shape[:-2], table.shape[-1]))
            for table in self._tables
        )
        if (expected := widths_of(model)) and columns not in expected:
            raise ValueError(
                f"X has {columns} column(s), but the model takes {' or '.join(map(str, expected))}. Pass one row for "
                "each point, with the columns that the model was built on."
            )

    def flatten(self) -> None:
        self.rows, self.is_flat = self._rows * math.prod(self.batch_shape), True

    def chunk(self, start: int, stop: int) -> list[Tensor]:
        tensors = [self._converted(self._rows_of(table, start, stop)) for table in self._tables]
        for table, tensor in zip(self._tables, tensors, strict=True):
            forget_pages(table)
            require_finite(tensor, f"X, in rows {start:,} to {stop - 1:,},")
        return tensors

    def trial(self, count: int, batched: bool = True) -> list[Tensor]:
        """`count` copies of one point, for finding shapes and sizes."""
        if self._rows_first:
            points = self.chunk(0, 1 if self.rows else 0)
            return [(x if len(x) else x.new_zeros(1, *x.shape[1:])).repeat_interleave(count, dim=0) for x in points]
        if not self.rows or 0 in self.batch_shape:
            points = [self._converted(np.zeros((*self.batch_shape, 1, table.shape[-1]))) for table in self._tables]
            points = [x if batched and not self.is_flat else x.new_zeros(1, x.size(-1)) for x in points]
        else:
            points = [x if batched else x.flatten(0, -2)[:1] for x in self.chunk(0, 1)]
        return [x.repeat_interleave(count, dim=-2) for x in points]

    def _rows_of(self, table: Any, start: int, stop: int) -> Any:
        if len(table.shape) == 2 or self._rows_first:
            return rows_of(table, start, stop)
        if self.is_flat:
            return table[tuple(index.tolist() for index in np.unravel_index(range(start, stop), table.shape[:-1]))]
        return table[..., start:stop, :]

    def _converted(self, rows: Any) -> Tensor:
        tensor = as_tensor(rows, "X")
        is_index = self._keeps_integers and not tensor.is_floating_point()
        return signed(tensor.to(self._device)) if is_index else tensor.to(self._device, self._dtype)


def _as_column(vector: Any) -> Any:
    return (vector if isinstance(vector, Tensor | np.ndarray) else to_numpy(vector, "X"))[:, None]
