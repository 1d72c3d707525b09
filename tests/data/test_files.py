"""However a file was saved, it gives the tokens of the clean file, or a message that names the cause."""

import gzip
import io
import json
import re

import pyarrow
import pyarrow.parquet
import pytest

from framework import UserError
from framework.config.settings import Columns
from framework.data.sources import json_reader, records, table_reader
from framework.data.sources.readers import read_file
from tests.data.chatml import pair

PAIRS = [("Größe, bitte?", "1.50"), ('Two\nlines; "quoted"', "007"), ("안녕", "yes")]
CLEAN = [pair(*one) for one in PAIRS]
RECORDS = [{"question": question, "answer": answer} for question, answer in PAIRS]
JSONL = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
CSV = 'question,answer\n"Größe, bitte?",1.50\n"Two\nlines; ""quoted""",007\n안녕,yes\n'
SEMICOLONS = 'question;answer\nGröße, bitte?;1.50\n"Two\nlines; ""quoted""";007\n안녕;yes\n'


def parquet():
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(RECORDS), file := io.BytesIO())
    return file.getvalue()


SAME = {
    "clean.jsonl": JSONL,
    "bom.jsonl": JSONL.encode("utf-8-sig"),
    "utf16.jsonl": JSONL.encode("utf-16"),
    "utf16_unmarked.jsonl": JSONL.encode("utf-16-be"),
    "utf32.jsonl": JSONL.encode("utf-32"),
    "utf32_unmarked.jsonl": JSONL.encode("utf-32-le"),
    "joined.jsonl": "".join("\ufeff" + line for line in JSONL.splitlines(keepends=True)) + "\x1a",
    "indented_objects.json": "".join(json.dumps(record, indent=2) for record in RECORDS),
    "trailing_comma.json": json.dumps(RECORDS).replace("}]", "},]"),
    "crlf_and_blank_lines.jsonl": JSONL.replace("\n", "\r\n \r\n"),
    "number.jsonl": JSONL.replace('"1.50"', "1.50"),
    "zipped.JSONL.gz": gzip.compress(JSONL.encode()),
    "lines.json": JSONL.rstrip(),
    "array.json": json.dumps(RECORDS, indent=2),
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}),
    "clean.csv": CSV,
    "excel.csv": CSV.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf16_unmarked.csv": CSV.encode("utf-16-le"),
    "old_mac.csv": CSV.replace("\n", "\r"),
    "semicolons.csv": "sep=;\n" + SEMICOLONS,
    "unicode_text.tsv": SEMICOLONS.replace("; ", "\0").replace(";", "\t").replace("\0", "; ").encode("utf-16"),
    "title.csv": "Text\nExported today, by me,\n,\n" + CSV,
    "blank_rows.csv": CSV.replace("1.50\n", "1.50\n\n,\n") + "\n\n",
    "spaced_header.csv": CSV.replace("question,answer", " Question , ANSWER"),
    "empty_last_column.csv": re.sub(r"(answer|50|007|yes)\n", r"\1,\n", CSV),
    "zipped.csv.gz": gzip.compress(CSV.encode()),
    "unicode_text.txt": SEMICOLONS.replace("; ", "\0").replace(";", "\t").replace("\0", "; ").encode("utf-16"),
    "table.parquet": parquet(),
}


@pytest.mark.parametrize("name", SAME)
def test_the_same_tokens_as_the_clean_file(load, name):
    assert load(SAME[name], name) == CLEAN
    assert load.dataset.summary()["records"] == 3


