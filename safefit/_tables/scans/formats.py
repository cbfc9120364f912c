"""Reading one file, a few rows at a time. pyarrow's own scanner would decode a whole row group."""

import mmap
import struct
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from safefit._core.memory.sizes import KIB, MIB
from safefit._tables.scans.base import width_of

_READ_BUFFER = 64 * KIB
# A column's decoder holds a page as it was read, the same decompressed, and its dictionary. Writers aim at 1 MiB each.
_PAGE_COPIES, _USUAL_PAGE = 3.5, MIB
# A parsed footer, for each byte of it in the file.
_FOOTER_GROWTH = 10
# Touching a mapped file brings in its neighbourhood too, up to a huge page.
_MAPPED_AT_ONCE = 2 * MIB
# pyarrow reads 32 blocks of a CSV file ahead, and parses some more.
_CSV_BLOCK, _CSV_BLOCKS = 256 * KIB, 64
# A file of another format, as it is decoded.
_DECODED_GROWTH = 3


class File(ABC):
    """One file of a table.

    Attributes:
        rows: None if they have to be counted.
        column_bytes: What decoding each column holds. `fixed_bytes` come on top, whichever are read.
    """

    name: str
    schema: pa.Schema
    rows: int | None
    column_bytes: Mapping[str, int]
    fixed_bytes = 0
    is_columnar = True

    @abstractmethod
    def read(self, columns: Sequence[str], rows: int, threads: bool, coded: Sequence[str]) -> Iterator[pa.RecordBatch]:
        """Yield batches of at most this many rows, with at least these columns."""


class ParquetFile(File):
    """A Parquet file, which is decoded page by page.

    Args:
        source: Opens the file.
        row_groups: Those to read, if not all.
    """

    def __init__(self, name: str, source: Callable[[], pa.NativeFile], row_groups: list[int] | None = None) -> None:
        self.name, self._source, self._row_groups = name, source, row_groups
        with source() as opened:
            file = self._reader(opened)
            self.schema, footer = file.schema_arrow, file.metadata
            chosen = range(footer.num_row_groups) if row_groups is None else row_groups
            self.rows = sum(footer.row_group(at).num_rows for at in chosen)
            self.fixed_bytes = _FOOTER_GROWTH * footer.serialized_size
            largest: Counter[str] = Counter()
            for at in chosen:
                largest |= self._chunk_sizes(footer.row_group(at))
            decoder = int(_PAGE_COPIES * _USUAL_PAGE)
            for column, size in largest.most_common(1):
                if size > decoder:  # It may all be one page, as fastparquet writes it.
                    decoder = max(decoder, _measured_decoder(file, column))
        self.column_bytes = {
            column: min(decoder, int(_PAGE_COPIES * size)) + min(size, _READ_BUFFER) for column, size in largest.items()
        }

    def read(self, columns: Sequence[str], rows: int, threads: bool, coded: Sequence[str]) -> Iterator[pa.RecordBatch]:
        with self._source() as opened:
            yield from self._reader(opened, [name for name in coded if name in columns]).iter_batches(
                rows, self._row_groups, list(columns), threads
            )

    def _chunk_sizes(self, group: pq.RowGroupMetaData) -> Counter[str]:
        sizes: Counter[str] = Counter()
        names = set(self.schema.names)
        for chunk in map(group.column, range(group.num_columns)):
            path = chunk.path_in_schema
            sizes[path if path in names else path.partition(".")[0]] += chunk.total_uncompressed_size
        return sizes

    @staticmethod
    def _reader(opened: pa.NativeFile, coded: list[str] | None = None) -> pq.ParquetFile:
        return pq.ParquetFile(
            opened, read_dictionary=coded, pre_buffer=False, buffer_size=_READ_BUFFER, page_checksum_verification=True
        )


