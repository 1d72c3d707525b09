"""The manual's commands and examples work, and its links lead somewhere."""

import itertools
import re
import shlex
import subprocess
import sys

import pytest
import transformers
from hydra.core.override_parser.overrides_parser import OverridesParser

from framework.cli.certs import main as make_certs
from framework.config.composition import compose, read_settings, resolve
from framework.launch.checks.settings import check_settings, check_with_torch
from framework.model.hf.tokenizer import byte_tokenizer
from framework.runs.folder import RunFolder
from tests import oracle
from tests.helpers import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("experiments/**/*.md"))]


def blocks(text, language):
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def commands(text):
    return [
        shlex.split(line, comments=True)
        for block in blocks(text, "sh")
        for line in block.replace("\\\n", "").splitlines()
    ]


RUNS = [
    command
    for page in PAGES
    for command in commands(page.read_text())
    if command[:2] in (["python", "run.py"], *(["horseshoe", name] for name in ("train", "plan", "data", "audit")))
    and not re.search(r"--config-dir|glm4\.Glm4|my_rewards", " ".join(command))
]


@pytest.fixture(scope="module")
def working_folder(tmp_path_factory):
    """Holds what the commands take for granted: certificates, and the default model's config and a tokenizer."""
    folder = tmp_path_factory.mktemp("manual")
    make_certs(["--to", str(folder / "certs")])
    shape = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "max_position_embeddings": 8192}
    transformers.LlamaConfig(**shape, num_attention_heads=9, num_key_value_heads=3).save_pretrained(folder / "smollm2")
    byte_tokenizer().save_pretrained(folder / "smollm2")
    return folder


def jobs(command):
    """The overrides of each job that the command starts."""
    values = [
        [f"{override.get_key_element()}={value}" for value in override.sweep_string_iterator()]
        if override.is_sweep_override() and {"-m", "--multirun"} & set(command)
        else [override.input_line]
        for override in OverridesParser.create().parse_overrides(
            [word for word in command if not word.startswith("-") and ("=" in word or word.startswith("~"))]
        )
    ]
    return itertools.product(*values)


@pytest.mark.parametrize("command", RUNS, ids=lambda command: " ".join(command)[:80])
def test_every_command_passes_the_checks_before_a_launch(command, working_folder, monkeypatch):
    monkeypatch.chdir(working_folder)
    for overrides in jobs(command):
        config = resolve(compose(overrides))
        config["model"]["path"] = None if config["model"]["architecture"] else "./smollm2"  # so nothing is downloaded
        settings = read_settings(config)
        check_settings(settings, with_data=False)
        check_with_torch(settings)


FLAGS = {
    (command[1], word.partition("=")[0])
    for page in PAGES
    for command in commands(page.read_text())
    for word in command
    if command[0] == "horseshoe" and command[1] != "train" and word.startswith("--")
}


@pytest.mark.parametrize(("name", "flag"), sorted(FLAGS))
def test_every_flag_in_a_command_exists(name, flag, horseshoe, capsys):
    assert horseshoe(name, "--help") == 0
    assert flag in re.findall(r"--[\w-]+", capsys.readouterr().out)


def test_every_translated_setting_composes():
    cells = re.findall(r"\| ([^|]*) \|$", (ROOT / "docs/translation.md").read_text(), re.MULTILINE)
    examples = [example for cell in cells for example in re.findall(r"`(.*?)`", cell)]
    assert len(examples) > 40
    for example in set(examples):
        read_settings(resolve(compose(example.split())))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]  # as GitHub


@pytest.fixture
def follow(tmp_path, horseshoe, monkeypatch):
    """Writes the files of a section of a page in a folder of its own, and runs its commands there."""

    def run(section, page="extending"):
        text = (ROOT / f"docs/{page}.md").read_text().split(f"## {section}\n")[1].split("\n## ")[0]
        for block in blocks(text, "(?:python|yaml)"):
            file = tmp_path / re.search(r"^# (\S+)$", block, re.MULTILINE)[1]
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(block)
        monkeypatch.chdir(tmp_path)
        for program, *arguments in commands(text):
            if program == "python":
                subprocess.run([sys.executable, *arguments], check=True)
            else:
                assert (program, horseshoe(*arguments)) == ("horseshoe", 0)
        (folder,) = map(RunFolder, tmp_path.glob("outputs/*"))
        assert (folder.summary()["status"], folder.summary()["steps"]) == ("finished", 3)
        return folder

    return run


@pytest.mark.parametrize(
    ("section", "holds"),
    [
        ("An experiment", lambda run: "link/bytes" in run.metrics()[1] and (run.path / "adapter").is_dir()),
        ("An objective", lambda run: {"train/margin", "val/margin"} <= run.metrics()[-1].keys()),
        ("A schedule", lambda run: run.identity().choices["parallelism"] == "GPipe"),
        ("A clipping policy", lambda run: run.identity().choices["optimizer/clip"] == "AutoClip"),
        ("A policy that sees each tensor", lambda run: run.metrics()[1]["clip/clipped_tensors"] > 0),
        ("A learning-rate schedule", lambda run: run.metrics()[3]["train/lr"] == pytest.approx(1e-4 / 3**0.5)),
        ("A codec", lambda run: run.metrics()[1]["link/bytes"] < 2 * 4 * 64 * run.metrics()[1]["train/tokens"]),
        ("A callback", lambda run: all("val/loss" in row for row in run.metrics())),
        ("A worker callback", lambda run: "worker/largest/decoder.final_layernorm.weight" in run.metrics()[1]),
        ("A layer", lambda run: run.summary()["final"]["val/loss"] < run.summary()["initial"]["val/loss"]),
        ("From Python", lambda run: run.path.name == "from_python"),
    ],
)
def test_extending_from_a_folder_of_ones_own(follow, section, holds):
    assert holds(follow(section))


@pytest.mark.parametrize(("page", "section"), [("client", "A first loop"), ("objectives", "Reward functions")])
def test_learning_from_rewards(follow, page, section):
    assert "train/reward" in follow(section, page).metrics()[-1]


def test_the_model_family_of_the_manual_computes_what_transformers_does(follow, horseshoe, tmp_path, capfd):
    base = oracle.save_llama(tmp_path / "glm4", False, family="glm4", num_hidden_layers=2)
    run = follow("A model family")
    assert horseshoe("export", run.path, "--to", "again") == 2 and "--family glm4.Glm4" in capfd.readouterr().err
    assert horseshoe("export", run.path, "--to", "again", "--family", "glm4.Glm4") == 0
    val = oracle.read_samples(ROOT / "framework/data/bundled/tickets/val.jsonl", run.path / "hf", "prompt", "response")
    for folder, when in (base, "initial"), (tmp_path / "again", "final"):
        assert oracle.mean_loss(oracle.load(folder), val).item() == pytest.approx(run.summary()[when]["val/loss"], 1e-5)
