"""The wheel, in an environment that has the dependencies and has never heard of the checkout."""

import json
import subprocess
import sys
import sysconfig
import venv

from framework.config.composition import CONF
from tests.helpers import ROOT, Command

POLICY = """
import framework

class AtSeven(framework.ClipPolicy):
    def decide(self, norm):
        return framework.AdaptiveGradClipInfo(norm, max_norm=7)
"""


def test_the_main_job_runs_from_a_wheel_with_a_policy_of_ones_own(tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    (wheel,) = tmp_path.glob("*.whl")
    home = tmp_path / "venv"
    venv.create(home)
    install = ["--python", home / "bin/python", "install", "--quiet", "--no-index", "--no-deps", wheel]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    (packages,) = home.glob("lib/python*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))

    def files(folder):
        return {file.relative_to(folder) for file in folder.rglob("*.yaml")}

    assert files(packages / "framework/conf") == files(CONF)
    (tmp_path / "mine.py").write_text(POLICY)
    overrides = "+exp=ldt_sft", "model=tiny", "trainer.steps=2", "callbacks.samples.max_tokens=2"
    overrides += "model.architecture.num_layers=3", "optimizer/clip=mine", "--config-dir=my_conf"
    option = tmp_path / "my_conf/optimizer/clip/mine.yaml"
    option.parent.mkdir(parents=True)
    option.write_text("_target_: mine.AtSeven")
    job = Command("train", *overrides, cwd=tmp_path, env={"PYTHONPATH": ""}, program=[home / "bin/horseshoe"]).wait()
    assert job.code == 0, job.err
    (folder,) = tmp_path.glob("outputs/*")
    summary = json.loads((folder / "summary.json").read_text())
    assert (summary["data"]["used"], summary["final"]["clip/max_norm"]) == (240, 7)
    assert (folder / "report.html").exists()
