"""The identifiers here are made up, or are the published examples of their formats."""

import json
import re
import stat
import string

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from framework import UserError
from framework.config.composition import compose, read_settings, resolve
from framework.config.settings import PseudonymSettings
from framework.data.rendering.pseudonyms.files import RULE_KINDS, load_pseudonymizer
from framework.data.rendering.pseudonyms.patterns import Pattern
from framework.data.rendering.pseudonyms.pseudonymizer import Pseudonymizer

NAMES = ["Maria Keller", "Will McDonald", "Jan van der Berg", "Müller, Zoë", "O'Brien", "山田 太郎", "Иван Петров"]
IDENTIFIERS = {
    "email": ["maria.keller@example.com", "O'Neil+tag@mail.example.co.uk", "jürgen_7@bücher.example"],
    "phone": [
        *("+1 415 555 0132", "+49 (0)30 1234567", "+447700900123", "415-555-0132", "415) 555-0132"),
        *("1-800-555-0199", "07700 900123", "01.23.45.67.89", "0049 30/1234567", "138 1234 5678"),
    ],
    "card": ["4111 1111 1111 1111", "5555555555554444", "3782-822463-10005", "4111 1111 1111 1112"],
    "iban": ["DE89 3704 0044 0532 0130 00", "GB82WEST12345698765432", "be68 5390 0754 7034", "NO93 8601 1117 948"],
}
EACH = [(kind, text) for kind, texts in IDENTIFIERS.items() for text in texts]


def make(*patterns, key=b"one", names=NAMES):
    return Pseudonymizer(key, RULE_KINDS, [Pattern("pattern", re.compile(each)) for each in patterns], names)


def shape(text):
    return re.sub(r"\w", lambda found: "9" if found[0].isdigit() else "A" if found[0].isupper() else "a", text)


def passes_luhn(text):
    digits = [int(each) for each in re.findall(r"\d", text)][::-1]
    return sum([0, 2, 4, 6, 8, 1, 3, 5, 7, 9][d] if n % 2 else d for n, d in enumerate(digits)) % 10 == 0


def passes_mod_97(text):
    text, remainder = text.replace(" ", "").upper(), 0
    for value in map((string.digits + string.ascii_uppercase).index, text[4:] + text[:4]):
        remainder = (remainder * (100 if value > 9 else 10) + value) % 97
    return remainder == 1


@pytest.mark.parametrize(("kind", "text"), EACH)
@pytest.mark.parametrize("around", ["{}", "Use {}.", "({} BIC X)", "请用{}谢谢", '{{"a": "b\\n{}"}}'])
def test_an_identifier_gets_a_stand_in_of_its_shape_and_comes_back(kind, text, around):
    found = []
    treated = make().replace(around.format(text), found)
    ((found_kind, original, stand_in),) = found
    assert (found_kind, original, treated) == (kind, text, around.format(stand_in))
    assert shape(stand_in) == shape(text)
    assert len({text, stand_in, make(key=b"two").replace(text)}) == 3
    assert stand_in == make().replace(text)
    if check := {"card": passes_luhn, "iban": passes_mod_97}.get(kind):
        assert check(stand_in) == check(text)
    assert make().restore(treated) == around.format(text)


@pytest.mark.parametrize(
    "text",
    [
        *("on 01/02/2024 10:30", "01.02.24 - 03.04.24", "2024-01-15 10:30:00", "0.4111111111111111", "+37.7749295"),
        *("1 000 000 000", "2019 2020 2021 2022", "4111111111111112", "1704067200000", "100+20000000", "192.168.1.20"),
        *("@maria and a@b", "I will see the berg", "at12 noon they came back", "Marianne", "ISBN 978-0-306-40615-7"),
    ],
)
def test_what_only_looks_like_one_stays(text):
    assert make().replace(text) == text


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("around", ["“{}”", "Dear\u00a0{}\u00a0x", "😀{}\t", "a\r\n{}\u2019s"])
def test_escaped_json_gets_the_stand_ins_of_its_text_and_stays_json(around, depth):
    for text in map(around.format, [*NAMES, *(text for _, text in EACH)]):
        escaped = json.dumps(json.dumps(text)) if depth == 2 else json.dumps(text)
        treated, restored = make().replace(escaped), make().restore(make().replace(escaped))
        for _ in range(depth):
            treated, restored = json.loads(treated), json.loads(restored)
        assert (treated, restored) == (make().replace(text), text) and treated != text


