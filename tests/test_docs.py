"""The manual's commands and examples work, and its links lead somewhere."""

import re
import shlex
import subprocess
import sys

import pytest

from framework.launch.config import compose, read_settings, resolve
from framework.runs.folder import RunFolder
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
    and "--config-dir" not in command
]


@pytest.mark.parametrize("command", RUNS, ids=lambda command: " ".join(command)[:80])
def test_every_command_composes(command):
    overrides = [word for word in command if "=" in word or word.startswith("~")]
    if "-m" in command:
        overrides = [override.split(",")[0] for override in overrides]
    assert read_settings(resolve(compose(overrides))).trainer.batch_size > 0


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
            assert anchor in [
                title.lower().replace(" ", "-") for title in re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
            ]


@pytest.mark.parametrize(
    ("section", "holds"),
    [
        ("An experiment", lambda run: "link/bytes" in run.metrics()[1] and (run.path / "adapter").is_dir()),
        ("A schedule", lambda run: run.identity().choices["parallelism"] == "GPipe"),
        ("A clipping policy", lambda run: run.identity().choices["optimizer/clip"] == "AutoClip"),
        ("A codec", lambda run: run.metrics()[1]["link/bytes"] < 2 * 4 * 64 * run.metrics()[1]["train/tokens"]),
        ("A callback", lambda run: all("val/loss" in row for row in run.metrics())),
        ("A layer", lambda run: run.summary()["final"]["val/loss"] < run.summary()["initial"]["val/loss"]),
        ("From Python", lambda run: run.path.name == "from_python"),
    ],
)
def test_extending_from_a_folder_of_ones_own(tmp_path, horseshoe, monkeypatch, section, holds):
    text = (ROOT / "docs/extending.md").read_text().split(f"## {section}\n")[1].split("\n## ")[0]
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
    (run,) = map(RunFolder, tmp_path.glob("outputs/*"))
    assert (run.summary()["status"], run.summary()["steps"]) == ("finished", 3)
    assert holds(run)
