"""What the operator of a cloud that is started by itself sees of a job."""

import math
import time

from framework.link.gateway import Gateway
from framework.protocol import commands
from framework.protocol.messages import Command, Reply
from framework.runs.folder import RunFolder
from framework.system.terminal import console

_LINE_EVERY_S = 10.0


class CloudLog:
    """Prints the progress, and logs each step in the cloud's metrics.jsonl, from the commands that the edge gives."""

    def __init__(self, folder: RunFolder, gateway: Gateway) -> None:
        self._folder = folder
        self._gateway = gateway
        self._say = console().print
        self._step: int | None = None
        self._tokens = 0
        self._loss_scale = 1.0
        self._bytes = 0
        self._since = time.monotonic()
        self._printed = -math.inf

    def note(self, command: Command, reply: Reply | None) -> None:
        """Call it once the cloud has executed `command`."""
        match command:
            case commands.LoadWeights(step=step):
                self._step = step
                self._folder.rewind(step + 1, self._folder)
                self._say("The weights are loaded." if command.initial else f"The job resumes after step {step}.")
            case commands.TrainStep():
                self._tokens = sum(forest.sample_tokens for forest in command.forests)
                self._loss_scale = command.loss_scale
                return
            case commands.OptimizerStep():
                self._log(command)
            case commands.SaveCheckpoint(step=step):
                self._say(f"step {step}  saving a checkpoint")
            case commands.ForgetRun():
                self._folder.write_summary("finished", None, None)  # It needs the log.
                self._folder.delete_metrics()
                if reply and reply.rows:
                    self._say(f"Checkpoints stay in {reply.rows[0].reason}.")
                else:
                    self._say("The run's checkpoints and its log are deleted.")
            case commands.Shutdown():
                self._say(f"The edge has ended its job, after step {self._step or 0}.")
        self._since = time.monotonic()
        self._bytes = self._gateway.bytes

    def _log(self, update: commands.OptimizerStep) -> None:
        seconds = time.monotonic() - self._since
        size = self._gateway.bytes - self._bytes
        self._step = update.step
        self._folder.append_metrics(
            {
                "step": update.step,
                "perf/step_seconds": seconds,
                "perf/tokens_per_second": self._tokens / seconds,
                "link/bytes": size,
                "clip/zero_grad_flag": int(update.dropped),
                "precision/overflow": int(update.overflowed),
                "clip/clip_coef": 1.0 if update.dropped else update.divisor / self._loss_scale,
                "clip/clipped_tensors": len(update.tensor_divisors),
            }
        )
        if time.monotonic() - self._printed > _LINE_EVERY_S:
            self._printed = time.monotonic()
            speed = self._tokens / seconds
            self._say(f"step {update.step}  {speed:,.0f} tokens/s  {size * 8e-6 / seconds:,.1f} Mbit/s over the link")
