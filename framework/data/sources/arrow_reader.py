"""Reads Parquet, and the Arrow stream that `Dataset.save_to_disk` writes."""

from collections.abc import Iterator, Mapping
from typing import IO, Any

from framework.data.sources.records import Record
from framework.errors import UserError

_ROWS_AT_ONCE = 16
"""Small, because a few kilobytes of a compressed file can expand to gigabytes."""


def read_arrow(raw: IO[bytes], name: str, kind: str) -> Iterator[Record]:
    import pyarrow
    import pyarrow.parquet

    try:
        if kind == "arrow":
            whole = pyarrow.ipc.open_stream(raw)
            batches = (each.slice(n, _ROWS_AT_ONCE) for each in whole for n in range(0, len(each), _ROWS_AT_ONCE))
        else:
            batches = pyarrow.parquet.ParquetFile(raw).iter_batches(_ROWS_AT_ONCE)
        rows = (fields for batch in batches for fields in batch.to_pylist())
        yield from (arrow_record(f"{name}, row {row}", fields) for row, fields in enumerate(rows, start=1))
    except (pyarrow.ArrowException, UnicodeError) as error:
        raise UserError(f"{name} is not a readable {kind.capitalize()} file: {error}") from None


def arrow_record(where: str, fields: Mapping[str, Any]) -> Record:
    """Converts a row of a Parquet file or a Hub dataset to a record, without the nested keys whose value is null.

    Arrow gives each nested object the keys of all others, as nulls, and cannot tell those from the data's own nulls.
    """
    return Record(where, {column: _without_nulls(value) for column, value in fields.items()})


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
