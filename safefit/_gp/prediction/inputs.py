"""Test points, as people hold them, turned into checked chunks on the model's device."""

import math
from typing import Any

import numpy as np
import torch
from gpytorch.models import ApproximateGP
from torch import Tensor

from safefit._gp.batches import require_finite
from safefit._memory.rows import as_table, forget_pages, rows_of


class Inputs:
    """Chunks run along the last axis but one, or along all the leading axes once those are `flatten`ed."""

    def __init__(self, X: Any, model: Any, device: torch.device, dtype: torch.dtype) -> None:
        several = isinstance(X, tuple) and len(getattr(model, "train_inputs", None) or ()) > 1
        tables = [as_table(part) for part in (X if several else [X])]
        if not all(table.shape for table in tables):
            raise ValueError("X is a single number. Pass one row for each point.")
        self._tables = [table if len(table.shape) > 1 else _as_column(table) for table in tables]
        self._device, self._dtype, self.is_flat = device, dtype, False
        *self.batch_shape, self.rows, columns = self._tables[0].shape
        if (expected := _columns_of(model)) and columns not in expected:
            raise ValueError(
                f"X has {columns} column(s), but the model takes {' or '.join(map(str, expected))}. Pass one row for "
                "each point, with the columns that the model was built on."
            )

    def flatten(self) -> None:
        self.rows, self.is_flat = self.rows * math.prod(self.batch_shape), True

    def chunk(self, start: int, stop: int) -> list[Tensor]:
        tensors = [self._converted(self._rows_of(table, start, stop)) for table in self._tables]
        for table, tensor in zip(self._tables, tensors, strict=True):
            forget_pages(table)
            require_finite(tensor, f"X, in rows {start:,} to {stop - 1:,},")
        return tensors

    def trial(self, count: int, batched: bool = True) -> list[Tensor]:
        """`count` copies of one point, for finding shapes and sizes."""
        if not self.rows or 0 in self.batch_shape:
            points = [self._converted(np.zeros((*self.batch_shape, 1, table.shape[-1]))) for table in self._tables]
            points = [x if batched and not self.is_flat else x.new_zeros(1, x.size(-1)) for x in points]
        else:
            points = [x if batched else x.flatten(0, -2)[:1] for x in self.chunk(0, 1)]
        return [x.repeat_interleave(count, dim=-2) for x in points]

    def _rows_of(self, table: Any, start: int, stop: int) -> Any:
        if len(table.shape) == 2:
            return rows_of(table, start, stop)
        if self.is_flat:
            return table[tuple(index.tolist() for index in np.unravel_index(range(start, stop), table.shape[:-1]))]
        return table[..., start:stop, :]

    def _converted(self, rows: Any) -> Tensor:
        if not isinstance(rows, Tensor):
            try:
                keeps_integers = len(self._tables) > 1 and np.asarray(rows).dtype.kind in "iu"
                rows = torch.from_numpy(np.array(rows, dtype=np.int64 if keeps_integers else np.float64, order="C"))
            except (TypeError, ValueError) as error:
                raise TypeError(f"X must hold only numbers. Encode or drop the other columns: {error}") from None
        is_index = len(self._tables) > 1 and not rows.is_floating_point()
        return rows.detach().to(self._device, rows.dtype if is_index else self._dtype)


def _as_column(vector: Any) -> Any:
    return (vector if isinstance(vector, Tensor | np.ndarray) else np.asarray(vector))[:, None]


def _columns_of(model: Any) -> list[int]:
    """The numbers of columns that the model takes, as far as they can be known."""
    if members := getattr(model, "models", None):
        return _columns_of(members[0])
    transforms: Any = getattr(getattr(model, "input_transform", None), "modules", list)()
    if any(not getattr(transform, "transform_on_train", True) for transform in transforms):
        return []  # It may add columns to test points only.
    if hasattr(model, "num_non_task_features"):
        return [model.num_non_task_features, model.num_non_task_features + 1]
    if (raw := getattr(model, "_original_train_inputs", None)) is not None:
        return [raw.size(-1)]
    if inputs := getattr(model, "train_inputs", None):
        return [inputs[0].size(-1)] if inputs[0].dim() > 1 else []
    inner = getattr(model, "model", model)
    points = [getattr(module, "inducing_points", None) for module in inner.modules()]
    points = [tensor for tensor in points if isinstance(tensor, Tensor)]
    takes_them_directly = type(inner).__call__ is ApproximateGP.__call__ and len(points) == 1
    reshapes = type(getattr(model, "input_transform", None)).__name__ not in ("NoneType", "Normalize")
    return [points[0].size(-1)] if takes_them_directly and not reshapes else []  # type: ignore[union-attr]
