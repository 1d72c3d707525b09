"""Checks Horseshoe on one GPU and times it beside TRL, with no network and within a deadline.

Each part is a process with a log of its own. Given the same folder again, it does only what is missing.
"""

import argparse
import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import psutil
import torch

from experiments.gpu.report import report
from experiments.gpu.results import Results
from experiments.gpu.workloads import SUITES
from experiments.harness import HORSESHOE
from framework import UserError
from framework.config.composition import compose, read_settings, resolve
from framework.model.hf.source import find_model

OFFLINE = {"HF_HUB_OFFLINE": "1", "WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
PASSED, FAILED, CUT_SHORT, NO_MODEL = "passed", "FAILED", "cut short", "skipped: its model is not on disk"
_CHECKS_SHARE = 0.3
"""Of the time, the most that `doctor` may take, and the most that the checks after it may."""

Stage = Mapping[str, Sequence[object]]
"""Commands that run at the same time, by the name of their part."""


def stages(suite_name: str, folder: Path, overrides: Sequence[str]) -> list[Stage]:
    """First what must be right, then what should be fast. Whatever is timed has the machine to itself."""
    suite, workers = SUITES[suite_name], max(1, len(os.sched_getaffinity(0)) // 3)

    def part(name: str) -> Stage:
        return {name: [sys.executable, "-m", "experiments.gpu.part", suite_name, folder, name, *overrides]}

    run_folder = f"hydra.run.dir={json.dumps(str(folder / 'runs' / 'main-job'))}"
    checks = {
        "cuda-tests": [sys.executable, "-m", "pytest", "-m", "cuda", "-v", f"--numprocesses={min(workers, 6)}"],
        "main-job": [*HORSESHOE, "train", *suite.main_job, run_folder],
        **part("curves"),
    }
    timed = [part(f"{side}-{model.name}") for model in suite.models for side in ("horseshoe", "trl")]
    timed += [part(f"variants-{model.name}") for model in suite.models if model.variants]
    return [{"doctor": [*HORSESHOE, "doctor", *suite.doctor]}, checks, *timed]


def run_stage(stage: Stage, results: Results, deadline: float) -> None:
    started, running = time.monotonic(), {}

    def note(name: str, outcome: str) -> None:
        results.put("part", name, value=[outcome, seconds := round(time.monotonic() - started)])
        print(f"{name}: {outcome}, after {seconds} s", flush=True)

    try:
        for name, command in stage.items():
            with (results.folder / f"{name}.log").open("w") as log:
                streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
                running[name] = psutil.Popen(list(map(str, command)), start_new_session=True, **streams)
        while running and time.monotonic() < deadline:
            time.sleep(0.1)
            for name in [name for name, process in running.items() if process.poll() is not None]:
                note(name, FAILED if running.pop(name).returncode else PASSED)
    finally:
        for name, process in running.items():
            _kill(process)
            note(name, CUT_SHORT)


def _kill(process: psutil.Popen) -> None:
    """Tests start ranks in sessions of their own, which must not keep their memory on the GPU."""
    with contextlib.suppress(psutil.NoSuchProcess):
        family = [process, *process.children(recursive=True)]
        for member in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
        psutil.wait_procs(family, timeout=3)


def _is_on_disk(overrides: Sequence[str]) -> bool:
    try:
        find_model(read_settings(resolve(compose(list(overrides)))).model).weight_files()
    except UserError:
        return False
    return True


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="for Horseshoe's timed runs and loss curves")
    parser.add_argument("--to", type=Path, metavar="DIR", help="default: a new folder in outputs/")
    parser.add_argument("--seconds", type=float, default=460.0, help="the deadline; default: 460")
    parser.add_argument("--only", default="", metavar="TEXT", help="run only the parts whose name holds this")
    parser.add_argument("--suite", choices=SUITES, default="real", help="toy is a rehearsal, which needs no GPU")
    options = parser.parse_intermixed_args()
    if options.suite == "real" and not torch.cuda.device_count():
        parser.error("torch finds no GPU. Rehearse with --suite toy.")
    return options


def main() -> int:
    os.environ |= OFFLINE
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    options = _parse()
    deadline, suite = time.monotonic() + options.seconds, SUITES[options.suite]
    results = Results((options.to or Path(time.strftime("outputs/gpu-check_%Y-%m-%d_%H-%M-%S"))).resolve())
    results.folder.mkdir(parents=True, exist_ok=True)
    plan = stages(options.suite, results.folder, options.overrides)
    parts = [name for stage in plan for name in stage]

    def outcome(name: str) -> str | None:
        return (results.get("part", name) or [None])[0]

    wanted = {name for name in parts if options.only in name and outcome(name) != PASSED}
    if "main-job" in wanted:
        shutil.rmtree(results.folder / "runs" / "main-job", ignore_errors=True)
        if not _is_on_disk(suite.main_job):
            wanted.remove("main-job")
            results.put("part", "main-job", value=[NO_MODEL, "-"])

    with contextlib.suppress(KeyboardInterrupt):
        for number, stage in enumerate(plan):
            if (now := time.monotonic()) < deadline:
                limit = now + options.seconds * _CHECKS_SHARE if number < 2 else deadline
                run_stage({name: stage[name] for name in stage if name in wanted}, results, min(limit, deadline))
                (results.folder / "report.md").write_text(report(results, suite, parts))
    (results.folder / "report.md").write_text(page := report(results, suite, parts))
    print(f"\n{page.partition('## Profile')[0]}The whole report is {results.folder / 'report.md'}.")
    outcomes = {outcome(name) for name in wanted}
    if outcomes - {PASSED}:
        print(f"To do what is missing, run this again with --to {results.folder}.")
    return 1 if FAILED in outcomes else 3 if outcomes - {PASSED} else 0


if __name__ == "__main__":
    sys.exit(main())
