"""Names the jobs of a `--multirun` sweep, and compares them at its end."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import replace
from pathlib import Path
from typing import Any

from hydra.conf import HydraConf
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from hydra.experimental.callback import Callback
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, read_write

from framework.cli.errors import report_error
from framework.config.command import as_typed
from framework.config.components import build, checked
from framework.config.references import from_environment
from framework.config.settings import LinkSettings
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
_MAX_NUM_TIMEOUT, _REQUEUES = "max_num_timeout", 20
_CHOSEN_FIRST = "launcher", "sweeper"


class NoteSweep(Callback):
    """Records a sweep's folder for `watching_sweeps`. Hydra's own closing hook is skipped when a job is lost."""

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        if (overlay := _swept_launcher(config)) is not None:  # Hydra would only warn of an `Exception`.
            advice = "Choose it on the command line, as in hydra/launcher=submitit_slurm."
            raise SystemExit(
                report_error(UserError(f"{overlay} sets the launcher or sweeper, of which a sweep has one. {advice}"))
            )
        _requeue_at_the_time_limit(config.hydra)
        folder = Path(config.hydra.sweep.dir).resolve()
        try:
            check_output(folder / "report.html")
        except UserError:
            refusal = UserError(f"A sweep would overwrite {folder / 'report.html'}. Choose another hydra.sweep.dir.")
            raise SystemExit(report_error(refusal)) from None
        try:
            folder.mkdir(parents=True, exist_ok=True)
            (folder / "multirun.yaml").touch(0o600)  # Hydra fills it with the settings, a system prompt included.
        except OSError as error:
            refusal = UserError(f"{folder} cannot be written: {error.strerror}. Choose another hydra.sweep.dir.")
            raise SystemExit(report_error(refusal)) from None
        _SWEEPS.get([]).append(folder)


def _requeue_at_the_time_limit(whole: DictConfig) -> None:
    """By Hydra's default, submitit gives a job up at its time limit, although the run has saved and could go on."""
    is_given = any(_MAX_NUM_TIMEOUT in override for override in whole.overrides.hydra)
    if whole.launcher.get(_MAX_NUM_TIMEOUT) == 0 and not is_given:
        with read_write(whole.launcher):
            whole.launcher[_MAX_NUM_TIMEOUT] = _REQUEUES


def _swept_launcher(config: DictConfig) -> str | None:
    """Finds a swept option that changes the launcher or the sweeper. Hydra chooses those first, and would ignore it."""
    loader = GlobalHydra.instance().config_loader()
    whole, parse = config.hydra, OverridesParser.create(loader).parse_override
    given = [*as_typed(whole.overrides.hydra), *as_typed(whole.overrides.task)]
    fixed = [override for override in given if not parse(override).is_sweep_override()]
    for swept in map(parse, _all_overrides(whole)):
        if swept.is_discrete_sweep() and loader.get_group_options(swept.key_or_group):
            for option in (f"{swept.get_key_element()}={value}" for value in swept.sweep_string_iterator()):
                with suppress(HydraException):  # The job will say what is wrong with it.
                    job = loader.load_configuration(
                        "config", [*fixed, option], RunMode.MULTIRUN, from_shell=False
                    ).hydra
                    if any(
                        OmegaConf.to_container(job[key]) != OmegaConf.to_container(whole[key]) for key in _CHOSEN_FIRST
                    ):
                        return option
    return None


def _all_overrides(whole: DictConfig) -> list[str]:
    params = whole.sweeper.get("params") or {}
    return [*as_typed(whole.overrides.task), *(f"{key}={value}" for key, value in params.items())]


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
    folder, parse = Path(details.sweep.dir), OverridesParser.create().parse_override
    whole = OmegaConf.load(folder / "multirun.yaml").hydra
    swept = {override.key_or_group for override in map(parse, _all_overrides(whole)) if override.is_sweep_override()}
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
    """The best single job may be a lucky seed of a setting that is not the best."""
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