GOOD = '{"question": "q", "answer": "a"}\n'
REFUSED = {
    "cut.jsonl": (GOOD + '{"question": "q", "ans\n' + GOOD, "line 2 ", "JSON"),
    "unclosed.jsonl": (GOOD * 2 + GOOD.replace("}", "") + GOOD, "line 3 ", "JSON"),
    "missing.jsonl": (GOOD + '\n{"question": "q"}', "line 3 ", "'answer'"),
    "scalar.jsonl": (GOOD + "42", "line 2 ", "42"),
    "twice.jsonl": ('{"question": "q", "answer": "a", "answer": "b"}', "line 1 ", "'answer'"),
    "surrogate.jsonl": (GOOD + '{"question": "\\ud83d", "answer": "a"}', "line 2 ", "U+D83D"),
    "deep.jsonl": ('{"answer": ' + "[" * 70 + "]" * 70 + "}", "line 1 ", "64"),
    "deeper.jsonl": (GOOD + '{"answer": ' + "[" * 10**6, "line 2 ", "64"),
    "array.json": (f'[\n{GOOD},\n{{"question": "q"}}]', "line 4 ", "'answer'"),
    "short.json": (f"[{GOOD}", "]"),
    "arrays.json": (f"[\n[{GOOD}]]", "line 2 ", "[{"),
    "empty.jsonl": ("\n", "no records"),
    "header_only.csv": ("question,answer\n", "no records"),
    "comma.csv": ('question,answer\n"a\nb",c\nwell, then,d\n', "line 4 ", "3 cells"),
    "quote.csv": ('question,answer\na,b\n"open,c\nd,e\n', "line 3 "),
    "twice.csv": ("question,answer,answer\na,b,c\n", "line 1 ", "'answer'"),
    "windows.csv": ("question,answer\na,b\nGröße,c\n".encode("cp1252"), "data.encoding=cp1252"),
    "unknown.csv": ("Betreff;Antwort\na;b\n", "data.columns.prompt=Betreff data.columns.response=Antwort"),
    "familiar_cell.csv": ("id,type,body\n1,image,a\n2,text,b\n3,video,c\n", "'id', 'type', 'body'"),
    "options.csv": ("question,A,B,correct\nq,x,y,B\n", "'question', 'A', 'B', 'correct'"),
    "bare.jsonl": (
        '[{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]',
        "line 1 ",
        '"messages"',
    ),
    "endless.jsonl": (json.dumps({"q": "q", "a": "a", "history": [["q", "a"]] * 1000}), "2,002"),
    "workbook.csv": (b"PK\x03\x04rest", "workbook or a zip"),
    "cut.jsonl.gz": (gzip.compress(GOOD.encode() * 99)[:-9],),
    "fake.parquet": (GOOD, "Parquet"),
    "sheet.xlsx": (GOOD, "workbook"),
    "sheet.xls": (GOOD, ".xlsx"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_broken_file_is_named_with_its_line(load, tmp_path, name):
    content, *facts = REFUSED[name]
    with pytest.raises(UserError) as refusal:
        load(content, name)
    for fact in name, *facts:
        assert fact in str(refusal.value).replace(str(tmp_path), "")


def test_one_object_is_one_record(load):
    assert load(json.dumps(RECORDS[0], indent=1), "one.json") == CLEAN[:1]


@pytest.mark.parametrize(
    ("encoding", "word"),
    [("cp1252", "Größe"), ("cp949", "안녕"), ("iso2022_jp", "こんにちは"), ("utf-16-le", "Привет")],
)
def test_a_named_encoding_is_read_in_every_format(load, encoding, word):
    """The bytes of iso2022_jp are also valid UTF-8."""
    for name, text, expected in (
        ("a.csv", f"question,answer\n{word},a\n", pair(word, "a")),
        ("a.jsonl", f'{{"question": "{word}", "answer": "a"}}', pair(word, "a")),
        ("a.txt", f">{word}", f">⟦{word}<|im_end|>⟧"),
    ):
        assert load(text.encode(encoding), name, encoding=encoding) == [expected]


def test_a_named_encoding_wins_over_what_the_bytes_look_like(load):
    assert load("question,answer\nÃ©,a\n".encode("cp1252"), "a.csv", encoding="cp1252") == [pair("Ã©", "a")]
    assert load("question,answer\nÃ©,a\n".encode("cp1252"), "a.csv") == [pair("é", "a")]
    assert load(b"\xff\xfeab", "a.txt", encoding="cp1252") == load("ÿþab", "b.txt")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-32-be"])
def test_a_byte_order_mark_is_skipped_under_a_named_encoding(load, encoding):
    assert load(f"\ufeff{CSV}".encode(encoding), "a.csv", encoding=encoding) == CLEAN
    assert load("\ufeffab".encode(encoding), "a.txt", encoding=encoding) == ["a⟦b<|im_end|>⟧"]


@pytest.mark.parametrize("encoding", ["utf-9", "hex"])
def test_an_unknown_encoding_is_refused(load, encoding):
    with pytest.raises(UserError, match=f"data.encoding={encoding}"):
        load(JSONL, encoding=encoding)


@pytest.mark.parametrize(("separator", "line"), [(",", 1), (",\n", 501)])
def test_a_json_array_is_streamed_and_a_late_error_has_its_line(monkeypatch, separator, line):
    monkeypatch.setattr(json_reader, "MAX_RECORD_CHARACTERS", 100)
    good = [GOOD.strip()] * 500
    text = io.StringIO("[" + separator.join([*good, '{"question": "q" "answer": "a"}', *good]) + "]")
    stream = json_reader.read_json(text, "a.json")
    next(stream)
    assert text.tell() <= 200
    with pytest.raises(UserError, match=f"a.json, line {line} "):
        list(stream)


def test_skipped_title_lines_are_reported(load):
    load(SAME["title.csv"], "title.csv")
    assert load.dataset.warnings()[0].startswith("Skipped 2 line(s) above the header")


def test_a_table_of_one_column_is_plain_text(load):
    assert load('text\n"a, b; c; d"\n', "texts.csv") == ["a⟦, b; c; d<|im_end|>⟧"]


def test_a_header_repeated_by_joining_files_is_counted(load):
    assert load(CSV + CSV, "joined.csv") == CLEAN * 2
    assert load.dataset.summary()["dropped"] == {"a repeat of the header": 1}


@pytest.mark.parametrize(
    ("name", "good", "large"),
    [("a.jsonl", GOOD, '{"question": "%s", "answer": "a"}\n'), ("a.csv", "question,answer\n", "%s,a\n")],
)
@pytest.mark.parametrize("size", [1001, 50_000])
def test_the_limit_is_on_a_record_and_not_on_the_file(load, monkeypatch, name, good, large, size):
    for reader in json_reader, table_reader:
        monkeypatch.setattr(reader, "MAX_RECORD_CHARACTERS", 1000)
    assert len(load(good + large % ("x" * 900) * 50, name)) >= 50
    with pytest.raises(UserError, match=r"line 2 .*1[,0-9]+ characters"):
        load(good + large % ("x" * size) + good * 99, name)


def test_a_list_a_pattern_and_a_folder(load, tmp_path):
    folder = tmp_path / "shards"
    (folder / "more").mkdir(parents=True)
    (folder / "a.jsonl").write_text(JSONL)
    (folder / "more/b.csv").write_text("prompt,completion\np,c\n")
    (folder / "README.md").write_text("Not data.")
    (folder / ".DS_Store").write_text("")
    for path in [f"{folder}/a.jsonl", f"{folder}/more/b.csv"], f"{folder}/**/[ab].*":
        assert load(path=path) == [*CLEAN, pair("p", "c")]
    with pytest.raises(UserError, match="several formats"):
        load(path=str(folder))
    (folder / "more/b.csv").unlink()
    (folder / "readme_questions.jsonl").write_text(JSONL)
    assert len(load(path=str(folder))) == 6
    for stray in "c.xls", "NOTES.txt":
        (folder / stray).write_text("Not data.")
        with pytest.raises(UserError, match=f"holds {stray}"):
            load(path=str(folder))


def test_the_limit_on_a_record_holds_for_parquet_too(load, tmp_path, monkeypatch):
    monkeypatch.setattr(records, "MAX_RECORD_CHARACTERS", 1000)
    pyarrow.parquet.write_table(pyarrow.table({"q": ["Q", "Q"], "a": ["A" * 999, "A" * 1000]}), tmp_path / "a.parquet")
    with pytest.raises(UserError, match=r"row 2 .*1,000"):
        load(name="a.parquet")


def test_a_title_is_skipped_above_the_columns_that_the_settings_name(load):
    table = "My export, with notes, today\nfrage,antwort\nquestion,answer\n"
    assert load(table, "a.csv", columns={"prompt": "Frage", "response": "antwort"}) == [pair("question", "answer")]


def test_a_table_saved_as_txt_is_never_learned_as_plain_text(load):
    with pytest.raises(UserError, match="'answer', 'solution'"):
        load("question\tanswer\tsolution\nQ\tA\tS\n", "a.txt")


def test_of_a_parquet_file_only_the_columns_that_can_matter_are_read(load, tmp_path):
    long = "x" * 5000
    fields = {"test_log": long, "page": {"html": long, "usage": "train"}, "extra": json.dumps({"trace": long, "ok": 1})}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([{"q": "Q", "a": long} | fields]), tmp_path / "a.parquet")
    (record,) = read_file(tmp_path / "a.parquet", "auto", Columns(), filtered=())
    assert record.fields == {"q": "Q", "a": long} | fields | {"test_log": "", "page": {"usage": "train"}}
    assert len(load(name="a.parquet", filter={"page": {"html": long}})) == 1


def test_a_row_with_words_that_could_name_columns_is_no_header(load):
    rows = "text,type,sentiment\nIt broke,complaint,neutral\nSend another,request,positive\nThanks,note,mixed\n"
    assert len(load(rows, "a.csv")) == 3


@pytest.mark.parametrize("nothing", [{}, 0, False])
def test_an_input_that_holds_nothing_adds_nothing_to_the_prompt(load, nothing):
    assert load([{"instruction": "Q", "input": nothing, "output": "A"}]) == [pair("Q", "A")]


def test_an_empty_path_does_not_mean_the_working_folder(load, tmp_path, monkeypatch):
    (tmp_path / "private.jsonl").write_text(JSONL)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=r"data\.path.* is empty"):
        load(path="")