class ArrowFile(File):
    """An Arrow IPC file or stream. It is mapped, so only a compressed record batch is held whole."""

    def __init__(self, name: str, path: Path) -> None:
        self.name, self._path, self.rows = name, path, 0
        longest, self._is_compressed = 0, False
        mapping = self._mapped()
        self._is_stream = mapping[:6] != b"ARROW1"
        self.schema = self._reader(mapping).schema
        for rows, is_compressed in self._headers(mapping):
            self.rows += rows
            longest, self._is_compressed = max(longest, rows), self._is_compressed or is_compressed
            _forget(mapping)
        widths = {field.name: width_of(field.type) for field in self.schema}
        self.column_bytes = {
            column: 3 * width * longest if self._is_compressed else min(_MAPPED_AT_ONCE, width * self.rows)
            for column, width in widths.items()
        }

    def read(self, columns: Sequence[str], rows: int, threads: bool, coded: Sequence[str]) -> Iterator[pa.RecordBatch]:
        # Choosing fields saves decompressing the others, but copies those that could have stayed in the mapping.
        fields = sorted(map(self.schema.get_field_index, columns)) if self._is_compressed else None
        options = pa.ipc.IpcReadOptions(use_threads=threads, included_fields=fields)
        reader = self._reader(mapping := self._mapped(), options)
        for whole in reader if self._is_stream else map(reader.get_batch, range(reader.num_record_batches)):
            whole = whole.select(columns)
            whole.validate()
            for start in range(0, len(whole), rows):
                (batch := whole.slice(start, rows)).validate(full=True)  # A damaged offset would crash the process.
                yield batch
                _forget(mapping)

    def _mapped(self) -> mmap.mmap:
        with self._path.open("rb") as file:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    def _reader(self, mapping: mmap.mmap, options: pa.ipc.IpcReadOptions = None) -> pa.RecordBatchReader:
        return (pa.ipc.open_stream if self._is_stream else pa.ipc.open_file)(pa.py_buffer(mapping), options=options)

    def _headers(self, mapping: mmap.mmap) -> Iterator[tuple[int, bool]]:
        """Yield the rows of each record batch, and whether it is compressed. pyarrow tells only by decompressing it."""
        buffer = pa.py_buffer(mapping)
        if self._is_stream:
            messages = iter(pa.ipc.MessageReader.open_stream(buffer))
        else:  # Footer.fbs: the fourth field is a vector of blocks, which start with the offset of their message.
            footer = len(mapping) - 10 - struct.unpack_from("<i", mapping, len(mapping) - 10)[0]
            blocks = _field(mapping, _followed(mapping, footer), 3)
            count = 0 if blocks is None else struct.unpack_from("<I", mapping, blocks := _followed(mapping, blocks))[0]
            starts = (struct.unpack_from("<q", mapping, (blocks or 0) + 4 + 24 * at)[0] for at in range(count))
            messages = (pa.ipc.read_message(buffer[start:]) for start in starts)
        for message in messages:
            if message.type == "record batch":  # Message.fbs: the header is third, with its length and compression.
                data = message.metadata.to_pybytes()
                header = _followed(data, _field(data, _followed(data, 0), 2) or 0)
                length = _field(data, header, 0)
                yield struct.unpack_from("<q", data, length)[0] if length else 0, _field(data, header, 3) is not None


class Fragment(File):
    """Any other part of a `pyarrow.dataset.Dataset`, through pyarrow's scanner, which may run ahead to its end."""

    def __init__(self, name: str, fragment: "pa.dataset.Fragment", schema: pa.Schema) -> None:
        self.name, self._fragment, self.rows, self.column_bytes = name, fragment, None, {}
        present = set(fragment.physical_schema.names)
        self.schema = pa.schema(field for field in schema if field.name in present)
        if hasattr(fragment, "path"):
            with fragment.open() as opened:
                self.is_columnar, self.fixed_bytes = False, _DECODED_GROWTH * opened.size()

    def read(self, columns: Sequence[str], rows: int, threads: bool, coded: Sequence[str]) -> Iterator[pa.RecordBatch]:
        yield from self._fragment.to_batches(self.schema, list(columns), batch_size=rows, use_threads=False)


class CsvFragment(Fragment):
    """A CSV file of a dataset, through pyarrow's streaming reader with the dataset's options."""

    def __init__(self, name: str, fragment: "pa.dataset.FileFragment", schema: pa.Schema) -> None:
        super().__init__(name, fragment, schema)
        self._reading = fragment.format.default_fragment_scan_options.read_options
        if self._reading.block_size == pyarrow.csv.ReadOptions().block_size:
            self._reading.block_size = _CSV_BLOCK
        self.fixed_bytes = min(self.fixed_bytes, _CSV_BLOCKS * self._reading.block_size)

    def read(self, columns: Sequence[str], rows: int, threads: bool, coded: Sequence[str]) -> Iterator[pa.RecordBatch]:
        fragment = self._fragment
        converting = fragment.format.default_fragment_scan_options.convert_options
        converting.column_types, converting.include_columns = self.schema, list(columns)
        with fragment.filesystem.open_input_stream(fragment.path) as stream:
            for block in pyarrow.csv.open_csv(stream, self._reading, fragment.format.parse_options, converting):
                yield from (block.slice(start, rows) for start in range(0, len(block), rows))


def _measured_decoder(file: pq.ParquetFile, column: str) -> int:
    before, batches = pa.total_allocated_bytes(), file.iter_batches(1, columns=[column], use_threads=False)
    next(batches, None)
    return int(1.25 * (pa.total_allocated_bytes() - before))


def _forget(mapping: mmap.mmap) -> None:
    if hasattr(mmap, "MADV_DONTNEED"):
        mapping.madvise(mmap.MADV_DONTNEED)


def _followed(data: bytes | mmap.mmap, position: int) -> int:
    """Follow a FlatBuffers offset."""
    return int(position + struct.unpack_from("<I", data, position)[0])


def _field(data: bytes | mmap.mmap, table: int, index: int) -> int | None:
    """Find the position of a field of a FlatBuffers table, if it is set."""
    vtable, slot = table - struct.unpack_from("<i", data, table)[0], 4 + 2 * index
    offset = slot < struct.unpack_from("<H", data, vtable)[0] and struct.unpack_from("<H", data, vtable + slot)[0]
    return table + offset if offset else None
