import json
import os
import shlex
import signal

import pytest

from framework.runs.folder import RunFolder
from tests.helpers import Command, read_wandb, wait_until
from tests.plugins import callback

SMALL = "+exp=ldt_sft", "model=tiny", "trainer.steps=14", "trainer.batch_size=2", "trainer.threads=1"
SMALL += "model.architecture.num_layers=3", "callbacks.samples.max_tokens=2", "data.test_path=null"
SMALL += "data.path=bundled:tickets", "model.architecture.hidden_size=16"


def learned(run):
    return [
        {key: value for key, value in row.items() if not key.startswith(("perf/", "link/"))} for row in run.metrics()
    ]


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweeps") / "decays"
    swept = "-m", "optimizer/clip=adaptive", "optimizer.clip.ema_decay=0,7,0.9,0.99"
    command = Command("train", *SMALL, *swept, f"hydra.sweep.dir={folder}").wait()
    command.folder = folder
    command.jobs = [RunFolder(folder / str(job)) for job in range(4)]
    return command


def test_a_failed_job_is_marked_and_the_rest_go_on(sweep):
    assert [job.summary()["status"] for job in sweep.jobs] == ["finished", "failed", "finished", "finished"]
    assert "ema_decay=7" in sweep.jobs[1].summary()["reason"]
    assert sweep.code == 1
    assert "Traceback" not in sweep.err
    assert sweep.survivors() == []


def test_each_job_is_a_wandb_run_of_one_group_named_by_what_differs(sweep):
    runs = [read_wandb(sweep.jobs[job].path) for job in (0, 2, 3)]
    assert [run["run"].display_name for run in runs] == [f"optimizer.clip.ema_decay={d}" for d in (0, 0.9, 0.99)]
    assert {(run["run"].run_group, run["run"].job_type, run["exit_code"]) for run in runs} == {("decays", "train", 0)}
    assert len({run["run"].run_id for run in runs}) == 3
    assert [run["config"]["optimizer.clip.ema_decay"] for run in runs] == [0, 0.9, 0.99]


def test_the_best_job_alone_keeps_its_export(sweep):
    best = min((sweep.jobs[job] for job in (0, 2, 3)), key=lambda job: job.summary()["final"]["val/loss"])
    assert list(sweep.folder.glob("*/hf")) == [best.path / "hf"]
    assert f"{best.path.name}/hf, of the best job" in " ".join(sweep.out.split())


def test_a_sweep_removes_only_the_exports_that_it_has_beaten_and_that_are_as_it_wrote_them(horseshoe, tmp_path, capfd):
    command = "train", "-m", "model=tiny", "callbacks=[evaluate,export]", "trainer.steps=2", "data.max_samples=4"
    command += (
        "model.architecture.num_layers=1",
        "trainer.device=cpu",
        "trainer.resume=auto",
        f"hydra.sweep.dir={tmp_path}",
    )

    def exported(*rates):
        assert horseshoe(*command, f"optimizer.lr={','.join(map(str, rates))}") == 0
        return sorted(file.parent.parent.name for file in tmp_path.glob("*/hf/model.safetensors"))

    assert exported(1e-5, 1e-4, 0) == ["1"]
    (tmp_path / "1/hf/notes.txt").write_text("Mine")
    capfd.readouterr()
    assert exported(1e-5, 1e-4, 0, 3e-4) == ["3"] and capfd.readouterr().out.count("has finished already") == 3
    assert [file.name for file in tmp_path.glob("1/hf/*")] == ["notes.txt"]
    (tmp_path / "3/hf/config.json").write_text("{}")
    assert exported(1e-5, 1e-4, 0, 3e-4, 1e-3) == ["3", "4"]


def test_a_job_gives_the_same_numbers_alone(sweep, train):
    alone = train(
        *SMALL, "optimizer/clip=adaptive", "optimizer.clip.ema_decay=0.99", "callbacks=[evaluate,samples,score_tickets]"
    )
    assert learned(alone) == learned(sweep.jobs[3])
    assert learned(alone) != learned(sweep.jobs[2])


