"""Lists a run's exported files for its summary, and checks later that they are still there."""

from collections.abc import Sequence
from pathlib import Path

from framework.runs.schemas import Exports
from framework.system import disk


def list_export(run_folder: Path, export: Path, names: Sequence[str]) -> Exports:
    """Lists an export that lies in the run folder. Only the weights are hashed, since users do edit the configs."""
    run_folder = run_folder.resolve()
    export = export.resolve()
    files = [export / name for name in sorted(names)] if export.is_relative_to(run_folder) else []
    return {
        str(file.relative_to(run_folder)): disk.digest(file) if file.suffix == ".safetensors" else None
        for file in files
    }


def export_fault(run_folder: Path, exports: Exports | None) -> str | None:
    """Names the first of the listed files that is missing or damaged."""
    for name, digest in (exports or {}).items():
        if not (run_folder / name).is_file():
            return f"{name} is missing"
        if digest and disk.digest(run_folder / name) != digest:
            return f"{name} is damaged"
    return None
