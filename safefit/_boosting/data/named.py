"""Arguments of `fit` that name columns of X, in the place of holding values."""

from typing import Any, TypeAlias

import numpy as np

from safefit._boosting.upstream import Keywords
from safefit._tables.frames import Frame, labels_of, library_of, listed, wrapped

# One set's "y", "sample_weight", "base_margin", "qid" and "group".
Named: TypeAlias = dict[str, Any]

# The arguments that hold the same for each item of `eval_set`.
FOR_EVALUATION = {
    "sample_weight": "sample_weight_eval_set",
    "base_margin": "base_margin_eval_set",
    "qid": "eval_qid",
    "group": "eval_group",
}


def columns_named(value: object) -> list[str]:
    """List the columns that an argument names: one, several for as many outputs, or none if it holds values."""
    if isinstance(value, list | tuple) and value and all(isinstance(item, str) for item in value):
        return list(value)
    return [value] if isinstance(value, str) else []


def evaluation_arguments(arguments: Keywords, at: int) -> Named:
    """Pick the items for one evaluation set. A list that is too short is left for XGBoost to refuse."""
    lists = {role: arguments.get(name) for role, name in FOR_EVALUATION.items()}
    if single := [FOR_EVALUATION[role] for role, items in lists.items() if isinstance(items, str)]:
        raise TypeError(f"{single[0]} takes a list, with a name or an array for each item of eval_set.")
    return {role: items[at] if items is not None and at < len(items) else None for role, items in lists.items()}


def split_named(X: Frame, named: Named, what: str, ranking: bool) -> tuple[Frame, Named]:
    """Take the columns that the arguments name out of a frame in memory."""
    labels = labels_of(X) if library_of(X) else []
    # A list of strings may also be labels, which XGBoost has its own error for.
    wanted = {
        role: columns
        for role, value in named.items()
        if (columns := columns_named(value)) and (isinstance(value, str) or set(columns) <= set(labels))
    }
    if not wanted or not (labels or "y" in wanted):
        return X, named
    taken = [column for columns in wanted.values() for column in columns]
    if missing := [column for column in taken if column not in labels]:
        raise ValueError(
            f"{what} lacks the column(s) {listed(missing)}. Only a file or a frame has named columns. For several "
            "files, pass their folder or pyarrow.dataset.dataset(paths)."
        )
    view = wrapped(X)
    given = named | {
        role: (view[columns] if len(columns) > 1 else view.get_column(columns[0])).to_numpy()
        for role, columns in wanted.items()
    }
    if ranking and "sample_weight" in wanted:
        queries = {"qid": view.get_column("qid").to_numpy()} if given["qid"] is None and "qid" in labels else {}
        given["sample_weight"] = weights_of_queries(given | queries, named["sample_weight"], what)
    return view.drop(list(dict.fromkeys(taken))).to_native(), given


def weights_of_queries(given: Named, column: str, what: str) -> np.ndarray:
    """Reduce a column of weights to one for each query, which is what a ranker takes."""
    weights = given["sample_weight"]
    if given["qid"] is not None:
        starts = np.flatnonzero(np.r_[True, np.diff(np.asarray(given["qid"])) != 0])
    elif given["group"] is not None:
        starts = np.r_[0, np.cumsum(given["group"])[:-1]].astype(np.int64)
    else:
        raise ValueError("Ranking needs the queries. Pass `qid` or `group`, or give X a `qid` column.")
    if (np.minimum.reduceat(weights, starts) != np.maximum.reduceat(weights, starts)).any():
        raise ValueError(
            f"The column {column!r} of {what} varies within a query, and a ranker weighs whole queries. Give all rows "
            "of a query one weight."
        )
    return weights[starts]
