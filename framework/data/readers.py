"""Opens a data file, whatever it was saved with, and hands it to the reader of its format."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, cast

from framework.data.json_reader import read_json
from framework.data.records import Record
from framework.data.table_reader import is_header, read_table
from framework.errors import UserError
from framework.settings import DataSettings

SUFFIXES = {
    ".jsonl": "json",
    ".ndjson": "json",
    ".json": "json",
    ".csv": "table",
    ".tsv": "table",
    ".parquet": "parquet",
    ".txt": "text",
    ".md": "text",
}
_TEXT_RECORD_CHARACTERS = 1_000_000
_MARKS = {  # UTF-32's little-endian mark starts with UTF-16's.
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}


def format_of(path: Path) -> str | None:
    return SUFFIXES.get(Path(path.name.lower().removesuffix(".gz")).suffix)


def read_file(path: Path, settings: DataSettings) -> Iterator[Record]:
    kind = format_of(path)
    if kind is None:
        raise UserError(f"{path} is of no format that Horseshoe reads. Save it as one of: {', '.join(SUFFIXES)}.")
    try:
        with _open(path) as raw:
            if kind == "parquet":
                yield from _read_parquet(raw, path)
                return
            encoding = _encoding(raw, path, settings.encoding)
            # Line ends become \n everywhere, also inside the cells of a table.
            text = io.TextIOWrapper(raw, encoding=encoding, newline=None)
            if kind == "json":
                yield from read_json(text, str(path))
            elif kind == "table" or _starts_as_a_table(text, settings):
                yield from read_table(text, str(path), settings.columns)
            else:
                yield from _read_text(text, path)
    except UnicodeError:
        raise UserError(
            f"{path}, line {_first_undecodable_line(path, encoding)}, is not {encoding.removesuffix('-sig')} text. "
            "Save the file as UTF-8 or name its encoding, such as data.encoding=cp1252 for Western Windows."
        ) from None
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"{path} cannot be read: {error}") from None


def _open(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        zipped = file.read(2) == b"\x1f\x8b"
    return cast(IO[bytes], gzip.open(path)) if zipped else path.open("rb")


def _encoding(raw: IO[bytes], path: Path, wanted: str) -> str:
    head = raw.read(4096)
    raw.seek(0)
    if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise UserError(f"{path} is a workbook or a zip archive, despite its name. Export or unpack it first.")
    if marked := next((name for mark, name in _MARKS.items() if head.startswith(mark)), None):
        return marked
    # Without a mark, UTF-16 shows by the zero half of each ASCII character.
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 16:
        return "utf-16-le" if odd > even else "utf-16-be"
    if wanted == "auto":
        return "utf-8"
    try:
        "".encode(wanted)
    except LookupError:
        raise UserError(f"data.encoding={wanted} is no text encoding. Try auto, cp1252 or cp949.") from None
    # The setting covers all files of a run, and some of them may be sound UTF-8.
    return wanted if _first_undecodable_line(path, "utf-8") else "utf-8"


def _first_undecodable_line(path: Path, encoding: str) -> int | None:
    decoder, line = codecs.getincrementaldecoder(encoding)(), 1
    with _open(path) as raw:
        try:
            while block := raw.readline(1 << 20):
                line += decoder.decode(block).count("\n")
            decoder.decode(b"", final=True)
        except UnicodeError:
            return line
    return None


def _starts_as_a_table(text: IO[str], settings: DataSettings) -> bool:
    """Excel saves tab-separated tables as .txt."""
    first = text.readline(4096)
    text.seek(0)
    return is_header(first, settings.columns)


def _read_text(text: IO[str], path: Path) -> Iterator[Record]:
    """A long file is several records, which end where a line does. Their last line breaks do not count."""
    line = 1
    while block := text.read(_TEXT_RECORD_CHARACTERS) + text.readline(_TEXT_RECORD_CHARACTERS):
        yield Record(f"{path}, line {line}", {"text": block.rstrip()})
        line += block.count("\n")


def _read_parquet(raw: IO[bytes], path: Path) -> Iterator[Record]:
    import pyarrow
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(raw).iter_batches(batch_size=1024)
        rows = (fields for batch in batches for fields in batch.to_pylist())
        yield from (Record(f"{path}, row {row}", fields) for row, fields in enumerate(rows, start=1))
    except (pyarrow.ArrowException, UnicodeError) as error:
        raise UserError(f"{path} is no readable Parquet file: {error}") from None
