"""Turning a loader, as people write them, into checked batches on the model's device."""

import contextlib
import inspect
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from gpytorch import settings
from gpytorch.likelihoods import GaussianLikelihoodWithMissingObs
from gpytorch.mlls import MarginalLogLikelihood
from torch import Tensor
from torch.nn import Module

from safefit._core.backoff import is_out_of_memory
from safefit._gp.loaders.labels import require_labels, signed
from safefit._gp.loaders.layout import NAMES, column_names, has_rows_first, takes_any_length, takes_tokens, widths_of
from safefit._gp.loaders.reader import Reader, names_in
from safefit._gp.loaders.transforms import Transforms
from safefit._gp.upstream.models import device_of, dtype_of, stored_noise
from safefit._tables.batches import ColumnOrder, swap_hint
from safefit._tables.conversion import to_numpy
from safefit._torch.distributed import Ranks
from safefit._torch.state import random_state, restore_random_state


@dataclass(frozen=True)
class Batch:
    """One batch, as the model and the MLL take it.

    Attributes:
        arguments, keywords: The tensors that follow the targets.
        rows_first: Whether the rows are the first axis, as with images, and not the last but one, as for a GP.
    """

    inputs: tuple[Tensor, ...]
    targets: Tensor
    arguments: tuple[Tensor, ...]
    keywords: dict[str, Tensor]
    rows_first: bool = False

    @property
    def rows(self) -> int:
        return self.inputs[0].size(-2 if self.inputs[0].dim() > 1 and not self.rows_first else 0)

    def row_axis(self, item: object) -> int | None:
        """Find the axis of `item` that runs over the rows, if it has one."""
        axes = [axis for axis, size in enumerate(getattr(item, "shape", ())) if size == self.rows]
        inputs_axis = 0 if self.rows_first else self.inputs[0].dim() - 2
        return inputs_axis if inputs_axis in axes else next(reversed(axes), None)

    def take(self, rows: slice | Tensor) -> "Batch":
        return self.map(lambda t: t if (axis := self.row_axis(t)) is None else t[(*[slice(None)] * axis, rows)])

    @staticmethod
    def join(batches: Sequence["Batch"]) -> "Batch":
        """Concatenate batches along their rows."""
        first = max(batches, key=lambda batch: batch.rows)
        if len(batches) == 1:
            return first
        try:
            columns = iter(list(zip(*(batch.tensors() for batch in batches), strict=True)))
            return first.map(lambda tensor: torch.cat(next(columns), first.row_axis(tensor) or 0))
        except (RuntimeError, ValueError) as error:
            if is_out_of_memory(error):
                raise
            shapes = {str([tuple(tensor.shape) for tensor in batch.tensors()]) for batch in batches}
            raise ValueError(f"The loader's batches must differ only in length, but are {sorted(shapes)}.") from None

    def to(self, dtype: torch.dtype) -> "Batch":
        return self.map(lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor)

    def tensors(self) -> list[Tensor]:
        return [*self.inputs, self.targets, *self.arguments, *self.keywords.values()]

    def map(self, function: Callable[[Tensor], Tensor]) -> "Batch":
        return Batch(
            tuple(map(function, self.inputs)),
            function(self.targets),
            tuple(map(function, self.arguments)),
            {name: function(tensor) for name, tensor in self.keywords.items()},
            self.rows_first,
        )


