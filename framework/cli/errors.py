"""Shows an error to the user of a command."""

import sys

from framework.errors import HorseshoeError, UserError
from framework.runs import exit_codes


def report_error(error: HorseshoeError, aloud: bool = True) -> int:
    """Prints the error, and returns the exit code that goes with it."""
    from framework.system.terminal import print_error, printable

    if aloud:
        for rank_traceback in getattr(error, "__notes__", ()):
            print(printable(rank_traceback), file=sys.stderr)
        print_error(error)
    return exit_codes.MISTAKE if isinstance(error, UserError) else exit_codes.FAILED
