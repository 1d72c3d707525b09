"""Reads records with what the data formats know: which columns make a header, and which values are messages."""

from collections.abc import Iterator
from pathlib import Path

from framework.config.settings import Columns, DataSettings
from framework.data.formats.conversations import with_conversations
from framework.data.formats.detection import detect_layout
from framework.data.sources.files import Source
from framework.data.sources.readers import read_file
from framework.data.sources.records import BadRecord, Record


def read_records(source: Source, settings: DataSettings) -> Iterator[Record]:
    return map(with_conversations, source.records(settings, count_known_columns))


def read_all_columns(path: Path, settings: DataSettings) -> Iterator[Record]:
    """Reads a file with the columns that training has no use for, too."""
    return map(with_conversations, read_file(path, settings, count_known_columns, all_columns=True))


def count_known_columns(names: list[str], columns: Columns) -> int:
    try:
        return len(detect_layout(dict.fromkeys(names, ""), columns).columns)
    except BadRecord:
        return 0
