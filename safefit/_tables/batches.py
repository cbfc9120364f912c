"""Keeping the columns of all batches in one order."""

from collections.abc import Sequence
from typing import Any

from safefit._tables.conversion import as_table
from safefit._tables.frames import by_name, labels_of, library_of, listed, names_of


class ColumnOrder:
    """Gives the frames in each place of a batch, such as its inputs or targets, the columns of the first one there.

    Attributes:
        names: For each place, the names that are known. Those of the first place may be given.
    """

    def __init__(self, first: list[str] | None = None) -> None:
        self.names = {0: first} if first else {}

    def table(self, item: object, place: int, what: str) -> Any:
        """Make element `place` of a batch a table with its columns in order. An error calls it `what`."""
        table = as_table(item, what)
        if place not in self.names:
            self.names |= {place: names} if (names := names_of(table)) else {}
            return table
        ordered = by_name(table, self.names[place], what)
        if library_of(table) and ordered.shape != table.shape:
            added = [label for label in labels_of(table) if label not in self.names[place]]
            raise ValueError(
                f"{what} has the column(s) {listed(added)}, where only {listed(self.names[place])} were expected. "
                "Give every batch the same columns."
            )
        return ordered


def swap_hint(shapes: Sequence[Sequence[int]]) -> str:
    """Write a sentence for an error, if the shapes of a batch's first two elements look like those of (y, X)."""
    first, second = (shape[-1] if len(shape) > 1 else 1 for shape in shapes[:2])
    return " If the batch is (y, X), swap them." if second > first or len(shapes[1]) > len(shapes[0]) else ""
