"""A user could have written each shipped callback."""

import re

import pytest

from tests.helpers import ROOT

FILES = [*sorted(ROOT.glob("framework/callbacks/[a-z]*.py")), ROOT / "framework/reports/callback.py"]


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
def test_it_uses_only_what_the_manual_lists(file):
    table = (ROOT / "docs/extending.md").read_text().split("| `trainer.` | Is |")[1].split("\n\n")[0]
    listed = re.findall(r"`([\w.]+)", " ".join(row.split("|")[1] for row in table.splitlines()[2:]))
    used = re.findall(r"(?<![\w.])trainer\.([\w.]+\w)", file.read_text())

    def is_listed(path):
        return any(f"{path}.".startswith(f"{name}.") or name.startswith(f"{path}.") for name in listed)

    assert [path for path in used if not is_listed(path)] == []
