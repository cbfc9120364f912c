"""The parameters that bear on memory, and the memory of the trees themselves."""

import re
from collections.abc import Mapping
from typing import NamedTuple, cast

from xgboost import Booster

from safefit._core.memory.sizes import KIB

NODES_AT_ONCE = 512  # The children of the nodes that are expanded together.


class Bytes(NamedTuple):
    """What some trees take: as they stand, and more while they are saved and loaded, as `Booster.reset` does."""

    resident: int = 0
    saving: int = 0

    @property
    def total(self) -> int:
        return self.resident + self.saving

    def plus(self, other: "Bytes", times: int = 1) -> "Bytes":
        return Bytes(self.resident + times * other.resident, self.saving + times * other.saving)


_TREE, _NODE, _OUTPUT = Bytes(KIB, 11 * KIB // 2), Bytes(100, 240), Bytes(16, 24)
# A categorical split holds a bit for each level, and is saved as a list of the levels that go right.
_EIGHT_LEVELS, _LISTED_LEVEL = Bytes(2, 2), Bytes(0, 24)
_SAVED_ONLY = 2  # Saving without loading takes this many times less.
_SAVED_NODE_BYTES = 34
# An array of 32-bit integers in UBJSON, and its length. The last name is that of the segments of categorical splits.
_ARRAY = re.compile(rb"(left_children|categories|categories_nodes)\[\$l#L(.{8})", re.DOTALL)
_PARENTS = re.compile(rb"parents\[\$l#L(.{8})", re.DOTALL)


class TreeParams(NamedTuple):
    """The parameters that bear on memory.

    Attributes:
        method: "hist", "approx", "exact" or "linear".
        max_depth: 0 for no bound, as is `max_leaves`.
        min_leaf_rows: The fewest rows that `min_child_weight` lets a leaf have.
        targets: The columns of the labels.
        outputs: Classes, targets or quantiles.
        vector_leaves: Whether one tree serves all outputs.
        parallel: Trees for each output in a round.
        objective_bytes: What the objective and the weights take for a row, beyond a gradient.
        may_stop: Whether it may end before `rounds`.
        given_cache: The user's `max_cached_hist_node`.
        constant_hessian: Whether "approx" can keep its first quantiles.
        shared_hessian: Whether a row's Hessians add up to 2 at the most, as those of a softmax do.
        rows: Of the training set.
        count_name: What the caller knows the number of trees as.
        base: The trees of the `xgb_model` that the fit goes on from.
        boosters: How many train side by side on data of the same size, as folds do.
        returns_model: If False, the trees are never saved, and some of the rounds are of no use without the rest.
    """

    method: str
    max_depth: int
    max_leaves: int
    loss_guided: bool
    min_leaf_rows: float
    max_bin: int
    targets: int
    outputs: int
    vector_leaves: bool
    parallel: int
    rounds: int
    objective_bytes: int
    weighted: bool
    may_stop: bool
    threads: int
    given_cache: int | None
    constant_hessian: bool = False
    shared_hessian: bool = False
    rows: int = 0
    count_name: str = "n_estimators"
    base: Bytes = Bytes()
    boosters: int = 1
    returns_model: bool = True

    @property
    def has_histograms(self) -> bool:
        return self.method in ("hist", "approx")

    @property
    def per_round(self) -> int:
        return 0 if self.method == "linear" else self.parallel * (1 if self.vector_leaves else self.outputs)

    def leaves(self, rows: int) -> int:
        by_rows = max(2, int(rows / self.min_leaf_rows))
        return min(by_rows, self.max_leaves or by_rows, 2 ** min(self.max_depth or 62, 62))

    def histograms(self, rows: int) -> int:
        """Count those that a tree makes. The last level needs none."""
        return min(2 * self.leaves(rows), 2 ** min(self.max_depth or 62, 62))

    def histograms_at_once(self, rows: int) -> int:
        return min(2 if self.loss_guided else NODES_AT_ONCE, max(1, self.histograms(rows) // 2))

    def bytes_of(self, trees: int, nodes: int, bits: int = 0, listed: int = 0) -> Bytes:
        """Size trees whose categorical splits choose among `bits` levels in all, and send `listed` of them right."""
        size = Bytes().plus(_TREE, trees).plus(_NODE, nodes).plus(_OUTPUT, nodes * self.outputs * self.vector_leaves)
        return size.plus(_EIGHT_LEVELS, bits // 8).plus(_LISTED_LEVEL, listed)

    def round_of(self, leaves: int, levels: int = 0) -> Bytes:
        """Size a round whose trees all have this many leaves, and split only on a column with this many levels."""
        count = self.per_round * self.boosters
        splits = count * (leaves - 1)
        if self.shared_hessian and self.rows:  # Each leaf of each class needs its `min_child_weight` out of that sum.
            splits = min(splits, self.parallel * self.boosters * int(4 * self.rows / self.min_leaf_rows))
        size = self.bytes_of(count, count + 2 * splits, splits * levels, splits * levels)
        return size if self.returns_model else Bytes(size.resident)

    def cost_of_measuring(self, trees: Booster, levels: Mapping[int, int]) -> int:
        """Bound what it takes to save a few rounds, from the count of their splits, which takes nothing."""
        if self.vector_leaves:  # XGBoost 2 cannot count theirs.
            return 0
        names, splits = trees.feature_names, cast(dict[str, float], trees.get_score(importance_type="weight"))
        bits = int(sum(splits.get(names[at] if names else f"f{at}", 0) * count for at, count in levels.items()))
        count = self.per_round * trees.num_boosted_rounds()
        size = self.bytes_of(count, count + 2 * int(sum(splits.values())), bits, bits)
        return size.resident + size.saving // _SAVED_ONLY

    def measured(self, saved: bytes | bytearray, levels: int) -> tuple[Bytes, int]:
        """Size the trees of a booster in UBJSON, and count the leaves of the largest.

        "exact" takes no `max_leaves`, and is held by its depth. So it counts as having all that its depth allows.
        """
        lengths: dict[bytes, list[int]] = {b"left_children": [], b"categories": [], b"categories_nodes": []}
        for name, length in _ARRAY.findall(saved):
            lengths[name].append(int.from_bytes(length))
        nodes, listed, splits = lengths.values()
        leaves = (max(nodes, default=0) + 1) // 2
        if self.method == "exact":
            leaves = 2 ** max((_depth(saved, array) for array in _PARENTS.finditer(saved)), default=0)
        return self.bytes_of(len(nodes), sum(nodes), sum(splits) * levels, sum(listed)), leaves


def _depth(saved: bytes | bytearray, array: re.Match[bytes]) -> int:
    """Find a tree's depth from its array of parents. It grew level by level, so its last node is on the lowest."""
    node, depth = int.from_bytes(array[1]) - 1, 0
    while node:
        node, depth = int.from_bytes(saved[(at := array.end() + 4 * node) : at + 4]), depth + 1
    return depth


def bytes_of_file(size: int) -> Bytes:
    """Bound the trees in a model's file of this size."""
    return Bytes().plus(_NODE, size // _SAVED_NODE_BYTES)
