"""Reads a sheet of an Excel or OpenDocument workbook, with each cell as the sheet shows it."""

import io
import itertools
import shlex
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import IO, Any

from framework.config.settings import Columns
from framework.data.sources.columns import quoted, role_of
from framework.data.sources.number_formats import formatted
from framework.data.sources.records import BadRecord, Record
from framework.data.sources.table_reader import HEADER_WITHIN_LINES, read_sheet
from framework.errors import UserError

Rows = Iterator[tuple[int, list[Any]]]
"""A sheet's rows with their numbers. A cell that cannot be read is a `BadRecord`, which is raised if it is used."""


def read_workbook(raw: IO[bytes], name: str, kind: str, sheet: str | None, columns: Columns) -> Iterator[Record]:
    try:
        sheets = _xlsx_sheets(raw) if kind == "xlsx" else _ods_sheets(raw)
        heads = {
            title: list(itertools.islice(_non_empty(read()), HEADER_WITHIN_LINES)) for title, read in sheets.items()
        }
        with_data = [title for title, head in heads.items() if len(head) > 1]
        if sheet is None:
            with_data = [title for title in with_data if not _is_note(heads[title], columns)] or with_data
        if sheet not in with_data and (sheet or len(with_data) > 1):
            paths = "".join("\n  " + shlex.quote(quoted(f"{name}:{title}")) for title in with_data)
            problem = f"has no sheet {sheet!r} with data" if sheet else "has several sheets of data"
            raise UserError(f"{name} {problem}. In place of its path, name one of them, or several in a list:{paths}")
        if with_data:
            rows = _non_empty(sheets[sheet or with_data[0]]())
            yield from read_sheet(rows, f"{name}:{sheet}" if sheet else name, columns)
    except UserError:
        raise
    except Exception as error:  # The libraries raise errors of many unrelated types.
        raise UserError(f"{name} is not a readable .{kind} workbook: {error}") from None


def _is_note(head: list[tuple[int, list[Any]]], columns: Columns) -> bool:
    """Whether a sheet has just one column, under no heading that Horseshoe knows."""
    rows = [[text for cell in cells if (text := str(cell).strip())] for _, cells in head]
    return not any(len(row) > 1 or role_of(row[0]) or row[0] in vars(columns).values() for row in rows)


def _non_empty(rows: Rows) -> Rows:
    return ((number, cells) for number, cells in rows if any(str(cell).strip() for cell in cells))


def _xlsx_sheets(raw: IO[bytes]) -> dict[str, Callable[[], Rows]]:
    import openpyxl

    with warnings.catch_warnings(action="ignore"):  # It warns of styles that it could not save again.
        values, formulas = (openpyxl.load_workbook(raw, read_only=True, data_only=each) for each in (True, False))
    visible = (sheet for sheet in values.worksheets if sheet.sheet_state == "visible")
    return {sheet.title: partial(_xlsx_rows, sheet, formulas[sheet.title]) for sheet in visible}


def _xlsx_rows(values: Any, formulas: Any) -> Rows:
    for sheet in values, formulas:
        sheet.reset_dimensions()  # Some programs record a wrong size.
    for number, rows in enumerate(zip(values.iter_rows(), formulas.iter_rows(), strict=True), start=1):
        yield number, list(map(_xlsx_cell, *rows))


def _xlsx_cell(cell: Any, written: Any) -> str | BadRecord:
    from openpyxl.utils.escape import unescape

    if cell.data_type == "e":
        return BadRecord(f"has the error {cell.value} in the cell {cell.coordinate}")
    if cell.value is None and cell.data_type == "n" and written.data_type == "f":
        return BadRecord(f"has a formula without a result in {cell.coordinate}. Save the file in a spreadsheet program")
    if cell.value is None or isinstance(cell.value, str):
        return unescape(cell.value or "").replace("\r\n", "\n")
    if (text := formatted(cell.value, cell.number_format)) is None:
        problem = f"has the number format {cell.number_format!r} in {cell.coordinate}, which Horseshoe cannot apply"
        return BadRecord(f"{problem}. Save the sheet as .ods or CSV, which hold the text that it shows")
    return text


def _ods_sheets(raw: IO[bytes]) -> dict[str, Callable[[], Rows]]:
    from odfdo import Document

    document = Document(io.BytesIO(raw.read()))
    visible = (table for n, table in enumerate(document.body.tables) if document.get_table_displayed(n))
    return {str(table.name): partial(_ods_rows, table) for table in visible}


def _ods_rows(table: Any) -> Rows:
    table.rstrip(aggressive=True)  # The empty rest of a sheet is written as a million repeated rows.
    for number, row in enumerate(table.iter_rows(), start=1):
        yield number, list(map(_ods_cell, row.iter_cells()))


def _ods_cell(cell: Any) -> str | BadRecord:
    """The format stores the text that a cell shows."""
    text = "\n".join(paragraph.inner_text for paragraph in cell.get_elements("text:p"))
    return BadRecord(f"has the error {text} in a cell") if cell.get_attribute("calcext:value-type") == "error" else text
