"""Reads CSV and TSV files and the rows of a workbook, finding the header line and the delimiter."""

import csv
import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, Any

from framework.config.settings import Columns
from framework.data.sources.columns import header_score
from framework.data.sources.records import MAX_RECORD_CHARACTERS, BadRecord, Record
from framework.errors import UserError

_DELIMITERS = ",;\t|"
HEADER_WITHIN_LINES = 30
_TITLE_LINES = 5


def read_table(text: IO[str], name: str, columns: Columns) -> Iterator[Record]:
    csv.field_size_limit(MAX_RECORD_CHARACTERS)
    lines = _lines(text, name)
    head = list(itertools.islice(lines, HEADER_WITHIN_LINES))
    if not "".join(head).strip():
        return
    readings = {(n, each): _cells(line, each) for n, line in enumerate(head) for each in _DELIMITERS}
    start, delimiter = _find_header(readings, columns)
    spaced = f"{delimiter} " in head[start]  # typed by hand, as in: question, answer
    rows = csv.reader(itertools.chain(head[start:], lines), delimiter=delimiter, skipinitialspace=spaced, strict=True)
    line = start + 1
    titles = sum(bool(above.strip(f"{delimiter} \n")) for above in head[:start])
    warning = f"Skipped {titles} line(s) above the header of {name}." if titles else None
    try:
        header = _header(next(rows), f"{name}, line {line}")
        needed = max((index + 1 for index, cell in enumerate(header) if cell), default=0)
        line = start + rows.line_num + 1
        for row in rows:
            if "".join(row).strip():
                if len(row) < needed or any(row[needed:]):
                    raise BadRecord(
                        f"has {len(row)} cells, but the header has {needed}. Put quotes around a cell that "
                        f"holds {delimiter!r} or a line break, and remove notes below the table"
                    )
                yield _record(f"{name}, line {line}", header, row, warning)
            line = start + rows.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{name}, line {line} is not a valid row: {error}. A cell that starts with a quote must end with "
            "one, and double the quotes inside it."
        ) from None
    except BadRecord as error:
        raise UserError(f"{name}, line {line} {error}.") from None


def read_sheet(rows: Iterator[tuple[int, list[Any]]], name: str, columns: Columns) -> Iterator[Record]:
    """Reads the rows of a workbook that are not empty. Cells under no heading are left out."""
    head = list(itertools.islice(rows, HEADER_WITHIN_LINES))
    names = {(n, ""): [text for cell in row if (text := str(cell).strip())] for n, (_, row) in enumerate(head)}
    start, _ = _find_header(names, columns)
    warning = f"Skipped {start} row(s) above the header of {name}." if start else None
    header = _header(head[start][1], f"{name}, row {head[start][0]}")
    for number, row in itertools.chain(head[start + 1 :], rows):
        yield _record(f"{name}, row {number}", header, row + [""] * (len(header) - len(row)), warning)


def _header(cells: Sequence[Any], where: str) -> list[str]:
    header = [str(cell).strip() for cell in cells]
    if repeated := [cell for cell, count in Counter(header).items() if cell and count > 1]:
        raise UserError(f"{where} names the column {repeated[0]!r} twice.")
    return header


def _record(where: str, header: list[str], row: Sequence[Any], warning: str | None) -> Record:
    fields = {column: cell for column, cell in zip(header, row, strict=False) if column}
    repeat = [str(cell).strip(" \ufeff") for cell in row] == header  # where two files were joined
    return Record(where, fields, "a repeat of the header" if repeat else None, warning)


def _lines(text: IO[str], name: str) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_RECORD_CHARACTERS + 1), ""), start=1):
        if len(line) > MAX_RECORD_CHARACTERS:
            raise UserError(f"{name}, line {number} is over the limit of {MAX_RECORD_CHARACTERS:,} characters.")
        yield line


def is_header(line: str, columns: Columns) -> bool:
    """Whether a tab-separated line names both a prompt column and a response column."""
    return header_score(_cells(line, "\t"), columns) == 2


def _find_header(cells: Mapping[tuple[int, str], list[str]], columns: Columns) -> tuple[int, str]:
    """Returns the header's line index and the delimiter. `cells` has the first lines, split by each delimiter.

    The header is the first line that names both a prompt and a response. One known name alone could be data, so it
    counts only in the top line. If there is neither, the header is the line with the most cells among the top ones.
    """
    for candidate, names in cells.items():
        if header_score(names, columns) == 2:
            return candidate
    # For each line, the delimiter that gives the most cells.
    by_line = itertools.groupby(cells, key=lambda reading: reading[0])
    readings = [max(each, key=lambda reading: len(cells[reading])) for _, each in by_line]
    top = [reading for reading in readings if cells[reading]][:_TITLE_LINES]
    return top[0] if header_score(cells[top[0]], columns) else max(top, key=lambda reading: len(cells[reading]))


def _cells(line: str, delimiter: str) -> list[str]:
    """Splits a line into its non-empty cells."""
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    return [cell.strip() for cell in cells if cell.strip()]
