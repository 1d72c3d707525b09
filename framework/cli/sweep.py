"""Names the jobs of a `--multirun` sweep, and compares them at its end."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import replace
from pathlib import Path
from typing import Any

from hydra.conf import HydraConf
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf, read_write

from framework.cli.errors import report_error
from framework.config.command import as_typed
from framework.config.components import build, checked
from framework.config.references import from_environment
from framework.config.settings import LinkSettings
from framework.config.trees import differences
from framework.errors import UserError
from framework.reports.comparison import Comparison
from framework.reports.outputs import check_output
from framework.reports.run import Run
from framework.reports.sweep_exports import exporting_jobs, remove_beaten_exports
from framework.reports.tracking import WandbSettings
from framework.runs import exit_codes
from framework.runs.folder import Identity
from framework.system.terminal import console, printable, short_path

_SWEEPS: ContextVar[list[Path]] = ContextVar("sweeps")
_MAX_NUM_TIMEOUT = "max_num_timeout"
_REQUEUES = 20


class NoteSweep(Callback):
    """Records a sweep's folder for `watching_sweeps`. Hydra's own closing hook is skipped when a job is lost."""

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        _requeue_at_the_time_limit(config.hydra)
        folder = Path(config.hydra.sweep.dir).resolve()
        try:
            check_output(folder / "report.html")
            folder.mkdir(parents=True, exist_ok=True)
            (folder / "multirun.yaml").touch(0o600)  # Hydra fills it with the settings, a system prompt included.
        except (UserError, OSError) as error:
            reason = error.strerror if isinstance(error, OSError) else "it would overwrite report.html"
            refusal = UserError(f"The sweep cannot use {folder}: {reason}. Choose another hydra.sweep.dir.")
            raise SystemExit(report_error(refusal)) from None  # Hydra would only warn of an `Exception`.
        _SWEEPS.get([]).append(folder)


def _requeue_at_the_time_limit(whole: DictConfig) -> None:
    """By Hydra's default, submitit gives a job up at its time limit, although the run has saved and could continue."""
    is_given = any(_MAX_NUM_TIMEOUT in override for override in whole.overrides.hydra)
    if whole.launcher.get(_MAX_NUM_TIMEOUT) == 0 and not is_given:
        with read_write(whole.launcher):
            whole.launcher[_MAX_NUM_TIMEOUT] = _REQUEUES


def check_launcher(details: HydraConf) -> None:
    """Refuses a job that sets the launcher or the sweeper for itself. Hydra would ignore that."""
    whole = OmegaConf.load(Path(details.sweep.dir) / "multirun.yaml").hydra
    for section in "launcher", "sweeper":
        own: Any = OmegaConf.to_container(getattr(details, section), enum_to_str=True)
        if set(differences(own, as_typed(whole[section]))) - {(_MAX_NUM_TIMEOUT,)}:
            raise UserError(
                f"A swept option sets hydra.{section}, but a sweep has one {section} for all its jobs. Set it on the "
                "command line, as in hydra/launcher=submitit_slurm."
            )


@contextmanager
def watching_sweeps() -> Iterator[list[Path]]:
    """Yields a list that collects the folders of the sweeps that start within the block."""
    token = _SWEEPS.set([])
    try:
        yield _SWEEPS.get()
    finally:
        _SWEEPS.reset(token)


def job_identity(details: HydraConf, overrides: list[str]) -> Identity:
    """Names a job by the overrides that its sweep ranges over."""
    folder = Path(details.sweep.dir)
    whole = OmegaConf.load(folder / "multirun.yaml").hydra
    params = [f"{key}={value}" for key, value in (whole.sweeper.get("params") or {}).items()]
    parse = OverridesParser.create().parse_override
    swept = {
        each.key_or_group for each in map(parse, as_typed(whole.overrides.task) + params) if each.is_sweep_override()
    }
    name = " ".join(override.lstrip("+") for override in overrides if parse(override).key_or_group in swept)
    return Identity(name or f"job {details.job.num}", folder.resolve().name, overrides)


def finish_sweep(folder: Path) -> int:
    """Compares the jobs of a sweep, and returns the worst of their exit codes."""
    from framework.reports.publish import publish

    comparison = Comparison.of([folder])
    _dismiss_clouds(comparison)
    console().print()
    publish(comparison, folder / "report.html", _tracking(comparison, folder.name))
    remove_beaten_exports(folder, comparison.metrics.judged)
    kept = exporting_jobs(folder)
    if len(kept) == 1:
        _name_the_winner(kept[0], comparison.has_seeds)
    return exit_codes.worst(exit_codes.of_status(run.summary["status"]) for run in comparison.runs)


def _name_the_winner(job: Run, has_seeds: bool) -> None:
    """Prints where the best job's export is. That job may be a lucky seed of a setting that is not the best."""
    folders = sorted({Path(file).parts[0] for file in job.summary["exports"]})
    paths = ", ".join(short_path(job.folder / name) for name in folders)
    console().print(printable(f"Model       {paths}, of the best {'single job' if has_seeds else 'job'}: {job.name}"))


def _dismiss_clouds(comparison: Comparison) -> None:
    links: list[dict[str, Any]] = []
    for run in comparison.runs:
        with suppress(UserError):
            links += from_environment(run.config, "link").values()
    for link in {link["address"]: link for link in links if link["site"] == "edge"}.values():
        from framework.launch.supervision.shutdown_notices import dismiss_cloud

        with suppress(UserError):
            dismiss_cloud(checked(LinkSettings, link, "link"))


def _tracking(comparison: Comparison, sweep: str) -> WandbSettings | None:
    """Returns the W&B settings for the sweep's summary run, which goes to the jobs' project and group."""
    for run in comparison.runs:
        try:
            wandb = from_environment(run.config, "callbacks")["callbacks"]["wandb"]
            tracking = build(WandbSettings, wandb, "callbacks.wandb")
        except (KeyError, UserError):
            continue
        named = replace(tracking, name=f"comparison of {sweep}", group=tracking.group or sweep)
        return named if tracking.compare_sweeps else None
    return None