class Batches:
    """The loader's batches, epoch after epoch.

    Attributes:
        step_rows: In the last batches of all ranks together.
    """

    def __init__(
        self,
        loader: Iterable[object],
        mll: MarginalLogLikelihood,
        owner: Module | None,
        ranks: Ranks,
        resumable: bool = False,
    ) -> None:
        if isinstance(loader, torch.utils.data.Dataset) and not isinstance(loader, Iterable):
            raise TypeError("data_loader is a Dataset. Wrap it: DataLoader(dataset, batch_size=1024, shuffle=True).")
        if isinstance(loader, Tensor | np.ndarray | str) or not isinstance(loader, Iterable):
            raise TypeError(
                f"data_loader must yield (X, y) batches, and a {type(loader).__name__} does not. "
                "Pass DataLoader(TensorDataset(X, y), batch_size=1024, shuffle=True)."
            )
        self.loader, self.is_one_shot = loader, isinstance(loader, Iterator)
        self._reader = Reader(loader, resumable)
        self.epochs = self.rows_read = self.step_rows = 0
        self._mll, self._ranks = mll, ranks
        self._transforms = Transforms(owner)
        self._input_count = len(getattr(mll.model, "train_inputs", None) or [None])
        self._extra_names = _extra_names(mll)
        self._iterator: Iterator[Batch] | None = None
        model = mll.model if owner is None else owner
        self._takes_tokens, self._takes_any_length = takes_tokens(model), takes_any_length(model)
        self._has_rows_first = has_rows_first(model)
        self._widths = widths_of(model)
        self._targets_per_row: int | None = None
        self._columns, self._had_names, self._is_begun = ColumnOrder(), NAMES in vars(mll.model), False
        self._columns.names = {0: names} if (names := column_names(mll.model)) else {}
        self.refresh()

    def refresh(self) -> None:
        """Send batches to the device and dtype that the model has now."""
        self._device, self._dtype = device_of(self._mll), dtype_of(self._mll)

    def for_next_step(self) -> Batch | None:
        """Read the next batch, going on to a new epoch if need be.

        A rank whose shard has ended before the others' gets None: starting it again would count its rows twice.
        """
        while True:
            if self._iterator is None:
                self._iterator = self._checked(self._reader.epoch())
            batch = next(self._iterator, None)
            self.step_rows = self._ranks.sum(0 if batch is None else batch.rows)
            if self.step_rows:
                self.rows_read += self.step_rows
                return batch
            self._iterator = None
            self.epochs += 1

    def place(self) -> dict[str, Any]:
        """Return what a checkpoint stores to find this place again."""
        return {
            "epochs": self.epochs,
            "rows_read": self.rows_read,
            "reader": self._reader.place(),
            "columns": self._columns.names,
        }

    def return_to(self, place: dict[str, Any]) -> tuple[bool, bool]:
        """Read up to a place, and tell whether the loader gave the same rows as before, and in the same order."""
        rest, same_rows, same_order = self._reader.return_to(place["reader"])
        self._iterator = None if rest is None else self._checked(rest, may_be_empty=True)
        self.epochs, self.rows_read = place["epochs"], place["rows_read"]
        self._is_begun = bool(place["reader"]["begun"])
        # Format 1 has no names, and its fits took the columns as they came.
        self._columns.names |= place.get("columns") or self._reader.first_names
        self._remember_names()
        return same_rows, same_order

    def close(self) -> None:
        """Let go of the iterator, which ends its worker processes."""
        self._iterator = None

    def epoch(self) -> Iterator[Batch]:
        """Make one pass over this rank's shard, for fits that take no steps on single batches."""
        self._iterator = None
        yield from self._checked(self._reader.epoch())
        self.epochs += 1

    @contextlib.contextmanager
    def peeking(self, on_record: bool) -> Iterator[Callable[[], Iterator[Batch]]]:
        """Lend a function that reads an epoch. Later steps get the batches that they would have got anyway.

        Args:
            on_record: Whether checkpoints count this pass, as they must if steps follow: a loader may have state.
        """
        before = random_state(self._device, self._reader.generators)
        try:
            yield lambda: self._checked(self._reader.peek(on_record))
        finally:
            if not self.is_one_shot:  # Its batches are kept, and it would make them again from the same draws.
                restore_random_state(before, self._device, self._reader.generators)

    def _checked(self, raw_batches: Iterator[tuple[int, object]], may_be_empty: bool = False) -> Iterator[Batch]:
        for position, raw in raw_batches:
            try:
                batch = self._prepare(raw, f"Batch {position} of data_loader (epoch {self.epochs})")
            except (TypeError, ValueError):
                if not self._had_names and not self.rows_read:  # Nothing has been learned from those columns.
                    vars(self._mll.model).pop(NAMES, None)
                raise
            if batch.targets.numel():
                may_be_empty = True
                yield batch
        if not may_be_empty:
            raise ValueError(self._why_empty())

    def _prepare(self, raw: object, where: str) -> Batch:
        count = self._input_count
        if not isinstance(raw, Sequence) or isinstance(raw, str) or len(raw) <= count:
            found = f"has {len(raw)} element(s)" if isinstance(raw, list | tuple) else f"is a {type(raw).__name__}"
            raise TypeError(f"{where} {found}. Each batch must be a tuple or list of {count} input(s) and the targets.")
        if not self._is_begun:
            self._agree_on_names(raw)
        tensors = [self._tensor(item, where, index) for index, item in enumerate(raw)]
        self._remember_names()
        inputs = [x.unsqueeze(-1) if x.dim() == 1 else x for x in tensors[:count]]
        if count == 1 and not self._takes_tokens:
            inputs = [inputs[0].to(self._dtype)]
        arguments = tuple(tensors[count + 1 :])
        keywords: dict[str, Tensor] = {}
        if self._extra_names is not None:
            if len(arguments) > len(self._extra_names):
                raise TypeError(
                    f"{where} has {len(raw)} elements, but {type(self._mll.likelihood).__name__} takes only "
                    f"{', '.join(['inputs', 'targets', *self._extra_names])}. Leave the rest out of the dataset."
                )
            arguments, keywords = (), dict(zip(self._extra_names, arguments, strict=False))
        if "noise" in keywords and keywords["noise"].dim() == 2 and keywords["noise"].size(-1) == 1:
            keywords["noise"] = keywords["noise"].squeeze(-1)
        x, targets = inputs[0], tensors[count]
        is_batch_of_gps = x.size(0) > 1 and targets.shape[: x.dim() - 1] == x.shape[:-1] if x.dim() > 2 else True
        rows_first = self._has_rows_first and not is_batch_of_gps and targets.shape[:1] == x.shape[:1]
        if x.numel() or targets.numel():
            self._require_shapes(x, targets, rows_first, where)
            self._require_noise(x.size(0 if rows_first else -2), keywords, where)
            inputs[0], targets = self._transforms.apply(x, targets, keywords, where)
            require_labels(targets, self._mll.likelihood, f"{where}: the targets")
        return Batch(tuple(inputs), targets, arguments, keywords, rows_first)

    def _agree_on_names(self, raw: object) -> None:
        """Take the order of the columns from the first rank that has names. Their files may differ in it."""
        self._is_begun = True
        for names in reversed(self._ranks.all_gather(names_in(raw) | self._columns.names)):
            self._columns.names |= names

    def _remember_names(self) -> None:
        if 0 in self._columns.names:
            vars(self._mll.model)[NAMES] = self._columns.names[0]

    def _require_shapes(self, x: Tensor, targets: Tensor, rows_first: bool, where: str) -> None:
        if not x.dim():
            raise ValueError(f"{where} has a single number for its inputs. Each batch must hold rows: set batch_size.")
        hint = swap_hint([x.shape, targets.shape])
        if self._widths and x.size(-1) not in self._widths:
            is_bare = self._transforms.owner is None and self._targets_per_row is None
            hint = hint or " If a network comes before the GP, pass the whole module as model=." * is_bare
            raise ValueError(
                f"{where} has inputs of {x.size(-1)} column(s), where {' or '.join(map(str, self._widths))} were "
                f"expected. Give every batch the columns that the model was built on.{hint}"
            )
        rows = x.size(0 if rows_first else -2)
        if rows not in targets.shape:
            raise ValueError(
                f"{where} has {rows} rows of inputs, but its targets have shape {tuple(targets.shape)}. Give one "
                f"target for each row.{hint}"
            )
        per_row = math.prod(targets.shape) // max(1, rows)
        if per_row != (self._targets_per_row or per_row):
            raise ValueError(
                f"{where} has {per_row} target(s) for each row, where {self._targets_per_row} were expected, as in "
                "the first batch. Give every batch the same targets."
            )
        self._targets_per_row = per_row
        self._widths = self._widths or ([] if self._takes_any_length else [x.size(-1)])

    def _require_noise(self, rows: int, keywords: dict[str, Tensor], where: str) -> None:
        if "noise" in keywords and keywords["noise"].numel() > 1 and rows not in keywords["noise"].shape:
            raise ValueError(
                f"{where} has {rows} rows, but its noise has shape {tuple(keywords['noise'].shape)}. Give one noise "
                "for each row."
            )
        stored = stored_noise(self._mll.likelihood)
        if stored is not None and "noise" not in keywords and stored.size(-1) != rows:
            raise ValueError(
                f"{where} has {rows} rows, but the likelihood's fixed noise is for {stored.size(-1)}. Give each row's "
                "noise as a third tensor: TensorDataset(X, y, noise)."
            )

    def _tensor(self, item: object, where: str, index: int) -> Tensor:
        name = (["inputs"] * self._input_count + ["targets"] + ["likelihood argument"] * index)[index]
        what = f"{where}: element {index} ({name})"
        tensor = as_tensor(item if isinstance(item, Tensor) else self._columns.table(item, index, what), what)
        if tensor.is_floating_point() or tensor.dtype == torch.bool:
            tensor = tensor.to(self._dtype)
            skips_missing = isinstance(self._mll.likelihood, GaussianLikelihoodWithMissingObs) or nan_policy_is_set()
            require_finite(tensor, what, name == "targets" and skips_missing)
        return signed(tensor.to(self._device))

    def _why_empty(self) -> str:
        if self.is_one_shot or self.epochs:
            return (
                "data_loader is exhausted: a generator or an iterator can be read only once, and a fit needs several "
                "epochs. Pass a DataLoader, a list of batches, or an object whose __iter__ starts afresh."
            )
        if getattr(self.loader, "drop_last", False):
            return (
                f"data_loader is empty: it has drop_last=True and fewer rows than batch_size="
                f"{getattr(self.loader, 'batch_size', None)}. Lower batch_size, or pass drop_last=False."
            )
        return "data_loader is empty: it yields no batches. Check that its dataset has rows."


