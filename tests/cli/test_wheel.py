"""The wheel, in an environment that has the dependencies and has never heard of the checkout."""

import json
import subprocess
import sys
import sysconfig
import venv

from framework.config import CONF
from tests.helpers import ROOT, Command


def test_the_main_job_runs_from_a_wheel(tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    (wheel,) = tmp_path.glob("*.whl")
    venv.create(home := tmp_path / "venv")
    install = ["--python", home / "bin/python", "install", "--quiet", "--no-index", "--no-deps", wheel]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    (packages,) = home.glob("lib/python*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))

    def files(folder):
        return {file.relative_to(folder) for file in folder.rglob("*.yaml")}

    assert files(packages / "framework/conf") == files(CONF)
    overrides = "+exp=ldt_sft", "model=tiny", "trainer.steps=2", "callbacks.samples.max_tokens=2"
    job = Command("train", *overrides, cwd=tmp_path, env={"PYTHONPATH": ""}, program=[home / "bin/horseshoe"]).wait()
    assert job.code == 0, job.err
    (folder,) = tmp_path.glob("outputs/*")
    assert json.loads((folder / "summary.json").read_text())["data"]["used"] == 240
    assert (folder / "report.html").exists()
