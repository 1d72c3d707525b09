"""`horseshoe train`: Hydra's command line, with one job or a sweep behind it."""

import argparse
import contextlib
import os
import re
import shlex
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import hydra
from hydra._internal.utils import get_args_parser
from hydra.conf import HydraConf
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from framework.cli.errors import report_error
from framework.cli.requeue import earlier_folder
from framework.cli.sweep import check_launcher, finish_sweep, job_identity, watching_sweeps
from framework.config.command import CONF, as_typed, remember_command
from framework.config.composition import allowing_new_keys, choices, explain, preferring_options_in, resolve
from framework.config.references import with_references
from framework.errors import HorseshoeError, Stopped, UserError
from framework.launch.cluster.scheduler import job_id, under_torchrun
from framework.launch.provenance import version_line
from framework.launch.run import find_launcher_group, launch
from framework.reports.sweep_exports import remove_beaten_exports
from framework.runs import exit_codes
from framework.runs.folder import Identity, RunFolder
from framework.system.terminal import console, print_error, print_warning, printable, short_path

_PROGRAM = Path(sys.argv[0]).resolve()


def main(arguments: Sequence[str]) -> int:
    if "--version" in arguments:
        console().print(version_line())
        return exit_codes.FINISHED
    launchers = find_launcher_group()
    arguments = _without_local_rank(arguments)
    for_hydra = allowing_new_keys(arguments)
    try:
        if launchers.is_leader:
            return _run_hydra([*for_hydra, *_folder_before_requeue(for_hydra)])
        with tempfile.TemporaryDirectory() as scratch:  # Hydra makes folders, and the leader's are the run's.
            return _run_hydra([*for_hydra, f"hydra.run.dir={scratch}", f"hydra.sweep.dir={scratch}"])
    except HorseshoeError as error:
        return report_error(error)
    except Stopped as stopped:
        if stopped.summary["status"] == "finished" and not stopped.in_sweep:
            return exit_codes.FINISHED
        if launchers.is_leader:
            print_warning(f"{stopped} To resume:\n  {_resume_command(arguments, stopped)}", "Stopped")
        return exit_codes.STOPPED
    finally:
        launchers.leave()


def _folder_before_requeue(arguments: Sequence[str]) -> list[str]:
    """The override that gives a requeued job its folder back, unless the command names one."""
    if job_id() is None:
        return []
    options = get_args_parser().parse_args(_options_first(arguments))
    key = "hydra.sweep.dir" if options.multirun else "hydra.run.dir"
    if any(each.startswith(f"{key}=") for each in options.overrides):
        return []
    folder = earlier_folder(options.overrides, options.multirun)
    return [f"{key}={_quoted(folder)}"] if folder else []


def _run_hydra(arguments: Sequence[str]) -> int:
    code = exit_codes.FINISHED

    def task(config: DictConfig) -> float | None:
        """Returns the final validation loss, which is what a sweeper plugin would minimize."""
        nonlocal code
        job_code, loss = _run_job(config)
        code = exit_codes.worst([code, job_code])
        return loss

    # Hydra reads its arguments from sys.argv, and prints errors in its own way unless told to raise them.
    sys.argv = ["horseshoe train", *_options_first(arguments)]
    os.environ["HYDRA_FULL_ERROR"] = "1"
    with preferring_options_in(get_args_parser().parse_args().config_dir), watching_sweeps() as sweeps:
        try:
            hydra.main(str(CONF), "config", version_base="1.3")(task)()
        except (HydraException, OmegaConfBaseException) as error:
            raise explain(error) from None
        except Exception as error:
            if not sweeps:
                raise
            print_error(error)  # A job raised, or a launcher plugin lost it. The others still get compared.
            code = exit_codes.FAILED
    return (finish_sweep(sweeps[0]) or code) if sweeps and find_launcher_group().is_leader else code


