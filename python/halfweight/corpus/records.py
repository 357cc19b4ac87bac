"""Reads a data file piece by piece: its text, or its records if it is JSON Lines, a JSON array or Parquet."""

import bz2
import codecs
import contextlib
import gzip
import importlib
import io
import json
import lzma
import zlib
from collections.abc import Callable, Iterator, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any

from halfweight.base.files import reading, text_blocks, without_zero_bytes
from halfweight.base.progress import Progress
from halfweight.errors import Error, first_line

MAX_RECORD_CHARACTERS = 1 << 28
MAX_DEPTH = 64

_PARQUET_ROWS = 64
_DECOMPRESSORS: dict[str, Callable[[Any], Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_LINE_FORM = 'each line must be one JSON object such as {"text": "A document."}'

Record = tuple[str, object]
"""Where the record is, as in `line 3 of a.jsonl`, and its value."""


def has_records(path: Path) -> bool:
    return _format(path) in (*_JSON_SUFFIXES, ".parquet")


def plain_text(path: Path, progress: Progress) -> Iterator[str]:
    """The file's UTF-8 text, without a byte-order mark and with its line ends as newlines."""
    with _opened(path, progress) as file:
        yield from text_blocks(io.TextIOWrapper(file, encoding="utf-8-sig"), path)


def records(path: Path, columns: Sequence[str], optional: Sequence[str], progress: Progress) -> Iterator[Record]:
    """A Parquet file must have one of `columns`. Only those and the `optional` ones are read."""
    if _format(path) == ".parquet":
        yield from _parquet_rows(path, columns, optional, progress)
        return
    with _opened(path, progress) as file:
        if file.peek().startswith(codecs.BOM_UTF8):
            file.read(len(codecs.BOM_UTF8))
        # C4, on which the papers calibrate, names its JSON Lines files .json.
        is_array = _format(path) == ".json" and file.peek().lstrip().startswith(b"[")
        yield from _array_items(file, path) if is_array else _lines(file, path)


def _format(path: Path) -> str:
    return (path.with_suffix("") if path.suffix.lower() in _DECOMPRESSORS else path).suffix.lower()


class _ReportingFile(io.FileIO):
    """Reports the share of its bytes that has been read."""

    def __init__(self, path: Path, progress: Progress) -> None:
        super().__init__(path)
        self._size = path.stat().st_size
        self._progress = progress

    def readinto(self, buffer: Any, /) -> int | None:
        count = super().readinto(buffer)
        if self._size:  # A pipe has no size.
            self._progress("Reading text", self.tell(), self._size)
        return count


@contextlib.contextmanager
def _opened(path: Path, progress: Progress) -> Iterator[Any]:
    """The file's bytes, decompressed if its name says so."""
    with reading(path), io.BufferedReader(_ReportingFile(path, progress)) as file:
        decompressor = _DECOMPRESSORS.get(path.suffix.lower())
        try:
            yield io.BufferedReader(decompressor(file)) if decompressor else file
        except (EOFError, gzip.BadGzipFile, lzma.LZMAError, zlib.error) as error:
            raise Error(f"{path} cannot be decompressed ({first_line(error)}): download it again") from None


def _lines(file: io.BufferedReader, path: Path) -> Iterator[Record]:
    text = io.TextIOWrapper(file, encoding="utf-8")
    for number, line in enumerate(iter(lambda: text.readline(MAX_RECORD_CHARACTERS + 1), ""), 1):
        place = f"line {number} of {path}"
        if len(line) > MAX_RECORD_CHARACTERS:
            raise Error(f"{place} has over {MAX_RECORD_CHARACTERS:,} characters: {_LINE_FORM}")
        if without_zero_bytes(line, path).isspace():
            continue
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            cause = f"{error.msg}: column {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else error
            other = "or the file one JSON array of them" + ("" if _format(path) == ".json" else ", named *.json")
            raise Error(f"{place} is not valid JSON ({cause}): {_LINE_FORM}, {other}") from None
        yield place, record


def _array_items(file: io.BufferedReader, path: Path) -> Iterator[Record]:
    ijson = importlib.import_module("ijson")
    number, depth, item = 1, 0, ijson.ObjectBuilder()
    try:
        # `ijson.items` has no limit of depth, and its memory grows with the square of it.
        for event, value in ijson.basic_parse(file):
            was_inside = depth > 0
            depth += (event in ("start_array", "start_map")) - (event in ("end_array", "end_map"))
            if depth > MAX_DEPTH:
                raise Error(f"item {number} of {path} is nested over {MAX_DEPTH} deep: remove it")
            if was_inside and depth > 0:
                item.event(event, float(value) if isinstance(value, Decimal) else value)
                if depth == 1:
                    yield f"item {number} of {path}", item.value
                    number, item = number + 1, ijson.ObjectBuilder()
    except ijson.JSONError as error:
        raise Error(
            f"{path} is not a valid JSON array at item {number} ({first_line(error)}): "
            "mend it, or if it has a record on each line, name it *.jsonl"
        ) from None


def _parquet_rows(path: Path, columns: Sequence[str], optional: Sequence[str], progress: Progress) -> Iterator[Record]:
    try:
        arrow, parquet = map(importlib.import_module, ["pyarrow", "pyarrow.parquet"])
    except ImportError:
        raise Error(f"reading {path} takes pyarrow, which is not installed: pip install pyarrow") from None
    try:
        # With a buffer, pages are read as they are needed. Without one, a whole row group is.
        with reading(path), path.open("rb") as file:
            table = parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            names = table.schema_arrow.names
            if not set(names) & set(columns):
                raise Error(f"{path} has the columns {', '.join(names)}: name one of them {' or '.join(columns)}")
            wanted = [name for name in (*columns, *optional) if name in names]
            done = 0
            for batch in table.iter_batches(_PARQUET_ROWS, columns=wanted, use_threads=False):
                for row in batch.to_pylist():
                    done += 1
                    yield f"row {done} of {path}", row
                progress("Reading text", done, table.metadata.num_rows)
    except arrow.ArrowException as error:
        raise Error(f"{path} cannot be read as Parquet ({first_line(error)}): download it again") from None
