"""Preemption and closed terminals: a run saves, stops, and continues when it is started again."""

import json
import os
import pty
import signal
import socket
import subprocess
import sys

import psutil
import pytest

from framework import UserError
from framework.runs.folder import RunFolder
from tests.helpers import ROOT, Command, Torchrun, wait_until
from tests.plugins import callback

SHORT = "model=tiny", "trainer.steps=12", "trainer.batch_size=2", "callbacks=[console]", *callback("Slow")
SHORT += ("callbacks.console.every=1",)


def assert_no_step_was_lost(run):
    assert run.summary()["status"] == "finished"
    assert [row["step"] for row in run.metrics()] == list(range(1, 13))
    assert not (run.path / "metrics.superseded.jsonl").exists()


def test_a_terminal_that_closes_saves_and_stops(tmp_path):
    run = RunFolder(tmp_path)
    window, terminal = pty.openpty()
    command = [
        "env",
        "--default-signal=HUP",
        "setsid",
        "--ctty",
        sys.executable,
        "run.py",
        *SHORT,
        f"hydra.run.dir={tmp_path}",
    ]
    process = subprocess.Popen(command, cwd=ROOT, stdin=terminal, stdout=terminal, stderr=terminal)
    os.close(terminal)
    wait_until(run.metrics)
    os.close(window)
    assert process.wait(60) == 3
    assert "SIGHUP" in run.summary()["reason"]
    assert run.checkpoints()["newest"] == f"step-{run.summary()['steps']:06}"


def test_under_nohup_neither_sighup_nor_a_closed_pipe_stops_the_run(tmp_path):
    command = Command(*SHORT, f"hydra.run.dir={tmp_path}", program=["nohup", sys.executable, "run.py"])
    wait_until(RunFolder(tmp_path).metrics)
    os.killpg(command.process.pid, signal.SIGHUP)
    command.process.stdout.close()
    command.process.stderr.close()
    assert command.process.wait(60) == 0
    assert_no_step_was_lost(RunFolder(tmp_path))


def test_output_that_the_locale_cannot_encode_is_escaped(tmp_path):
    data = tmp_path / "data.jsonl"
    data.write_text(json.dumps({"question": "zwölf", "answer": "十二", "größe": 1}))
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    overrides = "model=tiny", f"data.path={data}", f"data.val_path={data}", f"hydra.run.dir={tmp_path}/run"
    trained = Command("train", *overrides, "callbacks=[console,samples,report]", env=ascii_only).wait()
    assert (trained.code, r"gr\xf6\xdfe" in trained.out, r"\u5341" in trained.out) == (0, True, True), trained.err


def test_a_job_that_submitit_preempts_is_requeued_and_continues(tmp_path):
    sweep = "-m", "hydra/launcher=submitit_local", f"hydra.sweep.dir={tmp_path}", "seed=1"
    run = RunFolder(tmp_path / "0")
    command = Command("train", *sweep, *SHORT)
    wait_until(run.metrics)
    leader = psutil.Process(json.loads((run.path / "ranks.json").read_text())[0]["pid"])
    for process in leader.parent().parent(), leader.parent(), leader:  # Slurm signals all processes of a job.
        process.send_signal(signal.SIGUSR2)
    assert command.wait().code == 0, command.err
    assert "Resume after step" in "".join(log.read_text() for log in tmp_path.glob(".submitit/*/*.out"))
    assert_no_step_was_lost(run)


def test_only_the_slurm_job_that_was_requeued_gets_its_folder_back(train, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "17")
    with pytest.raises(KeyboardInterrupt):
        train(*SHORT, *callback("SignalAll", name="SIGUSR1"))
    run = train.folder
    for job, restarts in ("17", "0"), ("18", "1"):
        monkeypatch.setenv("SLURM_JOB_ID", job)
        monkeypatch.setenv("SLURM_RESTART_COUNT", restarts)
        with pytest.raises(UserError, match=r"trainer\.resume=auto"):
            train(*SHORT, folder=run)
    monkeypatch.setenv("SLURM_JOB_ID", "17")
    assert_no_step_was_lost(train(*SHORT, folder=run))


