"""Argument parsing for the commands other than `train` that take a run's overrides."""

import argparse
from pathlib import Path

from framework.config.composition import compose, read_settings, resolve
from framework.config.settings import Settings


def parser_with_overrides(
    command: str, description: str | None, *first: argparse.ArgumentParser
) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"horseshoe {command}", description=description, parents=first)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="as for `horseshoe train`")
    parser.add_argument("--config-dir", "-cd", metavar="DIR", help="your own configs, which win over shipped ones")
    return parser


def settings_from(options: argparse.Namespace) -> Settings:
    return read_settings(resolve(compose(options.overrides, options.config_dir)))


def picture(text: str) -> Path:
    """Parses an argument that names an image file to be written."""
    file = Path(text)
    if file.suffix not in (".png", ".svg", ".pdf") or not file.parent.is_dir():
        raise argparse.ArgumentTypeError("must end in .png, .svg or .pdf, and be in a folder that exists")
    return file