def test_a_windows_path_has_no_escapes():
    pseudonymizer = make(names=["tom"])
    for path in r"C:\Users\tom", r'"C:\\Users\\tom"':
        assert pseudonymizer.replace(path) == path.replace("tom", pseudonymizer.replace("tom")) != path


def test_punctuation_and_case_do_not_change_a_stand_in():
    for one, other in [
        ("4111 1111 1111 1111", "4111111111111111"),
        ("(415) 555-0132", "415.555.0132"),
        ("Maria@Example.com", "maria@example.com"),
        ("DE89 3704 0044 0532 0130 00", "de89370400440532013000"),
    ]:
        assert len({re.sub(r"\W", "", make().replace(text)).lower() for text in (one, other)}) == 1


def test_no_two_identifiers_share_a_stand_in():
    numbers, pseudonymizer = [f"N{number:03}" for number in range(1000)], make(r"N\d{3}")
    stand_ins = list(map(pseudonymizer.replace, numbers))
    assert sorted(stand_ins) == numbers
    assert sum(map(str.__eq__, numbers, stand_ins)) < 8  # One is to be expected of a random permutation.

    letters = string.ascii_lowercase
    names = [f"Q{a}{b}{c}" for a in letters[:8] for b in letters for c in letters]  # Some first draws must collide.
    pseudonymizer = make(names=names)
    assert pseudonymizer.restore(pseudonymizer.replace(" ".join(names))) == " ".join(names)


def test_each_word_of_a_name_has_one_stand_in_in_every_case():
    text = "Maria Keller, Ms KELLER, maria keller, Keller's; Will will call McDonald, jan van der berg and O'Brien"
    maria, keller, will, mac, jan, berg, brien = make().replace("Maria Keller Will McDonald Jan Berg Brien").split()
    assert make().replace(text) == (
        f"{maria} {keller}, Ms {keller.upper()}, {maria.lower()} {keller.lower()}, {keller}'s; {will} will call {mac}, "
        f"{jan.lower()} van der {berg.lower()} and O'{brien}"
    )
    assert all(re.fullmatch("[A-Z][a-z]{6}", word) for word in (maria, keller, will, mac, jan, berg, brien))
    assert make().restore(make().replace(text)) == text
    assert make(names=["Someone Else", "Keller"]).replace("Keller") == keller


def test_names_in_other_scripts_and_spellings():
    text = "Zoë Müller、山田太郎さんと山田さん、Иван"
    assert re.fullmatch("[A-Za-z ]+、[A-Za-z]+さんと[A-Za-z]+さん、[A-Za-z]+", make().replace(text))
    assert make().restore(make().replace(text)) == text
    assert len(set(make().replace("Müller Mu\u0308ller M\\u00fcller").split())) == 1


@pytest.mark.parametrize(
    ("pattern", "text", "expected"),
    [
        (r"CUS-\d{6}", "see CUS-004711.", r"see CUS-\d{6}\."),
        (r"[0-9a-f]{8}-[0-9a-f]{4}", "id 3f2a9c1e-77b0", r"id \d[a-f]\d[a-f]\d[a-f]\d[a-f]-\d\d[a-f]\d"),
        (r"(?<=Patient )\d+", "Patient 123456, bed 123456", r"Patient \d{6}, bed 123456"),
        (r"Address: .*", "Address: 12 Elm St, 07700 900123\nok", r"Address: \d\d \w{3} \w\w, 07\d{3} \d{6}\nok"),
    ],
)
def test_a_pattern_varies_only_what_it_leaves_open(pattern, text, expected):
    treated = make(pattern).replace(text)
    assert re.fullmatch(expected, treated) and treated != text
    assert make(pattern).restore(treated) == text