@pytest.mark.parametrize("sweep", [[], ["-m", "seed=1,2"]])
def test_a_requeued_job_continues_in_its_default_folder(tmp_path, sweep):
    job = {"SLURM_JOB_ID": "17", "PYTHONPATH": str(ROOT)}
    first = Command("train", *sweep, *SHORT, cwd=tmp_path, env=job)
    wait_until(lambda: list(tmp_path.rglob("metrics.jsonl")))
    first.process.send_signal(signal.SIGUSR1)
    assert first.wait().code == 3
    again = Command("train", *sweep, *SHORT, cwd=tmp_path, env=job | {"SLURM_RESTART_COUNT": "1"}).wait()
    (folder,) = (tmp_path / "outputs").iterdir()
    assert again.code == 0 and "Resume after step" in again.out, again.err
    for run in [folder / "0", folder / "1"] if sweep else [folder]:
        assert_no_step_was_lost(RunFolder(run))


@pytest.mark.parametrize(("given", "requeues"), [([], 20), (["hydra.launcher.max_num_timeout=0"], 0)])
def test_submitit_requeues_a_job_at_its_time_limit(horseshoe, tmp_path, monkeypatch, given, requeues):
    def executor(**arguments):
        raise SystemExit(arguments["slurm_max_num_timeout"])

    monkeypatch.setattr("submitit.AutoExecutor", executor)  # There is no Slurm to submit to.
    sweep = "-m", "hydra/launcher=submitit_slurm", "seed=1,2", f"hydra.sweep.dir={tmp_path}", *given
    assert horseshoe("train", *sweep, "model=tiny") == requeues


@pytest.mark.parametrize(
    ("options", "reason"),
    [(["--signals-to-handle=SIGTERM,SIGUSR1"], "SIGUSR1"), ([], "torchrun")],
    ids=["passed on", "fatal to the agent"],
)
@pytest.mark.sampled(1)
def test_sigusr1_to_torchrun_saves_and_stops(train, tmp_path, options, reason):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        options = [*options, "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={probe.getsockname()[1]}"]
    common = [*SHORT, "parallelism.dp=2", "data.path=bundled:tickets"]
    run = RunFolder(tmp_path / "run")
    agent = Torchrun(options, *common, f"hydra.run.dir={run.path}", cwd=ROOT)
    wait_until(run.metrics)
    agent.process.send_signal(signal.SIGUSR1)
    assert agent.wait().survivors() == []
    assert run.summary()["status"] == "stopped", agent.err
    assert reason in run.summary()["reason"]
    assert_no_step_was_lost(train(*common, "trainer.resume=auto", folder=run))


def test_the_flag_of_torch_distributed_launch_is_accepted(horseshoe, tmp_path):
    for number, flag in enumerate([["--local-rank=0"], ["--local_rank", "0"]]):
        overrides = "model=tiny", "trainer.steps=1", "callbacks=[]", f"hydra.run.dir={tmp_path}/{number}"
        assert horseshoe("train", *flag, *overrides) == 0
        assert RunFolder(tmp_path / str(number)).identity().overrides == list(overrides[:3])


def test_a_swept_overlay_cannot_choose_the_launcher(horseshoe, tmp_path):
    (tmp_path / "exp").mkdir()
    (tmp_path / "exp/here.yaml").write_text("# @package _global_\nseed: 1\n")
    (tmp_path / "exp/away.yaml").write_text(
        "# @package _global_\ndefaults:\n  - override /hydra/launcher: submitit_local\n"
    )
    sweep = "-m", "--config-dir", tmp_path, "+exp=here,away", "model=tiny", f"hydra.sweep.dir={tmp_path}/sweep"
    assert horseshoe("train", *sweep, "trainer.steps=1", "callbacks=[]") == 1
    here, away = (RunFolder(tmp_path / "sweep" / job).summary() for job in "01")
    assert (here["status"], away["status"], away["steps"]) == ("finished", "failed", 0)
    assert "hydra.launcher" in away["reason"]
