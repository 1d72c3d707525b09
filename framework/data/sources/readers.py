"""Opens a data file, decompresses and decodes it, and passes it to the reader of its file type."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import IO, cast

from framework.config.settings import Columns
from framework.data.sources.arrow_reader import read_arrow
from framework.data.sources.json_reader import read_json
from framework.data.sources.records import Record
from framework.data.sources.table_reader import is_header, read_table
from framework.data.sources.workbook_reader import read_workbook
from framework.errors import UserError

SUFFIXES = {
    ".jsonl": "json",
    ".ndjson": "json",
    ".json": "json",
    ".csv": "table",
    ".tsv": "table",
    ".xlsx": "xlsx",
    ".xlsm": "xlsx",
    ".ods": "ods",
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".txt": "text",
    ".md": "text",
}
_TEXT_RECORD_CHARACTERS = 1_000_000


def without_sheet(path: Path) -> tuple[Path, str | None]:
    """Splits a path such as `faq.xlsx:Billing` into the file and the sheet."""
    match = re.fullmatch(r"(.+\.(?:xlsx|xlsm|ods)):(.+)", str(path), re.IGNORECASE)
    return (Path(match[1]), match[2]) if match else (path, None)


def file_type(path: Path) -> str | None:
    """Returns a file's type by its suffix, ignoring `.gz`, or `None` if there is no reader for it."""
    return SUFFIXES.get(Path(without_sheet(path)[0].name.lower().removesuffix(".gz")).suffix)


def read_file(path: Path, encoding: str, columns: Columns, filtered: Collection[str] | None = None) -> Iterator[Record]:
    """Yields a file's records. `columns` helps to find the header of a table.

    Given `filtered`, the keys of `data.filter`, it skips the columns of a Parquet file that training has no use for.
    """
    path, sheet = without_sheet(path)
    if (kind := file_type(path)) is None:
        raise UserError(f"{path} is not in a format that Horseshoe reads. Save it as one of: {', '.join(SUFFIXES)}.")
    try:
        with _open(path) as raw:
            if kind in ("parquet", "arrow"):
                yield from read_arrow(raw, str(path), kind, columns, filtered)
            elif kind in ("xlsx", "ods"):
                yield from read_workbook(raw, str(path), kind, sheet, columns)
            else:
                yield from _read_encoded(raw, path, kind, encoding, columns)
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"{path} cannot be read: {error}") from None


def _open(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        zipped = file.read(2) == b"\x1f\x8b"
    return cast(IO[bytes], gzip.open(path)) if zipped else path.open("rb")


def _read_encoded(raw: IO[bytes], path: Path, kind: str, encoding: str, columns: Columns) -> Iterator[Record]:
    """Decodes a file in `data.encoding` and reads it as JSON, a table or plain text."""
    head = raw.read(4)
    raw.seek(0)
    if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise UserError(f"{path} is a workbook or a zip archive, despite its name. Rename, export or unpack it.")
    encoding = json.detect_encoding(head) if encoding == "auto" else encoding
    try:
        text = io.TextIOWrapper(raw, encoding, newline=None)  # Line ends become \n, also inside a table's cells.
    except LookupError:
        raise UserError(f"data.encoding={encoding} is not a text encoding. Try auto, cp1252 or cp949.") from None
    try:
        if kind == "json":
            yield from read_json(_rewound(text), str(path))
        elif kind == "table" or is_header(_rewound(text).readline(4096), columns):  # Excel saves TSV as .txt.
            yield from read_table(_rewound(text), str(path), columns)
        else:
            yield from _read_text(_rewound(text), path)
    except UnicodeError:
        raise UserError(
            f"{path} is not {encoding.removesuffix('-sig')} text. Save it as UTF-8, or name the encoding that it was "
            "saved in. For Western Windows, that is data.encoding=cp1252."
        ) from None


def _rewound(text: IO[str]) -> IO[str]:
    """Seeks to the start of the text, after any byte order mark: codecs such as utf-8 and utf-16-le leave it in."""
    text.seek(0)
    if text.read(1) != "\ufeff":
        text.seek(0)
    return text


def _read_text(text: IO[str], path: Path) -> Iterator[Record]:
    """Reads plain text. A long file is several records, each cut at a line end and stripped of trailing space."""
    line = 1
    while block := text.read(_TEXT_RECORD_CHARACTERS) + text.readline(_TEXT_RECORD_CHARACTERS):
        yield Record(f"{path}, line {line}", {"text": block.rstrip()})
        line += block.count("\n")
