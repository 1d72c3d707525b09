"""Launches a run on a thread, and makes calls to its leader."""

import contextlib
import multiprocessing
import threading
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from framework.errors import Stopped, UserError
from framework.launch.cluster.scheduler import under_torchrun
from framework.launch.rank.fork_server import start_fork_server
from framework.launch.rank.main_module import pickled
from framework.launch.run import launch
from framework.runs.folder import Identity, RunFolder
from framework.system.terminal import print_warning
from framework.trainer.job import Job, Program


class Session:
    """One call is under way at a time. If Ctrl-C ends the wait for it, it still runs, and the next call waits."""

    job: Job

    def __init__(self, config: DictConfig, folder: Path) -> None:
        if under_torchrun():
            raise UserError("A TrainingClient starts its own ranks. Under torchrun, start only a cloud for it.")
        self.step = 0
        self.stop_reason: str | None = None
        self.summary: dict[str, Any] | None = None
        self._folder = RunFolder(folder)
        self._error: BaseException | None = None
        self._is_abandoned = False
        self._is_waiting = True
        self._pipe, self._leaders_end = multiprocessing.Pipe()
        start_fork_server()  # Only the main thread can make that deaf to Ctrl-C.
        self._launcher = threading.Thread(target=self._launch, args=(config,), name="launcher", daemon=True)
        self._launcher.start()
        try:
            self._receive()
        except BaseException:
            self._abandon()
            raise

    def call(self, name: str, *arguments: Any) -> Any:
        message = pickled((name, arguments), f"An argument of {name}")
        if self._is_waiting:
            self._receive()
        self._send(message)
        reply = self._receive()
        if isinstance(reply, UserError):
            raise reply
        return reply

    @property
    def is_open(self) -> bool:
        return self._launcher.is_alive()

    def close(self, has_raised: bool) -> None:
        """Ends the run as a trainer does: at its end or, if the loop has raised, at a signal. No rank is left."""
        if not self.is_open:
            return
        try:
            if self._is_waiting:
                print_warning("The run is saved once the call under way has ended. Ctrl-C gives that up.", "Note")
                self._receive()
            self._send(pickled(("close", [has_raised]), "It"))
            self._launcher.join()
            if self._error and not isinstance(self._error, Stopped):
                raise self._error
        finally:
            self._abandon()

    def _launch(self, config: DictConfig) -> None:
        def make_program(job: Job) -> Program:
            from framework.trainer.served_trainer import Serve

            if job.settings.parallelism.elastic:
                raise UserError("parallelism.elastic=true would repeat steps, which a loop of your own cannot.")
            self.job = job
            return Serve(self._leaders_end)

        try:
            identity = Identity(self._folder.path.name)
            self.summary = launch(config, self._folder, identity, make_program, lambda: self._is_abandoned)
        except BaseException as error:
            self._error = error
        finally:
            self._leaders_end.close()

    def _send(self, message: bytes) -> None:
        self._check_is_running()
        self._is_waiting = True
        with contextlib.suppress(OSError):  # The leader has gone, and the launcher will say why.
            self._pipe.send_bytes(message)

    def _receive(self) -> Any:
        try:
            self._pipe.poll(None)
            self.step, self.stop_reason, reply = self._pipe.recv()
        except (EOFError, OSError):
            self._launcher.join()
            self._check_is_running()
            raise
        self._is_waiting = False
        return reply

    def _check_is_running(self) -> None:
        if not self.is_open:
            raise self._error or UserError("This TrainingClient is closed.")

    def _abandon(self) -> None:
        """Has the launcher kill the ranks, unless they have ended."""
        self._is_abandoned = True
        self._launcher.join()
