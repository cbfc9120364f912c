"""From a path, a `pyarrow.dataset.Dataset` or a LazyFrame to its scan."""

import errno
import functools
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
from narwhals.dependencies import is_polars_lazyframe

from safefit._tables.scans.base import Scan
from safefit._tables.scans.files import FileScan, Keys, blaming
from safefit._tables.scans.formats import ArrowFile, CsvFragment, File, Fragment, ParquetFile
from safefit._tables.scans.queries import QueryScan

_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
_TEXT_SUFFIXES = {".csv", ".tsv", ".txt"}


def open_scan(source: Any) -> Scan:
    """Read the schema of anything that `is_scan` accepts."""
    if is_polars_lazyframe(source):
        return QueryScan(source)
    return _from_path(Path(source).expanduser()) if isinstance(source, str | os.PathLike) else _from_dataset(source)


def _from_path(root: Path) -> Scan:
    if not root.exists():
        hint = ". For a pattern, a list or a URL, pass a pyarrow dataset" if re.search(r"[*?]|:/", str(root)) else ""
        raise FileNotFoundError(errno.ENOENT, f"There is no such file or folder{hint}", str(root))
    paths = sorted(_files_under(root), key=str) if root.is_dir() else [root]
    if not paths:
        raise FileNotFoundError(errno.ENOENT, "There is no Parquet or Arrow file in the folder", str(root))
    keys = _hive_keys([path.relative_to(root).parts[:-1] for path in paths])
    return FileScan(str(root), [(_local_file(path, root), own) for path, own in zip(paths, keys, strict=True)])


def _files_under(folder: Path) -> Iterator[Path]:
    for path in folder.iterdir():
        if not path.name.startswith(("_", ".")):  # Markers and checksums, such as Spark's _SUCCESS.
            yield from _files_under(path) if path.is_dir() else [path]


def _hive_keys(folders: Sequence[Sequence[str]]) -> list[Keys]:
    """Read the columns that folders named key=value stand for. They are integers if all their values are."""
    parted = [[name.partition("=") for name in names] for names in folders]
    pairs = [{unquote(key): unquote(value) for key, sign, value in each if sign} for each in parted]
    texts = {
        key for each in pairs for key, value in each.items() if not re.fullmatch(rf"-?\d{{1,18}}|{_HIVE_NULL}", value)
    }

    def typed(key: str, value: str) -> pa.Scalar:
        return pa.scalar(None if value == _HIVE_NULL else value, pa.string()).cast(
            "string" if key in texts else "int64"
        )

    return [{key: typed(key, value) for key, value in each.items()} for each in pairs]


def _local_file(path: Path, root: Path) -> File:
    with path.open("rb") as file:
        magic = file.read(6)
    with blaming(name := str(path)):
        if magic.startswith(b"PAR1"):
            return ParquetFile(name, functools.partial(pa.OSFile, name))
        if magic.startswith((b"ARROW1", b"\xff\xff\xff\xff")):
            return ArrowFile(name, path)
    if _TEXT_SUFFIXES.intersection(map(str.lower, path.suffixes)):
        raise ValueError(
            f"{path} is a CSV file, and only Parquet and Arrow are read from a path. Pass "
            f'polars.scan_csv({str(root)!r}) or pyarrow.dataset.dataset({str(root)!r}, format="csv") in its place.'
        )
    raise ValueError(f"{path} is neither a Parquet nor an Arrow IPC file, or it is damaged.")


def _from_dataset(dataset: Any) -> Scan:
    import pyarrow.dataset as ds
    from pyarrow.fs import LocalFileSystem

    # No public method tells a dataset's filter, or lists the files of one that has a filter.
    condition, files = dataset._scan_options.get("filter"), []
    for fragment in dataset._get_fragments(condition):
        file: File
        kind = getattr(fragment, "format", None)
        with blaming(name := getattr(fragment, "path", "The dataset")):
            if isinstance(kind, ds.ParquetFileFormat):
                file = ParquetFile(name, fragment.open, [group.id for group in fragment.row_groups])
            elif isinstance(kind, ds.IpcFileFormat) and isinstance(fragment.filesystem, LocalFileSystem):
                file = ArrowFile(name, Path(name))
            else:
                file = (CsvFragment if isinstance(kind, ds.CsvFileFormat) else Fragment)(name, fragment, dataset.schema)
        keys = ds.get_partition_keys(fragment.partition_expression)
        types = {key: dataset.schema.field(key).type for key in keys if key in dataset.schema.names}
        files.append((file, {key: pa.scalar(keys[key], kind) for key, kind in types.items()}))
    names = [file.name for file, _ in files if file.name != "The dataset"]
    name = f"The dataset of {names[0]}{' and others' * (len(names) > 1)}" if names else "The dataset"
    return FileScan(name, files, dataset.schema, condition)
