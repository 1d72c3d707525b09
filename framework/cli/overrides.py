"""For the commands that take a run's overrides and do not start it."""

import argparse

from framework.config import compose, read_settings, resolve
from framework.settings import Settings


def parser_with_overrides(command: str, description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"horseshoe {command}", description=description)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="as for `horseshoe train`")
    parser.add_argument("--config-dir", "-cd", metavar="DIR", help="a folder of configs of your own")
    return parser


def settings_from(options: argparse.Namespace) -> Settings:
    return read_settings(resolve(compose(options.overrides, options.config_dir)))