def _run_job(config: DictConfig) -> tuple[int, float | None]:
    details = HydraConfig.get()
    launchers = find_launcher_group()
    folder = RunFolder(Path(details.runtime.output_dir))
    in_sweep = details.mode == RunMode.MULTIRUN
    overrides = as_typed(details.overrides.task)
    identity = job_identity(details, overrides) if in_sweep else Identity(folder.path.name, None, overrides)
    remember_command(config, details)
    if in_sweep and launchers.is_leader:
        console().print(printable(f"\nJob {details.job.num}: {identity.name}"), style="bold")
    stored = {}
    try:
        with launchers.together():
            stored = with_references(config, resolve(config))
        identity.choices.update(choices(stored))
        if in_sweep:
            check_launcher(details)
        if launchers.world_size and stored.get("parallelism", {}).get("elastic"):
            _check_restartable(resolve(config), details)
        summary = launch(config, folder, identity)
    except Stopped as stopped:
        stopped.folder = folder.path
        stopped.in_sweep = in_sweep
        raise
    except Exception as error:
        if in_sweep and not folder.has_run:
            with contextlib.suppress(UserError), folder.claimed(identity, stored):
                folder.write_summary("failed", str(error), None)
        with contextlib.suppress(OSError):
            folder.path.rmdir()  # Hydra made it, and a run that never started has left it empty.
        if not isinstance(error, HorseshoeError):
            raise
        return report_error(error, aloud=launchers.prints_errors), None
    if in_sweep and launchers.is_leader:
        remove_beaten_exports(Path(details.sweep.dir).resolve())
    if summary["reason"] and launchers.prints_errors:
        print_warning(summary["reason"], "Stopped")
    return exit_codes.of_status(summary["status"]), summary["final"].get("val/loss")


def _resume_command(arguments: Sequence[str], stopped: Stopped) -> str:
    script = (CONF.parent / "run.py").resolve()
    program = ["python", short_path(script)] if script == _PROGRAM else ["horseshoe", "train"]
    key = "hydra.sweep.dir" if stopped.in_sweep else "hydra.run.dir"
    folder = stopped.folder.parent if stopped.in_sweep else stopped.folder
    kept = [word for word in arguments if word.partition("=")[0] not in ("trainer.resume", key)]
    rest = shlex.join([*kept, f"{key}={_quoted(folder)}", "trainer.resume=auto"])
    return f"torchrun ... run.py {rest}" if under_torchrun() else f"{shlex.join(program)} {rest}"


def _quoted(path: Path) -> str:
    """Quotes a path for Hydra's override grammar."""
    text = short_path(path.resolve())
    return text if re.fullmatch(r"[\w./-]+", text, re.ASCII) else "'{}'".format(text.replace("'", "\\'"))


def _check_restartable(config: dict[str, Any], details: HydraConf) -> None:
    unresolved = str(as_typed(details.sweep if details.mode == RunMode.MULTIRUN else details.run))
    if config["trainer"]["resume"] != "auto" or "${now:" in unresolved:
        raise UserError(
            "Under torchrun, parallelism.elastic=true resumes by repeating this command. Give it trainer.resume=auto, "
            "and a hydra.run.dir (in a sweep, hydra.sweep.dir) that all machines share and that has no time in it."
        )


def _without_local_rank(arguments: Sequence[str]) -> list[str]:
    """Drops the flag that `torch.distributed.launch` and DeepSpeed add. The environment says the same."""
    parser = argparse.ArgumentParser("horseshoe train", add_help=False, allow_abbrev=False)
    parser.add_argument("--local-rank", "--local_rank", type=int)
    return parser.parse_known_args(arguments)[1]


def _options_first(arguments: Sequence[str]) -> list[str]:
    """Moves flags before overrides. Hydra takes overrides only in one block, so it would refuse `a=1 -m b=2`."""
    return sorted(
        arguments, key=lambda argument: not argument.startswith("-") and ("=" in argument or argument.startswith("~"))
    )