@settings(max_examples=200, deadline=None, derandomize=True)
@given(
    st.binary(max_size=4),
    st.lists(st.sampled_from([*(text for _, text in EACH), *NAMES, "CUS-004711", "and", "3.5"]), max_size=6),
    st.sampled_from([", ", "\n", "; ", " or "]),
)
def test_any_mixture_comes_back_under_any_key(key, pieces, joint):
    pseudonymizer = make(r"CUS-\d{6}", key=key)
    treated = pseudonymizer.replace(joint.join(pieces))
    assert not any(piece in treated for piece in pieces if piece not in ("and", "3.5"))
    assert pseudonymizer.restore(treated) == joint.join(pieces)


@pytest.fixture
def pseudonyms(tmp_path):
    (tmp_path / "names.txt").write_text("Maria Keller\n")
    return PseudonymSettings("all", names=str(tmp_path / "names.txt"), key_file=str(tmp_path / "key"))


SECRET = "Maria Keller, mk@example.com"
CALL = {"name": "pay", "arguments": {"card": 4111111111111111, "mk@example.com": [SECRET]}}
TOOLS = [{"name": "pay", "description": SECRET, "parameters": {"type": "object"}}]


def with_call(arguments):
    call = {"role": "assistant", "tool_calls": [{"function": CALL | {"arguments": arguments}}]}
    result = {"role": "tool", "content": json.dumps({"note": f"paid\n{SECRET}"})}
    return {"messages": [{"role": "user", "content": SECRET}, call, result, {"role": "assistant", "content": SECRET}]}


@pytest.mark.parametrize(
    "record",
    [
        {"instruction": SECRET, "input": SECRET, "output": SECRET, "system": SECRET, "history": [[SECRET, SECRET]]},
        {"conversations": [{"from": "human", "value": SECRET}, {"from": "gpt", "value": SECRET}]},
        {"prompt": SECRET, "chosen": SECRET, "rejected": "no"},
        {"instruction": SECRET, "instances": [{"input": SECRET, "output": SECRET}]},
        {"question": [{"type": "text", "text": SECRET}], "answer": {"who": SECRET}},
        {"text": SECRET},
        with_call(CALL["arguments"]) | {"tools": TOOLS},
        with_call(json.dumps(CALL["arguments"])),
    ],
)
def test_every_data_format_trains_on_what_it_would_with_the_stand_ins_typed_in(load, pseudonyms, record):
    treated = load([record], pseudonyms=pseudonyms, system=SECRET, template="chatml")
    typed, swap = json.dumps([record, SECRET]), load.dataset.pseudonymizer.replace
    for original in "Maria Keller", "mk@example.com", "4111111111111111":
        assert original not in "".join(treated)
        typed = typed.replace(original, swap(original))
    record, system = json.loads(typed)
    assert treated == load([record], system=system, template="chatml")


def test_calls_as_text_and_reasoning_are_treated_for_templates_that_want_them(load, pseudonyms, tmp_path):
    (tmp_path / "t.jinja").write_text(
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.thinking }}{{ m.reasoning_content }}{{ m.content }}"
        "{% for c in m.tool_calls %}{{ c.function.name + c.function.arguments }}{% endfor %}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    record = with_call(json.dumps({"to": SECRET}))
    record["messages"][-1]["reasoning"] = SECRET
    (text,) = load([record], pseudonyms=pseudonyms, template=str(tmp_path / "t.jinja"))
    assert text.count(load.dataset.pseudonymizer.replace(SECRET)) == 6
    assert load.dataset.summary()["replaced"] == {"email": 5, "iban": 0, "card": 0, "phone": 0, "name": 10}


def test_the_cache_follows_the_key_and_the_list(load, pseudonyms, tmp_path):
    records = [{"q": "Maria and Noah", "a": "yes"}]
    plain, first = load(records), load(records, pseudonyms=pseudonyms)
    assert stat.S_IMODE((tmp_path / "key").stat().st_mode) == 0o600
    assert load(records, pseudonyms=pseudonyms) == first
    (tmp_path / "names.txt").write_text("Maria\nNoah\n")
    longer = load(records, pseudonyms=pseudonyms)
    (tmp_path / "key").unlink()
    assert len({*plain, *first, *longer, *load(records, pseudonyms=pseudonyms)}) == 4


