"""Which mode W&B gets. Only the choice is made here: no run is started, and no server is named but our own."""

import os
import subprocess
import sys

import pytest

KEY = "0" * 40


@pytest.mark.parametrize(
    ("wanted", "environment", "netrc", "expected"),
    [
        ("auto", {}, False, "offline"),
        ("online", {}, False, "offline"),
        ("auto", {"WANDB_API_KEY": KEY}, False, "online"),
        ("auto", {}, True, "online"),
        ("auto", {"WANDB_MODE": "offline"}, True, "offline"),
        ("disabled", {}, True, "disabled"),
    ],
)
def test_online_only_when_logged_in(tmp_path, wanted, environment, netrc, expected):
    if netrc:
        (tmp_path / "netrc").write_text(f"machine 127.0.0.1:9\n  login user\n  password {KEY}\n")
    clean = {name: value for name, value in os.environ.items() if not name.startswith("WANDB_")}
    ours = {"HOME": str(tmp_path), "NETRC": str(tmp_path / "netrc"), "WANDB_BASE_URL": "http://127.0.0.1:9"}
    chosen = subprocess.run(
        [sys.executable, "-c", f"from framework.reports.tracking import choose_mode; print(choose_mode({wanted!r}))"],
        env=clean | ours | environment | {"WANDB_ERROR_REPORTING": "false"},
        capture_output=True,
        text=True,
        check=True,
    )
    assert chosen.stdout.strip() == expected
