"""Starts the ranks of a model, has the leader answer prompts, and brings the answers back as they end."""

import contextlib
import multiprocessing
import os
import sys
import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from framework.config.references import as_config
from framework.data.formats.conversations import Conversation
from framework.data.sources.records import BadRecord, Record, Unrenderable
from framework.errors import UserError
from framework.launch.run import launch
from framework.protocol.job import Interruption, InterruptionCheck
from framework.runs.folder import Identity, RunFolder
from framework.system.terminal import console
from framework.trainer.job import Job, Program

if TYPE_CHECKING:
    from framework.trainer.step import TrainingStep

_PROGRESS_EVERY = 100


class Answer(NamedTuple):
    number: int
    text: str
    finish_reason: str


@dataclass(frozen=True)
class _AnswerPrompts:
    """The leader's program. Prompts and answers go through pipes, so they reach no file."""

    prompts: list[list[int]]
    answered: frozenset[int]
    options: dict[str, Any]
    answers: Connection

    def __call__(self, step: "TrainingStep", interruption: InterruptionCheck) -> Interruption | None:
        job = step.job
        stop_tokens = job.stop_tokens
        done = len(self.answered)

        def send(number: int, tokens: list[int]) -> bool:
            nonlocal done
            text = job.text_format.restore(job.tokenizer.decode(tokens, skip_special_tokens=True))
            self.answers.send(Answer(number, text, "stop" if tokens[-1] in stop_tokens else "length"))
            done += 1
            if done % _PROGRESS_EVERY == 0:
                console().print(f"{done:,} of {len(self.prompts):,} answers")
            return interruption() is not None

        step.sample(self.prompts, on_answer=send, skip=self.answered, **self.options)
        step.checkpoints.take_from_cloud()  # It may have been sent its shards back.
        step.engine.shutdown()
        return interruption()


def answer_prompts(
    config: dict[str, Any],
    prompts: Sequence[tuple[Record, Conversation]],
    answered: Collection[int],
    options: dict[str, Any],
    on_answer: Callable[[Answer], None],
) -> None:
    """Answers all prompts but those with the numbers in `answered`. `options` are those of `TrainingStep.sample`."""
    receiving_end, sending_end = multiprocessing.Pipe(duplex=False)

    def make_program(job: Job) -> Program:
        if job.text_format.pseudonymizer:
            job.text_format.pseudonymizer.prepare(conversation for _, conversation in prompts)
        tokens = [_tokenize(job, record, conversation) for record, conversation in prompts]
        return _AnswerPrompts(tokens, frozenset(answered), options, sending_end)

    def receive() -> None:
        with receiving_end, contextlib.suppress(EOFError):
            while True:
                on_answer(receiving_end.recv())

    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(1) as thread:
        receiving = thread.submit(receive)
        try:
            with sending_end, _printing_to_stderr():
                launch(as_config(config), RunFolder(Path(scratch)), Identity("generate"), make_program)
        finally:
            receiving.result()


def _tokenize(job: Job, record: Record, conversation: Conversation) -> list[int]:
    try:
        prompt = job.renderer.prompt(conversation)
    except Unrenderable as error:
        raise UserError(f"{record.where} is refused by the chat template, which cannot render {error}.") from None
    except BadRecord as error:
        raise UserError(f"{record.where} {error}.") from None
    longest = job.ranks.source.architecture.max_sequence_length
    if len(prompt) >= longest:
        raise UserError(f"{record.where} has {len(prompt):,} tokens, and the model takes {longest:,} with the answer.")
    return prompt


@contextlib.contextmanager
def _printing_to_stderr() -> Iterator[None]:
    """Redirects stdout, the ranks' too, so that the answers alone can be piped."""
    sys.stdout.flush()
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)
