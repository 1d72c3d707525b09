import datetime

import odfdo
import openpyxl
import pytest

from framework import UserError
from tests.data.chatml import pair

DAY = datetime.datetime(2024, 2, 9, 13, 5, 7)
SHOWN = [
    (1.5, "0.00", "1.50"),
    (2.675, "0.00", "2.68"),
    (0.5, "#.##", ".5"),
    (12.5, "$.00", "$12.50"),
    (0, '_(* #,##0_);_(* \\(#,##0\\);_(* "-"??_);_(@_)', "-"),
    (7, "000", "007"),
    (0.125, "0.0%", "12.5%"),
    (-1234.5, '"$"#,##0.00', "-$1,234.50"),
    (-3, "#,##0.00 [$€-407];[Red]-#,##0.00 [$€-407]", "-3.00 €"),
    (-5, "#,##0_);\\(#,##0\\)", "(5)"),
    (0, '0;-0;"none"', "none"),
    (3, '0" kg"', "3 kg"),
    (0.1 + 0.2, "General", "0.3"),
    (123456789012, "General", "123456789012"),
    (True, "General", "TRUE"),
    (DAY, "dd.mm.yyyy", "09.02.2024"),
    (DAY, "d-mmm-yy h:mm AM/PM", "9-Feb-24 1:05 PM"),
    (DAY, "[$-409]dddd\\,\\ mmmm\\ d\\,\\ yyyy;@", "Friday, February 9, 2024"),
    (DAY, 'yyyy"年"m"月"d"日" hh:mm:ss', "2024年2月9日 13:05:07"),
    (datetime.time(9, 5), "h:mm", "9:05"),
    ("two\nlines", "@", "two\nlines"),
]
"""A value, its format, and the text that LibreOffice 7.4 shows for them."""


def save(file, **sheets):
    book = openpyxl.Workbook()  # Its first sheet stays empty.
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for number, row in enumerate(rows, start=1):
            for column, value in enumerate(row, start=1):
                value, number_format = value if isinstance(value, tuple) else (value, "General")
                sheet.cell(number, column, value).number_format = number_format
    book.save(file)


def test_numbers_and_dates_are_learned_as_the_sheet_shows_them(load, tmp_path):
    rows = [[None, "Q", (value, number_format)] for value, number_format, _ in SHOWN]
    save(tmp_path / "a.xlsx", faq=[["Exported today"], [], [None, "question", "answer"], *rows, [], [None, " "]])
    assert load(name="a.xlsx") == [pair("Q", text) for *_, text in SHOWN]


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ((0.5, "# ?/?"), r"# \?/\?.*B2"),
        ((1234567, "#,##0,"), "#,##0,.*B2"),
        ((DAY, "[$-407]d. mmmm yyyy"), "mmmm yyyy.*B2"),
        ("=1+1", "formula.*B2"),
        ("#N/A", "#N/A.*B2"),
    ],
)
def test_a_cell_whose_text_is_not_known_is_refused_if_it_is_used(load, tmp_path, cell, message):
    save(tmp_path / "a.xlsx", faq=[["q", "a"], ["Q", cell]])
    with pytest.raises(UserError, match=f"a.xlsx, row 2 .*{message}"):
        load(name="a.xlsx")
    save(tmp_path / "a.xlsx", about=[["Read me"], ["A note"]], faq=[["q", "a", "note"], ["Q", "A", cell]])
    assert load(name="a.xlsx") == [pair("Q", "A")]


def test_of_several_sheets_one_must_be_named(load, tmp_path):
    save(tmp_path / "a.xlsx", **{title: [["q", "a"], ["Q", title]] for title in ("Old", "New one")})
    with pytest.raises(UserError, match=r"(?s)a\.xlsx:Old.*a\.xlsx:New one"):
        load(name="a.xlsx")
    assert [load(name=f"a.xlsx:{title}") for title in ("Old", "New one")] == [
        [pair("Q", "Old")],
        [pair("Q", "New one")],
    ]
    with pytest.raises(UserError, match="'Newer'"):
        load(name="a.xlsx:Newer")


def test_an_ods_file_has_the_text_of_each_cell(load, tmp_path):
    def cell(*lines, attributes='office:value-type="string"', inner=""):
        paragraphs = "".join(f"<text:p>{each}</text:p>" for each in lines)
        return f"<table:table-cell {attributes}>{inner}{paragraphs}</table:table-cell>"

    comment = "<office:annotation><text:p>Not this.</text:p></office:annotation>"
    rows = [
        cell("question") + cell("answer"),
        cell('a<text:s text:c="2"/><text:span>b</text:span>', "c", inner=comment)
        + cell("1,50 €", attributes='office:value-type="float" office:value="1.5"'),
        cell("same", attributes='office:value-type="string" table:number-columns-repeated="2"'),
    ]
    empty = cell(attributes='table:number-columns-repeated="1024"')
    rest = f'<table:table-row table:number-rows-repeated="1048000">{empty}</table:table-row>'
    document = odfdo.Document("spreadsheet")
    document.body.clear()
    body = "".join(f"<table:table-row>{row}</table:table-row>" for row in rows)
    document.body.append(odfdo.Element.from_tag(f'<table:table table:name="faq">{body}{rest}</table:table>'))
    document.save(tmp_path / "a.ods")
    assert load(name="a.ods") == [pair("a  b\nc", "1,50 €"), pair("same", "same")]
