"""Lists the data files of a folder by split, as the `datasets` library resolves them."""

import os
import re
import shlex
from pathlib import Path

import yaml

from framework.data.sources.columns import quoted, split_of
from framework.data.sources.readers import file_type
from framework.errors import UserError

_NOT_DATA = re.compile(r"(readme|licen[cs]e)(\.md|\.txt)?|_SUCCESS|~\$.*", re.IGNORECASE)
_LEFT_BY_DATASETS = re.compile(r"state\.json|cache-\w+\.arrow")


def files_by_split(folder: Path, subset: str | None, setting: str) -> dict[str, list[Path]]:
    """Returns the files of each split that `load_dataset(folder, subset)` has, under its name there."""
    try:
        resolved, is_declared = _resolved(folder, subset, setting)
    except (OSError, ValueError, LookupError, TypeError, AttributeError, yaml.YAMLError) as error:
        raise UserError(
            f"{setting} is a folder whose splits `datasets` cannot resolve. Fix any README.md in it, or name the "
            f"files with a pattern or a list. {type(error).__name__}: {error}"
        ) from None
    splits = {split: [file for file in files if _may_be_data(file)] for split, files in resolved.items()}
    files = [file for each in splits.values() for file in each]
    usable = ({file_type(file) for file in files} - {"text", None}) or {"text"}  # Among records, text is a note.
    if not (data := [file for file in files if file_type(file) in usable]):
        raise UserError(f"{setting} is a folder without data files.")
    held_out = {file for file in data if split_of(str(file.relative_to(folder))) in ("val", "test")}
    if strays := [file for file in files if file_type(file) not in usable]:
        problem = f"holds {strays[0].name}, which does not look like data. Move it"
    elif len(usable) > 1:
        problem = "has files of several formats, of which `datasets` would read only one. Convert them"
    elif len(splits) == 1 and not is_declared and len(held_out) not in (0, len(data)):
        problem = "has files that seem to be held out, and that `datasets` would train on. Call them train and test"
    else:
        return splits
    example = next((file for file in data if file not in held_out), data[0])
    raise UserError(
        f"{setting} {problem}, or name the files with a pattern or a list, such as "
        f"{setting.partition('=')[0]}={shlex.quote(quoted(str(example)))}"
    )


def _resolved(folder: Path, subset: str | None, setting: str) -> tuple[dict[str, list[Path]], bool]:
    """Returns the files of each split, and whether the dataset card lists them."""
    from datasets.data_files import get_data_patterns, resolve_pattern, sanitize_patterns
    from datasets.utils.metadata import MetadataConfigs
    from huggingface_hub import DatasetCard, DatasetCardData

    readme = folder / "README.md"
    own_file = folder / ".huggingface.yaml"
    card = DatasetCard(readme.read_text("utf-8-sig")).data.to_dict() if readme.exists() else {}
    card |= (yaml.safe_load(own_file.read_bytes()) or {}) if own_file.exists() else {}
    configs = MetadataConfigs.from_dataset_card_data(DatasetCardData(**card))
    subset = subset or configs.get_default_config_name()
    if (configs or subset) and subset not in configs:
        raise UserError(f"{setting} needs one of the folder's subsets, as in {folder}:NAME. It has: {list(configs)}.")
    config = configs.get(subset, {})
    base = (folder / config.get("data_dir", "")).resolve().as_posix()
    patterns = sanitize_patterns(config["data_files"]) if "data_files" in config else get_data_patterns(base)
    splits: dict[str, list[Path]] = {str(split): [] for split in patterns}
    for split, pattern in ((str(split), pattern) for split, each in patterns.items() for pattern in each):
        if "://" in pattern:
            raise ValueError(f"{pattern} is not in the folder")
        try:
            files = resolve_pattern(pattern, base)
            splits[split] += [folder / os.path.relpath(file, folder.resolve()) for file in files]
        except FileNotFoundError:
            if "*" not in pattern:
                raise
    return splits, "data_files" in config


def _may_be_data(file: Path) -> bool:
    is_left = _LEFT_BY_DATASETS.fullmatch(file.name) and file.with_name("dataset_info.json").exists()
    return not is_left and not _NOT_DATA.fullmatch(file.name)