def as_tensor(item: object, what: str) -> Tensor:
    """Convert any table of numbers. An array is copied, because a reader may fill it again. Errors call it `what`."""
    tensor = item.detach() if isinstance(item, Tensor) else torch.from_numpy(np.array(to_numpy(item, what), order="C"))
    return tensor.double() if tensor.dtype == torch.uint64 else tensor  # Half of those are negative in int64.


def nan_policy_is_set() -> bool:
    return bool(settings.observation_nan_policy.value() != "ignore")


def require_finite(tensor: Tensor, what: str, may_be_missing: bool = False) -> None:
    """Raise ValueError, calling the tensor `what`, if it holds infinities, or NaNs that may not be there."""
    if not tensor.is_floating_point() or bool(tensor.sum().isfinite()):
        return
    if count := int((tensor.isinf() if may_be_missing else ~tensor.isfinite()).sum()):
        raise ValueError(f"{what} has {count} NaN or infinite value(s) in {tensor.dtype}. Drop or impute those rows.")


def _extra_names(mll: MarginalLogLikelihood) -> list[str] | None:
    """List the likelihood's names for a batch's further tensors, or None if the MLL takes them by position."""
    accepted = list(inspect.signature(mll.forward).parameters.values())[2:]
    if any(p.kind in (p.VAR_POSITIONAL, p.POSITIONAL_OR_KEYWORD) for p in accepted):
        return None
    named = list(inspect.signature(mll.likelihood.forward).parameters.values())[1:]
    names = [p.name for p in named if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    return names or ([] if stored_noise(mll.likelihood) is None else ["noise"])
