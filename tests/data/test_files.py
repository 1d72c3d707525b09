"""However a file was saved, it gives the tokens of the clean file, or a message that names the cause."""

import gzip
import io
import json
import re

import pyarrow
import pyarrow.parquet
import pytest

from framework import UserError
from framework.data import json_reader, table_reader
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
    "crlf_and_blank_lines.jsonl": JSONL.replace("\n", "\r\n \r\n"),
    "number.jsonl": JSONL.replace('"1.50"', "1.50"),
    "zipped.JSONL.gz": gzip.compress(JSONL.encode()),
    "lines.json": JSONL.rstrip(),
    "array.json": json.dumps(RECORDS, indent=2),
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}),
    "clean.csv": CSV,
    "excel.csv": CSV.replace("\n", "\r\n").encode("utf-8-sig"),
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
    "cut.jsonl": (GOOD + '{"question": "q", "ans\n' + GOOD, "cut.jsonl, line 2 is not valid JSON"),
    "unclosed.jsonl": (GOOD * 2 + GOOD.replace("}", "") + GOOD, "unclosed.jsonl, line 3 is not valid JSON"),
    "missing.jsonl": (GOOD + '\n{"question": "q"}', "missing.jsonl, line 3 lacks 'answer'"),
    "scalar.jsonl": (GOOD + "42", "line 2 holds 42, but a record must be a JSON object"),
    "twice.jsonl": ('{"question": "q", "answer": "a", "answer": "b"}', "line 1 has the key 'answer' twice"),
    "nested.jsonl": ('{"question": "q", "answer": {"text": "a"}}', "line 1 has a dict as its response"),
    "surrogate.jsonl": (GOOD + '{"question": "\\ud83d", "answer": "a"}', "line 2 holds U+D83D"),
    "deep.jsonl": ('{"answer": ' + "[" * 70 + "]" * 70 + "}", "line 1 is nested more than 64 levels"),
    "deeper.jsonl": (GOOD + '{"answer": ' + "[" * 10**6, "line 2 is nested more than 64 levels"),
    "array.json": (f'[\n{GOOD},\n{{"question": "q"}}]', "array.json, line 4 lacks 'answer'"),
    "short.json": (f"[{GOOD}", "ends without the closing ]"),
    "empty.jsonl": ("\n", "empty.jsonl holds no records"),
    "header_only.csv": ("question,answer\n", "header_only.csv holds no records"),
    "comma.csv": ('question,answer\n"a\nb",c\nwell, then,d\n', "comma.csv, line 4 has 3 cells, but the header has 2"),
    "quote.csv": ('question,answer\na,b\n"open,c\nd,e\n', "quote.csv, line 3 is not a valid row"),
    "twice.csv": ("question,answer,answer\na,b,c\n", "names the column 'answer' twice"),
    "windows.csv": ("question,answer\na,b\nGröße,c\n".encode("cp1252"), "windows.csv, line 3, is not utf-8 text"),
    "unknown.csv": ("Betreff;Antwort\na;b\n", "data.columns.prompt=Betreff data.columns.response=Antwort"),
    "familiar_cell.csv": ("id,type,body\n1,image,a\n2,text,b\n3,video,c\n", "Its columns are: 'id', 'type', 'body'"),
    "options.csv": ("question,A,B,correct\nq,x,y,B\n", "is in no layout"),
    "bare.jsonl": ('[{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]', "is a single message"),
    "endless.jsonl": (json.dumps({"q": "q", "a": "a", "history": [["q", "a"]] * 1000}), "has 2,002 messages"),
    "workbook.csv": (b"PK\x03\x04rest", "is a workbook or a zip archive"),
    "cut.jsonl.gz": (gzip.compress(GOOD.encode() * 99)[:-9], "cut.jsonl.gz cannot be read"),
    "fake.parquet": (GOOD, "is no readable Parquet file"),
    "sheet.xlsx": (GOOD, "is of no format that Horseshoe reads"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_broken_file_is_named_with_its_line(load, name):
    content, message = REFUSED[name]
    with pytest.raises(UserError, match=re.escape(message)):
        load(content, name)


def test_one_object_is_one_record(load):
    assert load(json.dumps(RECORDS[0], indent=1), "one.json") == CLEAN[:1]


def test_another_encoding_can_be_named(load):
    assert load("question,answer\nGröße,€\n".encode("cp1252"), "a.csv", encoding="cp1252") == [pair("Größe", "€")]
    assert load(CSV, "utf8.csv", encoding="cp1252") == CLEAN


def test_a_title_is_mentioned(load):
    load(SAME["title.csv"], "title.csv")
    assert load.dataset.warnings()[0].startswith("Passed over 2 line(s) above the header")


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
    with pytest.raises(UserError, match="line 2 is over the limit"):
        load(good + large % ("x" * size) + good * 99, name)


def test_a_list_a_pattern_and_a_folder(load, tmp_path):
    folder = tmp_path / "parts"
    (folder / "more").mkdir(parents=True)
    (folder / "a.jsonl").write_text(JSONL)
    (folder / "more/b.csv").write_text("prompt,completion\np,c\n")
    (folder / "README.md").write_text("Not data.")
    (folder / ".DS_Store").write_text("")
    for path in [f"{folder}/a.jsonl", f"{folder}/more/b.csv"], f"{folder}/**/[ab].*", str(folder):
        assert load(path=path) == [*CLEAN, pair("p", "c")]
    (folder / "readme_questions.jsonl").write_text(JSONL)
    assert len(load(path=str(folder))) == 7
    for stray in "c.xlsx", "NOTES.txt":
        (folder / stray).write_text("Not data.")
        with pytest.raises(UserError, match=f"holds {stray}"):
            load(path=str(folder))
