"""Points in blocks, feature by feature, so that compiled loops read memory in order."""

from torch import Tensor


def packed(rows: Tensor, columns: int, block: int) -> Tensor:
    """Rearrange a matrix as (blocks, `columns`, points of the block), filled up with zeros."""
    whole, rest = divmod(len(rows), block)
    blocks = rows.new_zeros(whole + bool(rest), columns, block)
    filled = blocks[:, : rows.size(1)].mT
    filled[:whole] = rows[: whole * block].unflatten(0, (whole, block))
    filled[whole:, :rest] = rows[whole * block :]
    return blocks


def unpacked(blocks: Tensor, rows: int) -> Tensor:
    """Undo `packed`."""
    return blocks.mT.contiguous().flatten(0, 1)[:rows]
