import decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse

from safefit._tables.conversion import as_table, to_numpy

VALUES = np.array([[1.0, 0.0], [2.0, 1.0], [3.0, 1.0]])
WITH_NULLS = np.array([[1.0, 0.0], [np.nan, 1.0], [3.0, np.nan]])
FRAME = pd.DataFrame(VALUES, columns=["a", "b"])
NULLABLE = pd.DataFrame(WITH_NULLS, columns=["a", "b"]).astype({"a": "UInt8", "b": "boolean"})
FORMS = {
    "reversed": (VALUES[::-1].copy()[::-1], VALUES),
    "big-endian": (VALUES.astype(">f4"), VALUES),
    "objects": (VALUES.astype(object), VALUES),
    "list": (VALUES.tolist(), VALUES),
    "sparse": (scipy.sparse.coo_array(VALUES), VALUES),
    "masked": (np.ma.array(VALUES, mask=np.isnan(WITH_NULLS)), WITH_NULLS),
    "Float64": (FRAME.astype("Float64"), VALUES),
    "bool": (FRAME.astype({"b": bool}), VALUES),
    "categories of numbers": (FRAME.astype("category"), VALUES),
    "sparse columns": (FRAME.astype(pd.SparseDtype(float)), VALUES),
    "repeated names": (FRAME.set_axis(["a", "a"], axis=1), VALUES),
    "pandas nulls": (NULLABLE, WITH_NULLS),
    "Arrow in pandas": (NULLABLE.convert_dtypes(dtype_backend="pyarrow"), WITH_NULLS),
    "polars nulls": (pl.from_pandas(NULLABLE), WITH_NULLS),
    "lazy": (pl.from_pandas(NULLABLE).lazy(), WITH_NULLS),
    "Arrow nulls": (pa.table(NULLABLE), WITH_NULLS),
    "record batch": (pa.record_batch(NULLABLE), WITH_NULLS),
    "pandas Series": (NULLABLE.b, WITH_NULLS[:, 1]),
    "polars Series": (pl.from_pandas(NULLABLE.b), WITH_NULLS[:, 1]),
    "Arrow column": (pa.table(NULLABLE)["b"], WITH_NULLS[:, 1]),
    "decimals": (pl.DataFrame({"a": [decimal.Decimal("1.5")]}), [[1.5]]),
}


@pytest.mark.parametrize("form", FORMS)
def test_tables_become_numbers(form):
    table, expected = FORMS[form]
    values = to_numpy(table, "X")
    assert values.dtype.kind in "biuf"
    assert values.dtype.isnative
    np.testing.assert_array_equal(values, expected)


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas, pa.table])
@pytest.mark.parametrize("column", [list("xyz"), pd.Categorical(list("xyz")), pd.date_range("2020", periods=3)])
def test_a_column_of_something_else_is_named(convert, column):
    with pytest.raises(TypeError, match="the column 'when' is not numeric"):
        to_numpy(convert(FRAME.assign(when=column)), "X")


def test_names_select_columns_and_a_repeated_one_is_refused():
    frame = pd.concat([FRAME[["b", "a"]], FRAME.a.rename("id"), FRAME.b.rename("id"), FRAME.a.rename(7)], axis=1)
    np.testing.assert_array_equal(as_table(frame, names=["a", "b"]), VALUES)
    with pytest.raises(ValueError, match="more than one column named 'id'"):
        as_table(frame, names=["a", "id"])