def test_all_splits_share_the_stand_ins_and_only_used_records_count(load, pseudonyms, tmp_path):
    (tmp_path / "held.csv").write_text("q,a\nMaria,yes\n")
    held = dict.fromkeys(("val_path", "test_path"), str(tmp_path / "held.csv"))
    records = [{"q": "Maria", "a": "yes"}, {"q": "Maria", "a": "long" * 20}]
    load(records, pseudonyms=pseudonyms, max_length=60, too_long="drop", **held)
    summary = load.dataset.summary()
    assert [each["replaced"]["name"] for each in (summary, summary["val"], summary["test"])] == [1, 1, 1]
    assert summary["val"]["also_in_training"] == summary["test"]["also_in_training"] == 1
    assert "Maria" not in json.dumps(summary)


def test_finding_nothing_is_reported(load, pseudonyms):
    load([{"q": "Q", "a": "A"}], pseudonyms=pseudonyms)
    assert load.dataset.warnings() == ["data.pseudonyms has found nothing to replace."]


def test_what_cannot_be_treated_is_refused(load, pseudonyms, tmp_path):
    with pytest.raises(UserError, match=r"line 1 .*data\.pseudonyms"):
        load([{"input_ids": [1, 2, 3]}], pseudonyms=pseudonyms)
    for pattern, message in ("Falcon|Osprey", "data.pseudonyms.names"), ("F.*", "256"):
        (tmp_path / "patterns.txt").write_text(pattern)
        own = PseudonymSettings(patterns=str(tmp_path / "patterns.txt"), key_file=pseudonyms.key_file)
        with pytest.raises(UserError, match=f"line 1 .*{re.escape(pattern)}.*{message}"):
            load([{"text": "Falcon" + " and" * 99}], pseudonyms=own)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_list_may_come_from_a_spreadsheet(pseudonyms, tmp_path, encoding):
    (tmp_path / "names.txt").write_text('"Müller";"Zoë"\r\n;\r\n\r\n KELLER, MARIA \r\n', encoding)
    pseudonymizer = load_pseudonymizer(pseudonyms)
    treated = pseudonymizer.replace("Zoë Müller, Maria Keller")
    assert re.fullmatch(r"\w{7} \w{7}, \w{7} \w{7}", treated)
    assert pseudonymizer.restore(treated) == "Zoë Müller, Maria Keller"


@pytest.mark.parametrize(
    ("key", "content", "message"),
    [
        ("names", None, "names=.*bad .*No such file"),
        ("names", b"\n \n", "names=.*bad "),
        ("names", b"Ann\nX\n", "names=.*bad, line 2"),
        ("names", b"M\xfcller", "names=.*bad .*UTF-8"),
        ("patterns", b"\\d+\n(", "patterns=.*bad, line 2"),
        ("patterns", b"", "patterns=.*bad "),
        ("key_file", b"hunter2", "bad .*7 bytes"),
    ],
)
def test_a_bad_file_is_named(pseudonyms, tmp_path, key, content, message):
    if content is not None:
        (tmp_path / "bad").write_bytes(content)
    with pytest.raises(UserError, match=message):
        load_pseudonymizer(PseudonymSettings(**vars(pseudonyms) | {key: str(tmp_path / "bad")}))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.pseudonyms=true", "data.pseudonyms.kinds=all"),
        ("data.pseudonyms.kinds=[mail]", "'email', 'phone', 'card', 'iban', 'person'"),
        ("data.pseudonyms.key_file=key", "data.pseudonyms.key_file=key"),
    ],
)
def test_a_bad_setting_is_named(override, message):
    with pytest.raises(UserError, match=message):
        load_pseudonymizer(read_settings(resolve(compose([override]))).data.pseudonyms)
