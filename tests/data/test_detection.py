"""Pseudonyms of what a model finds. The model here is a real BERT, whose weights give each word a fixed label."""

import json
import pickle
import re
import sqlite3
import stat
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import tokenizers
import torch
from transformers import AutoConfig, AutoModel, BertConfig, BertForTokenClassification, PreTrainedTokenizerFast

from framework import UserError
from framework.cli import generate
from framework.config.composition import compose, read_settings, resolve
from framework.config.settings import PseudonymSettings
from framework.data.formats.conversations import Conversation
from framework.data.rendering.pseudonyms.files import load_pseudonymizer
from framework.system.terminal import printable

MANY = [f"Q{a}{b}" for a in "abcdefghijklmnopqrstuvwxyz" for b in "abcdefghijklmnopqrstuvwxyz"]
WORDS = {
    "O": ["[UNK]", "[PAD]", "##son"],
    "B-PER": ["Maria", "Keller", "Müller", "Weiß", "Weiss", "Peter", "Dr", "naomi", "山", "田", *MANY],
    "I-private_address": ["Elm", "Street"],
    "B-LOC": ["Leeds"],
    "S-secret": ["hunter2", "v2"],
    "S-account_number": ["4821", "7788"],
    "B-ORG": ["Acme"],
}
WINDOW = 16


def save_classifier(folder, words=WORDS):
    vocabulary = [(word, label) for label, each in enumerate(words.values()) for word in each]
    ids = {word: number for number, (word, _) in enumerate(vocabulary)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordPiece(ids, unk_token="[UNK]"))
    backend.normalizer = tokenizers.normalizers.BertNormalizer(lowercase=False, strip_accents=False)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="[PAD]", model_max_length=WINDOW).save_pretrained(
        folder
    )
    sizes = {"hidden_size": 8, "num_attention_heads": 1, "num_hidden_layers": 0, "max_position_embeddings": WINDOW}
    model = BertForTokenClassification(BertConfig(vocab_size=len(ids), id2label=dict(enumerate(words)), **sizes))
    with torch.no_grad():
        model.bert.embeddings.word_embeddings.weight.copy_(10 * torch.eye(8)[[label for _, label in vocabulary]])
        model.classifier.weight.copy_(10 * torch.eye(8)[: len(words)])
    model.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    return save_classifier(tmp_path_factory.mktemp("classifier"))


@pytest.fixture
def pseudonyms(classifier, tmp_path):
    (tmp_path / "key").write_text("k" * 32)
    return PseudonymSettings("all", key_file=str(tmp_path / "key"), models=[classifier])


NAME = "[A-Z][a-z]{5,}"


@pytest.mark.parametrize(
    ("text", "expected", "kinds"),
    [
        ("Ask Dr. Maria Keller's son.", rf"Ask Dr\. {NAME} {NAME}'s son\.", ["person"]),
        ("Peterson of Acme, Leeds", f"{NAME} of Acme, Leeds", ["person"]),
        ("山田さん", f"{NAME}さん", ["person"]),
        ("At 12 Elm Street, Suite 5\nLeeds now", rf"At \d\d {NAME} \w+, \w+ \d\n{NAME} now", ["address"]),
        ("At 2450 Crown Avenue.", rf"At \d{{4}} {NAME} \w+\.", ["address"]),
        ("Elm Street. Room 12 is cold", rf"{NAME} \w+\. Room 12 is cold", ["address"]),
        ("Use hunter2.", r"Use [a-z]{6}\d\.", ["credential"]),
        ("PIN 4821, then 7788", r"PIN \d{6}, then \d{6}", ["number", "number"]),
        ("From 192.0.2.17:80", r"From \d+\.\d+\.\d+\.\d+:80", ["ip"]),
        ("From 2001:db8::8a2e:370", r"From [\da-f:]+", ["ip"]),
        ("SSN 536-90-4399, DNI 12345678Z", r"SSN \d{3}-\d\d-\d{4}, DNI \d{8}[A-Z]", ["number", "number"]),
        ("Card 4222222222222", r"Card \d{13}", ["number"]),
        ("Call 4155550132", r"Call \d{10}", ["phone"]),
        ("Fax +1-903-140-4508x769", r"Fax \+1-\d{3}-\d{3}-\d{4}[a-z]\d{3}", ["phone"]),
        ("Call +44 7700 900123 4821", r"Call \+4\d \d{4} \d{6} \d{4}", ["phone", "number"]),
        (r"\u201cMaria\u00a0Keller\u201d", rf"\\u201c{NAME}\\u00a0{NAME}\\u201d", ["person"]),
        ("Weiß or Weiss", f"{NAME} or {NAME}", ["person", "person"]),
        (r'{"a": "x\nMaria"}', rf'\{{"a": "x\\n{NAME}"\}}', ["person"]),
    ],
)
def test_an_identifier_is_replaced_whole_and_comes_back_in_another_process(pseudonyms, text, expected, kinds):
    found = []
    treated = load_pseudonymizer(pseudonyms).replace(text, found)
    assert re.fullmatch(expected, treated)
    assert [each.kind for each in found] == kinds
    assert not any(word in treated for each in found for word in re.findall(r"\w{4,}", each.original))
    assert pickle.loads(pickle.dumps(load_pseudonymizer(pseudonyms))).restore(treated) == text


