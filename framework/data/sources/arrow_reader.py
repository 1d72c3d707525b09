"""Reads Parquet, and the Arrow stream that `Dataset.save_to_disk` writes.

A few kilobytes of either can stand for gigabytes, so it takes only the columns that matter, a few rows at a time.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, Any

from framework.config.settings import DataSettings
from framework.data.sources.columns import column_key, role_of
from framework.data.sources.records import Record
from framework.errors import UserError

_ROWS_AT_ONCE = 16
_SHORT = 300


def read_arrow(raw: IO[bytes], name: str, kind: str, settings: DataSettings, all_columns: bool) -> Iterator[Record]:
    """A column that is not read is empty in each record."""
    import pyarrow
    import pyarrow.parquet

    try:
        if kind == "arrow":
            whole = pyarrow.ipc.open_stream(raw)
            schema = whole.schema
            batches = (each.slice(n, _ROWS_AT_ONCE) for each in whole for n in range(0, len(each), _ROWS_AT_ONCE))
        else:
            file = pyarrow.parquet.ParquetFile(raw)
            schema = file.schema_arrow
            batches = file.iter_batches(_ROWS_AT_ONCE, columns=None if all_columns else _needed(file, settings))
        unread = {field.name: "" if "string" in str(field.type) else None for field in schema}
        rows = (unread | fields for batch in batches for fields in batch.to_pylist())
        yield from (arrow_record(f"{name}, row {row}", fields) for row, fields in enumerate(rows, start=1))
    except (pyarrow.ArrowException, UnicodeError) as error:
        raise UserError(f"{name} is not a readable {kind.capitalize()} file: {error}") from None


def _needed(file: Any, settings: DataSettings) -> list[str] | None:
    """The columns that a layout may use, and the fields that may decide which records are learned."""
    paths: Sequence[list[str]] = file.reader.column_paths
    named = {
        column_key(each).partition(".")[0] for each in (*vars(settings.columns).values(), *settings.filter) if each
    }
    has_layout = settings.columns.response or settings.columns.messages
    if not has_layout and {role_of(path[0]) for path in paths}.isdisjoint(("messages", "response", "chosen", "text")):
        return None  # Only the values can tell the layout.
    return [
        ".".join(path)
        for number, path in enumerate(paths)
        if role_of(path[0]) or column_key(path[0]).partition(".")[0] in named or _may_be_a_mark(file, number)
    ]


def _may_be_a_mark(file: Any, number: int) -> bool:
    """Whether a field's first value is short, as a verdict or a split is, or is JSON that may hold one."""
    if not file.metadata.num_rows:
        return False
    chunk = file.metadata.row_group(0).column(number)
    if chunk.total_uncompressed_size > max(2**24, 1000 * chunk.total_compressed_size):
        return False
    first = str(next(file.iter_batches(1, columns=[".".join(file.reader.column_paths[number])])).to_pylist())
    return len(first) < _SHORT or re.search(r"""['"]\[?\{""", first[:_SHORT]) is not None


def arrow_record(where: str, fields: Mapping[str, Any]) -> Record:
    """Returns a row of a Parquet file or a Hub dataset, in which each nested object has every other's keys, as nulls.

    Arrow cannot tell those from nulls that were in the data, so all nested keys with a null are removed.
    """
    return Record(where, {column: _without_nulls(value) for column, value in fields.items()})


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
