"""The public interface is what the manual lists, and the shipped callbacks need no more of the trainer."""

import ast
import re

import pytest

import framework
from tests.helpers import ROOT
from tests.plugins import callback

FILES = [*sorted(ROOT.glob("framework/callbacks/[a-z]*.py")), ROOT / "framework/reports/callback.py"]


def first_column(header):
    """The names in the first column of the manual's table with this header."""
    table = (ROOT / "docs/extending.md").read_text().split(header)[1].split("\n\n")[0]
    return [name for row in table.splitlines()[2:] for name in re.findall(r"`([\w.]+)[^`]*`", row.split("|")[1])]


MEMBERS = first_column("| `trainer.` | Is |")
PASSED_WHOLE = {"console": ["placement"], "timeline": ["placement"], "wandb": ["run"]}


def unlisted_uses(source):
    """What the code reads of `trainer` that is no listed member, nor part of one. It follows `x = trainer.y`."""
    tree = ast.parse(source)
    roots, skipped = {"trainer": ""}, set()

    def path_of(node):
        if isinstance(node, ast.Attribute):
            return None if (base := path_of(node.value)) is None else f"{base}{node.attr}."
        return roots.get(node.id) if isinstance(node, ast.Name) else None

    def is_listed(path):
        return any(path.startswith(f"{member}.") for member in MEMBERS) and "._" not in path

    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            skipped.add(node.value)
        is_alias = isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name)
        if is_alias and (path := path_of(node.value)) and any(member.startswith(path) for member in MEMBERS):
            roots[node.targets[0].id] = path
            skipped |= {node.value, node.targets[0]}
    paths = (path_of(node) for node in ast.walk(tree) if node not in skipped)
    return sorted({path[:-1] for path in paths if path and not is_listed(path)})


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
def test_a_shipped_callback_uses_only_what_the_manual_lists(file):
    assert unlisted_uses(file.read_text()) == PASSED_WHOLE.get(file.stem, [])


@pytest.mark.parametrize(
    ("source", "found"),
    [
        ("trainer.training_step.engine", ["training_step.engine"]),
        ("model = trainer.model; model.name; model.exports", ["model.exports"]),
        ("helper(trainer.placement)", ["placement"]),
        ("trainer.tokenizer._private", ["tokenizer._private"]),
    ],
)
def test_other_uses_are_found(source, found):
    assert unlisted_uses(source) == found


def test_a_real_trainer_has_every_listed_member(train):
    run = train("trainer.steps=1", *callback("Looks", members=f"[{','.join(MEMBERS)}]"))
    assert run.metrics()[-1]["members"] == len(MEMBERS) > 50


def test_the_package_exports_the_names_that_the_manual_lists():
    assert sorted(first_column("| Name | For |")) == sorted(framework.__all__)
    assert [getattr(framework, name).__name__ for name in framework.__all__] == framework.__all__