@pytest.mark.parametrize("text", ["127.0.0.1", "at 10:30:15", "1.2.3.4.5", "250000000 or 3.14159265", "Leeds 2024", ""])
def test_what_only_looks_like_one_stays(pseudonyms, text):
    assert load_pseudonymizer(pseudonyms).replace(text) == text


def test_stand_ins_never_change_since_stored_runs_have_learned_them(pseudonyms):
    treated = load_pseudonymizer(pseudonyms).replace("Maria, 12 Elm Street; hunter2; 4821; 192.0.2.17")
    assert treated == "Soliddahl, 24 Coravrick Avenue; jvzewn7; 441000; 22.244.75.25"


def test_a_word_has_one_stand_in_in_all_records_and_spellings(pseudonyms):
    pseudonymizer = load_pseudonymizer(pseudonyms)
    maria, muller = pseudonymizer.replace("Maria Müller").split()
    assert pseudonymizer.replace("Müller, not MÜLLER") == f"{muller}, not {muller.upper()}"
    assert pseudonymizer.replace(r"M\u00fcller; M\u00FCller") == f"{muller}; {muller}"
    assert pseudonymizer.restore(f"{maria.lower()}, the {muller}s, Nobody") == "maria, the Müllers, Nobody"
    other_key = replace(pseudonyms, key_file=f"{pseudonyms.key_file}2")
    assert load_pseudonymizer(other_key).replace("Maria Müller") != f"{maria} {muller}"


def test_a_number_is_restored_only_whole(pseudonyms):
    pseudonymizer = load_pseudonymizer(pseudonyms)
    pin = pseudonymizer.replace("4821")
    others = f"{pin}0 1{pin} {pin[:4]} {pin}.50 0.{pin}"
    assert pseudonymizer.restore(f"{pin}. {others}") == f"4821. {others}"


def test_a_long_text_is_covered_whole_and_no_two_names_share_a_stand_in(pseudonyms):
    """Among so many names, some first draws collide."""
    text = ", and then ".join(MANY)
    treated = load_pseudonymizer(pseudonyms).replace(text)
    assert len(set(treated.split(", and then ")) - set(MANY)) == len(MANY)
    assert load_pseudonymizer(pseudonyms).restore(treated) == text


def test_rules_keep_their_stand_ins_beside_a_model(pseudonyms, tmp_path):
    (tmp_path / "names").write_text("Maria")
    listed = replace(pseudonyms, names=str(tmp_path / "names"))
    text = "Maria Keller, mk@example.com, 415-555-0132"
    by_rules, by_both = (load_pseudonymizer(each).replace(text) for each in (replace(listed, models=[]), listed))
    assert by_both == by_rules.replace("Keller", load_pseudonymizer(listed).replace("Keller")) != by_rules
    assert load_pseudonymizer(listed).restore(by_both) == text


def test_only_the_chosen_kinds_are_replaced(pseudonyms):
    text = "Maria; hunter2; 192.0.2.17; mk@example.com"
    assert load_pseudonymizer(pseudonyms).replace(text).count("hunter2") == 0
    treated = load_pseudonymizer(replace(pseudonyms, kinds=["person"])).replace(text)
    assert re.fullmatch(NAME + re.escape(text.removeprefix("Maria")), treated)


