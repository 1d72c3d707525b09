"""The `horseshoe` command. Each subcommand is a module with a `main`, imported only when it is called."""

import atexit
import contextlib
import gc
import io
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

from framework.cli.errors import report_error
from framework.errors import HorseshoeError, Terminated, UserError
from framework.runs import exit_codes

COMMANDS = {
    "train": "Train, or sweep with --multirun. `python run.py` is the same.",
    "compare": "Compare runs, in a table and in report.html.",
    "replay": "Show what other clipping policies would have clipped in a run.",
    "plan": "Predict a run's layout, memory and step time, without starting it.",
    "data": "Show what a run's model would learn from.",
    "export": "Write a Hugging Face folder from a checkpoint.",
    "generate": "Answer prompts from a checkpoint, a model or an adapter.",
    "certs": "Make certificates for an edge and a cloud.",
    "audit": "Measure how much of a run's text the cloud could read.",
    "doctor": "Check this machine's kernels, devices and collectives.",
}


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    command, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    _prepare_streams()
    if command == "--version":
        from framework.launch.provenance import version_line

        print(version_line())
        sys.exit(0)
    if command in ("-h", "--help"):
        listing = "\n".join(f"  {name:<10}{summary}" for name, summary in COMMANDS.items())
        usage = "usage: horseshoe COMMAND [ARGS], or horseshoe --version"
        print(f"{usage}\n\n{listing}\n\nStart with: horseshoe train +exp=ldt_sft")
        sys.exit(0)
    sys.path.append(os.getcwd())  # noqa: PTH109 (A `_target_` may name a module in the working folder.)
    gc.set_threshold(200_000)  # Importing torch and transformers sets off seconds of collections, and so does exiting.
    atexit.register(gc.freeze)
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    try:
        if command not in COMMANDS:
            raise UserError(f"There is no command {command!r}. There are: {', '.join(COMMANDS)}.")
        sys.exit(import_module(f"framework.cli.{command}").main(rest))
    except HorseshoeError as error:
        sys.exit(report_error(error))
    except KeyboardInterrupt as interruption:
        with contextlib.suppress(OSError):
            print(str(interruption) or "\nInterrupted.", file=sys.stderr)
        sys.exit(exit_codes.of_signal(signal.SIGTERM if isinstance(interruption, Terminated) else signal.SIGINT))
    except BrokenPipeError:  # as in `horseshoe data --json | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(exit_codes.of_signal(signal.SIGPIPE))


def _prepare_streams() -> None:
    """Opens a stream that was closed, as by `>&-`, before a file takes its place. Nothing printed fails to encode."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    sys.stdout, sys.stderr = (stream or os.fdopen(os.dup(descriptor), "w") for stream in (sys.stdout, sys.stderr))
    os.close(descriptor)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
