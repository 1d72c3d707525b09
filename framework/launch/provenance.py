"""Records what a run starts with, and finds the Hub revisions that a resumed run must use again."""

import subprocess
from collections.abc import Mapping
from pathlib import Path

from framework.checkpoints.resume import Resume
from framework.launch.cluster import scheduler
from framework.runs.folder import RunFolder
from framework.runs.schemas import Start
from framework.system.versions import versions

_CHECKOUT = Path(__file__).parents[2]


def describe_start(
    revisions: Mapping[str, str], inputs: Mapping[str, str], environment: Mapping[str, str], options: Mapping[str, str]
) -> Start:
    commits = {"horseshoe": own_commit(), "working_folder": git_commit(Path.cwd())}
    return Start(
        versions=versions(),
        git={name: commit for name, commit in commits.items() if commit},
        revisions=dict(revisions),
        inputs=dict(inputs),
        scheduler_job=scheduler.job_id(),
        environment=dict(environment),
        options=dict(options),
        working_folder=str(Path.cwd()),
    )


def version_line() -> str:
    """What `horseshoe --version` prints."""
    found = versions()
    own = f"horseshoe {found.pop('horseshoe', 'not installed')}"
    if commit := own_commit():
        own += f", commit {commit}"
    return f"{own}\n{', '.join(f'{package} {number}' for package, number in found.items())}"


def own_commit() -> str | None:
    """Horseshoe's commit, if it runs from a checkout and not from a wheel."""
    return git_commit(_CHECKOUT) if (_CHECKOUT / ".git").exists() else None


def git_commit(folder: Path) -> str | None:
    """The commit of the repository around `folder`, with `-dirty` if tracked files have been changed."""
    describe = ["git", "-C", str(folder), "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        return subprocess.run(describe, capture_output=True, text=True, timeout=10, check=True).stdout.strip()
    except (OSError, subprocess.SubprocessError):
        return None


def earlier_revisions(folder: RunFolder, resume: Resume) -> dict[str, str]:
    """The Hub revisions of the run's last start, or else those of the checkpoint from which it resumes."""
    if folder.starts():
        return folder.revisions()
    of_origin = resume.origin.revisions() if resume.origin else {}
    return of_origin | resume.newest_metadata().get("revisions", {})