def test_a_name_that_is_found_once_is_replaced_all_over_its_record(load, pseudonyms):
    call = {"function": {"name": "log_in", "arguments": {"pin": 4821, "user": "Naomi"}}}
    turns = [("user", "I am Naomi"), ("assistant", None), ("tool", "ok"), ("assistant", "hi naomi")]
    messages = [
        {"role": role, "content": text} if text else {"role": role, "tool_calls": [call]} for role, text in turns
    ]
    (text,) = load([{"messages": messages}], pseudonyms=pseudonyms, template="chatml")
    assert not re.search("(?i)naomi|4821", text)
    assert text.count(load.dataset.pseudonymizer.replace("naomi").capitalize()) == 2

    load([{"prompt": "I am Naomi", "chosen": "hi naomi", "rejected": "no"}], pseudonyms=pseudonyms, as_pairs=True)
    chosen, rejected = (side.tokens[: side.mask.argmax()] for side in load.dataset.splits["train"][0].sequences)
    assert chosen.tolist() == rejected.tolist()
    assert "Naomi" not in load.tokenizer.decode(rejected)


def test_the_keys_of_a_call_are_context_and_may_be_names(load, pseudonyms):
    arguments = {"token": {"v2": "hunter2"}, "owners": {"Maria": []}, "pin": 4821.0, "price": 2.0}
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "log_in", "arguments": arguments}}]}
    (text,) = load([{"messages": [{"role": "user", "content": "Go"}, call]}], pseudonyms=pseudonyms, template="chatml")
    assert not re.search("hunter2|Maria|4821", text)
    assert all(kept in text for kept in ('"token": {"v2": ', '"owners": {', '"price": 2.0'))


def test_the_id_of_a_call_gets_the_stand_ins_of_its_record_but_no_model_reads_it(pseudonyms):
    pseudonymizer = load_pseudonymizer(pseudonyms)
    call_id = "hunter2 Maria mk@example.com"
    call = {"role": "assistant", "content": "Maria", "tool_calls": [{"id": call_id}]}
    treated = pseudonymizer.replace_in(Conversation([call, {"role": "tool", "tool_call_id": call_id}]), []).messages
    expected = f"hunter2 {pseudonymizer.replace('Maria')} {pseudonymizer.replace('mk@example.com')}"
    assert treated[0]["tool_calls"][0]["id"] == treated[1]["tool_call_id"] == expected != call_id


def test_half_an_emoji_is_reported_as_without_pseudonyms(load, pseudonyms):
    with pytest.raises(UserError, match="line 1"):
        load(r'{"prompt": "Maria \ud83d cut", "response": "ok"}', pseudonyms=pseudonyms)


def test_texts_are_read_in_batches_and_only_once(load, pseudonyms, tmp_path):
    records = [{"q": f"Is {name} in?", "a": "Yes"} for name in MANY[:200]]
    calls = []

    def count(module, *_):
        if isinstance(module, BertForTokenClassification):
            calls.append(module)

    with torch.nn.modules.module.register_module_forward_hook(count):
        first = load(records, pseudonyms=pseudonyms)
        assert (len(calls), load.dataset.summary()["replaced"]["person"]) == (1, 200)
        assert load(records[::-1], pseudonyms=pseudonyms) == first[::-1]
        assert len(calls) == 1

        vault = tmp_path / "key.vault"
        assert stat.S_IMODE(vault.stat().st_mode) == 0o600
        vault.unlink()  # The cached samples would then have stand-ins that nothing restores.
        assert load(records, pseudonyms=pseudonyms) == first
        assert "Is Qaa in?" in load.dataset.pseudonymizer.restore(first[0])


def test_jobs_that_start_together_agree(pseudonyms):
    script = (
        "import json, sys\n"
        "from framework.config.settings import PseudonymSettings\n"
        "from framework.data.rendering.pseudonyms.files import load_pseudonymizer\n"
        "pseudonymizer = load_pseudonymizer(PseudonymSettings(**json.loads(sys.argv[1])))\n"
        "print(json.dumps({name: pseudonymizer.replace(name) for name in sys.argv[2:]}))"
    )
    command = [sys.executable, "-c", script, json.dumps(vars(pseudonyms))]
    jobs = [subprocess.Popen([*command, *names], stdout=subprocess.PIPE) for names in (MANY, MANY[::-1])]
    one, other = (json.loads(job.communicate()[0]) for job in jobs)
    assert one == other
    assert len(set(one.values())) == len(MANY)


