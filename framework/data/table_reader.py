"""Reads CSV and TSV as spreadsheets and people save them."""

import csv
import itertools
from collections.abc import Iterable, Iterator
from typing import IO

from framework.data.layouts import recognise
from framework.data.records import MAX_RECORD_CHARACTERS, BadRecord, Record
from framework.errors import UserError
from framework.settings import Columns

_DELIMITERS = ",;\t|"
_HEADER_WITHIN_LINES = 30


def read_table(text: IO[str], name: str, columns: Columns) -> Iterator[Record]:
    csv.field_size_limit(MAX_RECORD_CHARACTERS)
    lines = _lines(text, name)
    head = list(itertools.islice(lines, _HEADER_WITHIN_LINES))
    if not "".join(head).strip():
        return
    start, delimiter = _find_header(head, columns)
    spaced = f"{delimiter} " in head[start]  # typed by hand, as in: question, answer
    rows = csv.reader(itertools.chain(head[start:], lines), delimiter=delimiter, skipinitialspace=spaced, strict=True)
    line = start + 1
    try:
        header = [cell.strip() for cell in next(rows)]
        if repeated := [cell for cell in header if cell and header.count(cell) > 1]:
            raise BadRecord(f"names the column {repeated[0]!r} twice")
        needed = max((index + 1 for index, cell in enumerate(header) if cell), default=0)
        line = start + rows.line_num + 1
        for row in rows:
            if "".join(row).strip():
                if len(row) < needed or any(row[needed:]):
                    raise BadRecord(
                        f"has {len(row)} cells, but the header has {needed}. Put quotes around a cell that "
                        f"holds {delimiter!r} or a line break, and remove notes below the table"
                    )
                fields = {column: cell for column, cell in zip(header, row, strict=False) if column}
                repeat = [cell.strip(" \ufeff") for cell in row] == header  # where two files were joined
                yield Record(f"{name}, line {line}", fields, "a repeat of the header" if repeat else None)
            line = start + rows.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{name}, line {line} is not a valid row: {error}. A cell that starts with a quote must end with "
            "one, and double the quotes inside it."
        ) from None
    except BadRecord as error:
        raise UserError(f"{name}, line {line} {error}.") from None


def _lines(text: IO[str], name: str) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_RECORD_CHARACTERS + 1), ""), start=1):
        if len(line) > MAX_RECORD_CHARACTERS:
            raise UserError(f"{name}, line {number} is over the limit of {MAX_RECORD_CHARACTERS:,} characters.")
        yield line


def _find_header(head: list[str], columns: Columns) -> tuple[int, str]:
    """The line and the delimiter that give the most columns of a layout. Titles above it are passed over.

    With no layout in sight it is the first line with the most cells, so that the error lists those.
    """

    def fit(candidate: tuple[int, str]) -> tuple[int, int]:
        cells = [cell.strip() for cell in _cells(head[candidate[0]], candidate[1]) if cell.strip()]
        try:
            return len(recognise(cells, columns).columns), 0
        except BadRecord:
            return 0, len(cells) * all(len(cell) < 40 for cell in cells) * (candidate[0] < 5)

    return max(itertools.product(range(len(head)), _DELIMITERS), key=fit)


def _cells(line: str, delimiter: str) -> Iterable[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
