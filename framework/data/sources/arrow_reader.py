"""Reads Parquet, and the Arrow stream that `Dataset.save_to_disk` writes.

A few kilobytes of either can expand to gigabytes, so it reads a few rows at a time, and skips long unused columns.
"""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import IO, Any

from framework.config.settings import Columns
from framework.data.sources.columns import column_key, role_of
from framework.data.sources.records import Record
from framework.errors import UserError

_ROWS_AT_ONCE = 16
_SHORT = 300


def read_arrow(
    raw: IO[bytes], name: str, kind: str, columns: Columns, filtered: Collection[str] | None
) -> Iterator[Record]:
    """`filtered` are the keys of `data.filter`. With `None`, all columns are read. One that is skipped is empty."""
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
            needed = None if filtered is None else _needed(file, columns, filtered)
            batches = file.iter_batches(_ROWS_AT_ONCE, columns=needed)
        empty = {field.name: "" if "string" in str(field.type) else None for field in schema}
        rows = (empty | fields for batch in batches for fields in batch.to_pylist())
        yield from (arrow_record(f"{name}, row {row}", fields) for row, fields in enumerate(rows, start=1))
    except (pyarrow.ArrowException, UnicodeError) as error:
        raise UserError(f"{name} is not a readable {kind.capitalize()} file: {error}") from None


def _needed(file: Any, columns: Columns, filtered: Collection[str]) -> list[str] | None:
    """The columns that a data format may use, and the fields that may decide which records are learned."""
    paths = file.reader.column_paths
    roles = {role_of(path[0]) for path in paths}
    if not (columns.response or columns.messages) and roles.isdisjoint(("messages", "response", "chosen", "text")):
        return None  # Only the values can tell the format.
    named = {column_key(each).partition(".")[0] for each in (*vars(columns).values(), *filtered) if each}
    return [
        ".".join(path)
        for number, path in enumerate(paths)
        if role_of(path[0]) or column_key(path[0]).partition(".")[0] in named or _may_be_a_label(file, number)
    ]


def _may_be_a_label(file: Any, number: int) -> bool:
    """Whether a field's first value is short, as a verdict or a split is, or is JSON that may hold one."""
    if not file.metadata.num_rows:
        return False
    chunk = file.metadata.row_group(0).column(number)
    if chunk.total_uncompressed_size > max(2**24, 1000 * chunk.total_compressed_size):
        return False
    first = str(next(file.iter_batches(1, columns=[".".join(file.reader.column_paths[number])])).to_pylist())
    return len(first) < _SHORT or re.search(r"""['"]\[?\{""", first[:_SHORT]) is not None


def arrow_record(where: str, fields: Mapping[str, Any]) -> Record:
    """Converts a row of a Parquet file or a Hub dataset to a record, without the nested keys whose value is null.

    Arrow gives each nested object the keys of all others, as nulls, and cannot tell those from the data's own nulls.
    """
    return Record(where, {column: _without_nulls(value) for column, value in fields.items()})


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