def test_another_model_needs_the_kinds_of_its_labels(pseudonyms, tmp_path):
    own = save_classifier(tmp_path / "own", {"O": ["[UNK]", "[PAD]"], "B-SURNAME": ["Novak"], "B-AGE": ["41"]})
    both = replace(pseudonyms, models=[*pseudonyms.models, own])
    with pytest.raises(UserError, match=r"AGE, SURNAME.*data\.pseudonyms\.labels"):
        load_pseudonymizer(both).replace("Novak")
    labelled = replace(both, labels={"SURNAME": "person", "AGE": None})
    assert re.fullmatch(f"{NAME} {NAME}, 41", load_pseudonymizer(labelled).replace("Maria Novak, 41"))


def test_what_cannot_run_is_refused(pseudonyms, classifier, tmp_path, monkeypatch):
    def refused(message, **settings):
        with pytest.raises(UserError, match=message):
            load_pseudonymizer(replace(pseudonyms, **settings)).replace("Maria")

    refused(r"missing in data\.pseudonyms\.models", models=[str(tmp_path / "missing")])
    refused(r"person.*data\.pseudonyms\.models", kinds=["person"], models=[])
    headless = save_classifier(tmp_path / "headless")
    AutoModel.from_config(AutoConfig.from_pretrained(classifier)).save_pretrained(headless)
    refused("headless .*lacks classifier", models=[headless])
    with sqlite3.connect(tmp_path / "key.vault") as database:
        database.execute("PRAGMA user_version = 2")
    refused(r"key\.vault is of a later")
    (tmp_path / "key.vault").write_text("no database" * 99)
    refused(r"key\.vault cannot be used")
    assert (tmp_path / "key.vault").read_text() == "no database" * 99
    (tmp_path / "key.vault").unlink()
    monkeypatch.setitem(sys.modules, "phonenumbers", None)
    refused(re.escape("horseshoe[pseudonyms]"))


def test_a_run_learns_stand_ins_of_found_names_and_answers_with_the_originals(
    train, models, classifier, tmp_path, capfd
):
    question, answer = "Who helps Maria?", "Keller"
    (tmp_path / "data.jsonl").write_text(json.dumps({"question": question, "answer": answer}))
    common = f"model.path={models['shallow']}", "model=smollm2", f"data.path={tmp_path}/data.jsonl", "parallelism=ldt"
    common += "link.cloud_may_read=pseudonyms", f"data.pseudonyms.key_file={tmp_path}/key", "trainer.batch_size=1"
    with pytest.raises(UserError, match="nothing has been sent"):
        train(*common, f"data.pseudonyms.models=[{tmp_path}/missing]")
    common += f"data.pseudonyms.models=[{classifier}]", "callbacks=[samples,checkpoint]", "optimizer.lr=1e-2"
    run = train(*common, "trainer.steps=60", "callbacks.samples.max_tokens=20")
    (row,) = run.samples()
    assert (question in row["prompt"], row["after"]) == (True, answer)
    for file in filter(lambda file: file.is_file() and file.name != "samples.json", run.path.rglob("*")):
        assert not re.search(b"Maria|Keller", file.read_bytes()), file

    capfd.readouterr()
    generate.main([str(run.path), question, "trainer.device=cpu"])
    assert capfd.readouterr().out == printable(answer) + "\n"
    Path(tmp_path, "key.vault").unlink()
    generate.main([str(run.path), question, "trainer.device=cpu"])
    out, err = capfd.readouterr()
    assert re.fullmatch(NAME, out.strip()) and answer not in out
    assert "key.vault is not the vault" in " ".join(err.split())
    resumed = train(*common, "trainer.steps=61", f"trainer.resume={run.path}")
    assert resumed.samples()[0]["after"] == answer


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_default_models_find_each_kind(tmp_path):
    """It downloads 3.2 GB."""
    overrides = ["data.pseudonyms.kinds=all", f"data.pseudonyms.key_file={tmp_path}/key"]
    pseudonymizer = load_pseudonymizer(read_settings(resolve(compose(overrides))).data.pseudonyms)
    secrets = {"person": "Ingrid Okafor", "address": "5 Rue Daubenton", "number": "00123456", "credential": "hunter2x"}
    text = "I am {person}. I live at {address}, and my account is {number}. Password: {credential}".format(**secrets)
    text = "The printer is slow today. " * 200 + text
    treated = pseudonymizer.replace(text)
    assert not any(secret in treated for secret in secrets.values())
    assert treated.count("The printer is slow today. ") == 200
    assert pseudonymizer.restore(treated) == text
