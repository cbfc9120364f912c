"""One table with every kind of column, as pandas holds it and as each writer stores it."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.csv
import pyarrow.dataset as ds
import pyarrow.feather
import pyarrow.parquet as pq

SETTINGS = {"n_estimators": 4, "max_depth": 4, "n_jobs": 1, "enable_categorical": True}
ROWS = 900


def customers(rows=ROWS, seed=0):
    """The levels first appear out of order, and the first third of the rows has neither "NA" nor any null."""
    random = np.random.default_rng(seed)
    late = np.arange(rows) >= rows // 3
    city = random.choice(["Zürich", "Oslo", "Łódź"], rows).astype(object)
    city[late & (random.random(rows) < 0.2)], city[late & (random.random(rows) < 0.1)] = "NA", None
    frame = pd.DataFrame(
        {
            "spend": np.where(late & (random.random(rows) < 0.1), np.nan, random.normal(size=rows)),
            "age": random.integers(18, 80, rows),
            "visits": pd.array(
                np.where(late & (random.random(rows) < 0.2), None, random.integers(0, 5, rows)), "Int64"
            ),
            "member": random.random(rows) < 0.5,
            "city": city,
            "plan": pd.Categorical(random.choice(["pro", "basic", "free"], rows), ["pro", "free", "basic"]),
        }
    )
    signal = frame.spend.fillna(2) + (frame.city == "NA") - frame.city.isna() + (frame.plan == "pro") + frame.member
    signal += frame.age / 40 + 2 * frame.visits.isna() + random.normal(size=rows) / 4
    return frame.assign(label=np.digitize(signal, np.quantile(signal, [1 / 3, 2 / 3])))


def in_pandas(frame):
    """Give the X that the files stand for."""
    frame = frame.drop(columns="label").astype({"visits": float, "plan": object})
    return frame.astype({"city": "category", "plan": "category"})


def arrow(frame):
    return pa.Table.from_pandas(frame, preserve_index=False).replace_schema_metadata()


def thirds(frame):
    return [frame[at * len(frame) // 3 : (at + 1) * len(frame) // 3] for at in range(3)]


def parquet(frame, folder, name="table.parquet"):
    pq.write_table(arrow(frame), path := folder / name, row_group_size=250)
    return path


def with_index(frame, folder):
    frame.set_axis(np.arange(len(frame))[::-1] ** 2).rename_axis("id").to_parquet(path := folder / "table.pq")
    return str(path)


def from_polars(frame, folder, kind="parquet"):
    getattr(pl.from_pandas(frame).rechunk(), f"write_{kind}")(path := folder / "table")
    return path


def feather(frame, folder):
    pyarrow.feather.write_feather(arrow(frame), path := folder / "table.feather", compression="lz4", chunksize=400)
    return path


def stream(frame, folder):
    with pa.ipc.new_stream(path := folder / "table.arrow", (table := arrow(frame)).schema) as writer:
        writer.write_table(table, 400)
    return path


def spark(frame, folder):
    """The parts differ in the order of their columns, in widths, and in whether text is a dictionary."""
    first, second, third = thirds(frame)
    parquet(first.astype({"age": "int8", "city": "category"}), folder, "part-0.snappy.parquet")
    parquet(second.iloc[:, ::-1].astype({"visits": float}), folder, "part-1.snappy.parquet")
    parquet(third[:0], folder, "part-2.snappy.parquet")
    parquet(third.assign(plan=third.plan.cat.reorder_categories(["free", "pro", "basic"])), folder, "part-3.parquet")
    for marker in ("_SUCCESS", ".part-0.snappy.parquet.crc"):
        (folder / marker).touch()
    return folder


def filtered(frame, folder):
    both = pd.concat([frame, frame.assign(age=-1, city="Rome")]).sort_index(kind="stable")
    return ds.dataset(parquet(both, folder)).filter(ds.field("age") > 0)


def csv(frame, folder):
    frame.to_csv(path := folder / "table.csv", index=False)
    return path


def csv_dataset(frame, folder):
    options = pa.csv.ConvertOptions(null_values=[""], strings_can_be_null=True)
    return ds.dataset(csv(frame, folder), format=ds.CsvFileFormat(convert_options=options))


WRITERS = {
    "Parquet": parquet,
    "pandas' index": with_index,
    "polars' Parquet": from_polars,
    "polars' IPC": lambda frame, folder: from_polars(frame, folder, "ipc"),
    "compressed IPC": feather,
    "IPC stream": stream,
    "Spark's folder": spark,
    "dataset": lambda frame, folder: ds.dataset(parquet(frame, folder)),
    "IPC dataset": lambda frame, folder: ds.dataset(feather(frame, folder), format="ipc"),
    "filtered dataset": filtered,
    "dataset in memory": lambda frame, _: ds.dataset(arrow(frame)),
    "CSV dataset": csv_dataset,
    "lazy frame": lambda frame, _: pl.from_pandas(frame).lazy(),
    "lazy Parquet": lambda frame, folder: pl.scan_parquet(parquet(frame, folder)).filter(pl.col("age") > 0),
    "lazy CSV": lambda frame, folder: pl.scan_csv(csv(frame, folder), infer_schema_length=None),
}
