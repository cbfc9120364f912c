"""Dask's arrays and DataFrames, lined up for training and for prediction."""

import dask
import dask.array as da
import numpy as np

from safefit._boosting.upstream import Keywords
from safefit._tables.arrays import is_dask
from safefit._tables.frames import Frame

_FOR_EACH_ROW = {"weight": "sample_weight", "base_margin": "base_margin", "qid": "qid"}
_FOR_EVALUATION = {"weight": "sample_weight_eval_set", "base_margin": "base_margin_eval_set", "qid": "eval_qid"}


def sets_in(arguments: Keywords, ranking: bool) -> tuple[list[Keywords], list[int]]:
    """List the distinct sets as arguments of a DaskDMatrix, training first, and which of them each evaluation uses."""
    if arguments.get("group") is not None or arguments.get("eval_group") is not None:
        raise ValueError("On Dask, queries are given by `qid` or by a qid column, not by `group`.")
    train = {"data": arguments["X"], "label": arguments["y"]}
    sets, evaluated = [train | {name: arguments.get(given) for name, given in _FOR_EACH_ROW.items()}], []
    for at, (X, y) in enumerate(arguments.get("eval_set") or ()):
        extras = {name: (arguments.get(given) or [None] * (at + 1))[at] for name, given in _FOR_EVALUATION.items()}
        rows = {"data": X, "label": y, **extras}
        is_train = all(value is sets[0][name] for name, value in rows.items())
        sets += [] if is_train else [rows]
        evaluated.append(0 if is_train else len(sets) - 1)
    sets = [lined_up(rows) for rows in sets]
    return [_by_query(rows) for rows in sets] if ranking else sets, evaluated


def lined_up(rows: Keywords, categories: bool = True) -> Keywords:
    """Partition by rows only, and at the same rows for every argument. Those that are None are left out."""
    X = rows["data"]
    if not is_dask(X) or X.ndim != 2:
        raise TypeError("Every X of a fit on Dask, those of eval_set too, must be a 2-D Dask array or a DataFrame.")
    if isinstance(X, da.Array):
        X = X.rechunk({1: -1}) if X.numblocks[1] > 1 else X
    elif categories and (
        unknown := [name for name, kind in X.dtypes.items() if kind == "category" and not X[name].cat.known]
    ):
        X = X.categorize(unknown)  # A code must mean the same in every partition.
    lengths = X.chunks[0] if isinstance(X, da.Array) and not np.isnan(X.shape[0]) else None
    aligned = {"data": X}
    for name, item in [(name, item) for name, item in rows.items() if name != "data" and item is not None]:
        item = item if is_dask(item) else da.from_array(np.asarray(item), chunks=-1)
        if isinstance(item, da.Array) and not np.isnan(item.shape[0]):
            lengths = lengths or dask.compute(*map(dask.delayed(len), np.ravel(X.to_delayed())))
            if sum(lengths) != item.shape[0]:
                raise ValueError(f"X has {sum(lengths):,} rows, but its {name} has {item.shape[0]:,}.")
            item = item.rechunk((lengths, *item.shape[1:]))
        if item.npartitions != X.npartitions:
            raise ValueError(
                f"X has {X.npartitions} partitions, but its {name} has {item.npartitions}. Take both from one "
                "DataFrame, or repartition them alike."
            )
        aligned[name] = item
    return aligned


def _by_query(rows: Keywords) -> Keywords:
    """Shuffle the rows by query, since one that lay on two workers would count as two."""
    import dask.dataframe as dd

    X = rows["data"]
    if "qid" not in rows and "qid" in getattr(X, "columns", ()):
        rows = rows | {"data": (X := X.drop(columns="qid")), "qid": rows["data"]["qid"]}
    if "qid" not in rows or "weight" in rows:
        raise ValueError("Ranking on Dask needs `qid` or a qid column, and XGBoost takes no weights there.")
    parts = zip(*(np.ravel(rows[name].to_delayed()) for name in rows), strict=True)
    frames = [dask.delayed(_in_one_frame)(at, dict(zip(rows, part, strict=True))) for at, part in enumerate(parts)]
    empty = {name: rows[name]._meta for name in rows}
    empty["data"] = np.empty((0, X.shape[1]), X.dtype) if isinstance(X, da.Array) else X._meta
    shuffled = dd.from_delayed(frames, _in_one_frame(0, empty), verify_meta=False).shuffle(
        "_qid", shuffle_method="tasks"
    )
    frame = shuffled.map_partitions(lambda part: part.sort_values(["_qid", "_place"]))
    extras = {name: frame[f"_{name}"] for name in rows if name != "data"}
    return {"data": frame.drop(columns=["_place", *(f"_{name}" for name in extras)]), **extras}


def _in_one_frame(partition: int, rows: Keywords) -> Frame:
    """Join a partition's columns. `_place` keeps the order within a query, which a shuffle does not."""
    import pandas as pd

    X = rows["data"]
    frame = X if isinstance(X, pd.DataFrame) else pd.DataFrame(X).add_prefix("f")
    extras = {f"_{name}": np.ravel(item) for name, item in rows.items() if name != "data"}
    return frame.assign(_place=(partition << 32) + np.arange(len(frame)), **extras)