def test_it_ends_with_a_table_a_page_and_a_summary_run(sweep):
    finding = "optimizer.clip.ema_decay changed nothing between runs 2 and 3"
    loss = f"{sweep.jobs[0].summary()['final']['val/loss']:.4f}"
    for text in sweep.out.split("Job 3")[1], (sweep.folder / "report.html").read_text():
        assert all(part in text for part in (finding, "no step was clipped", "Run 1 failed", loss))
    summary = read_wandb(sweep.folder)
    assert (summary["run"].run_group, summary["run"].job_type) == ("decays", "comparison")
    (table,) = sweep.folder.glob("wandb/offline-run-*/files/media/table/comparison/*.json")
    assert [row[1] for row in json.loads(table.read_text())["data"]] == ["0", "7", "0.9", "0.99"]
    assert len(list(sweep.folder.glob("wandb/offline-run-*/files/media/images/comparison/*.png"))) == 5
    assert summary["summary"]["findings"][0] in " ".join(sweep.out.split())


def test_compare_takes_any_runs(sweep, tmp_path):
    command = Command("compare", sweep.jobs[0].path, sweep.jobs[3].path, cwd=tmp_path).wait()
    assert command.code == 0
    assert "2 runs compared" in (tmp_path / "report.html").read_text()
    assert "optimizer.clip.ema_decay" in command.out
    assert Command("compare", tmp_path).wait().code == 2


@pytest.mark.slow
def test_jobs_run_side_by_side_under_submitit(tmp_path):
    command = Command(
        *("train", "-m", "hydra/launcher=submitit_local", *SMALL, "optimizer/clip=fixed,reference"),
        *("callbacks.wandb.compare_sweeps=false", "callbacks.export.in_sweeps=true", "optimizer.clip.max_norm=2"),
        "model.architecture.hidden_size=64",  # for norms that the reference rule calls extreme
        cwd=tmp_path,
    ).wait()
    (folder,) = tmp_path.glob("outputs/*")
    jobs = [RunFolder(folder / job) for job in "01"]
    assert [job.summary()["status"] for job in jobs] == ["finished", "stopped"], command.err
    assert command.code == 3
    runs = [read_wandb(job.path) for job in jobs]
    assert [(run["run"].run_group, run["exit_code"]) for run in runs] == [(folder.name, 0), (folder.name, 3)]
    assert "optimizer/clip=adaptive works at any scale" in command.out
    assert all((job.path / "hf").is_dir() for job in jobs)
    assert (folder / "report.html").exists()
    assert not (folder / "wandb").exists()


def test_ctrl_c_ends_the_whole_sweep_and_its_repetition_skips_the_finished_jobs(tmp_path, horseshoe):
    sweep = ["train", "-m", "model=tiny", "callbacks=[checkpoint]", "trainer.steps=6", "seed=0,1,2", *callback("Slow")]
    sweep.append("trainer.batch_size=1")
    first, second, third = (RunFolder(tmp_path / str(job)) for job in range(3))
    command = Command(*sweep, f"hydra.sweep.dir={tmp_path}")
    wait_until(second.metrics)
    os.killpg(command.process.pid, signal.SIGINT)
    assert command.wait().code == 3
    assert (second.summary()["status"], third.has_run) == ("stopped", False)
    assert command.survivors() == []

    before = first.metrics(), second.metrics()
    assert horseshoe(*shlex.split(command.err.splitlines()[-1])[1:]) == 0
    assert (first.metrics(), second.metrics()[: len(before[1])]) == before
    assert [(run.summary()["status"], len(run.metrics())) for run in (first, second, third)] == [("finished", 6)] * 3
    assert not list(first.path.glob("checkpoints/*"))  # Sweep jobs keep no weights unless asked.
