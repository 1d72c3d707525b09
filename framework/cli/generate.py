"""Answers a prompt, or a file of them, through the pipeline that the overrides describe."""

from __future__ import annotations

import argparse
import contextlib
import hashlib
import itertools
import json
import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from framework.checkpoints import text_record
from framework.cli.answer_file import AnswerFile
from framework.cli.generate_source import GenerationSource
from framework.cli.overrides import parser_with_overrides
from framework.config.components import checked
from framework.config.composition import compose, read_settings, resolve
from framework.config.references import as_config
from framework.config.settings import Count, CountOrZero, DataSettings, Sampling
from framework.data.formats.conversations import Conversation
from framework.data.formats.prompts import read_prompts
from framework.data.sources.records import BadRecord, Record, Unrenderable
from framework.errors import UserError
from framework.launch.run import launch
from framework.runs.folder import Identity, RunFolder
from framework.system.terminal import console, printable
from framework.trainer.callback import Callback

if TYPE_CHECKING:
    from framework.trainer.trainer import Trainer

_PROGRESS_EVERY = 100


@dataclass
class Answer(Callback):
    """Answers the conversations in the file `prompts`, and writes each answer to the pipe `answers` as it ends."""

    max_tokens: Count
    options: dict[str, Any]
    """Further arguments of `Trainer.generate`."""
    prompts: str
    answers: str

    def after_training(self, trainer: Trainer) -> None:
        conversations, answered = json.loads(Path(self.prompts).read_bytes())
        prompts = [self._tokens(trainer, **each) for each in conversations]
        stops, done = trainer.job.stop_tokens, itertools.count(len(answered) + 1)
        with Path(self.answers).open("w", buffering=1) as pipe:

            def keep(number: int, tokens: list[int]) -> bool:
                text = trainer.dataset.text_format.restore(trainer.tokenizer.decode(tokens, skip_special_tokens=True))
                print(json.dumps([number, text, "stop" if tokens[-1] in stops else "length"]), file=pipe)
                if (count := next(done)) % _PROGRESS_EVERY == 0:
                    console().print(f"{count:,} of {len(prompts):,} answers")
                return trainer.interruption() is not None

            trainer.generate(prompts, self.max_tokens, on_answer=keep, skip=set(answered), **self.options)

    def _tokens(self, trainer: Trainer, where: str, messages: list[Any], tools: list[Any] | None) -> list[int]:
        try:
            prompt = trainer.job.renderer.prompt(Conversation(messages, tools=tools))
        except Unrenderable as error:
            raise UserError(f"{where} is refused by the chat template, which cannot render {error}.") from None
        except BadRecord as error:
            raise UserError(f"{where} {error}.") from None
        if len(prompt) >= (longest := trainer.model.max_tokens):
            raise UserError(f"{where} has {len(prompt):,} tokens, and the model takes {longest:,} with the answer.")
        return prompt


def main(arguments: Sequence[str]) -> int:
    options = _parse(arguments)
    given = compose([*options.overrides, "trainer.resume=auto"], options.config_dir)  # as it takes a run's keys
    source = GenerationSource.find(options.model, options.best, resolve(given)["model"]["revision"])
    config = source.config(given)
    if options.system is not None:  # It goes with the prompts, which reach no file.
        config["data"]["system"] = None
    source.check_texts(config["data"])
    data = read_settings(config).data
    source.check_pseudonyms(data.pseudonyms)
    answering, prompts = _answer_callback(options), _prompts(options, data)
    conversations = [
        {"where": record.where, "messages": each.messages, "tools": each.tools} for record, each in prompts
    ]
    of_the_text = {key: config["data"][key] for key in (*text_record.KEYS, "template", "cache_dir")}
    # The other keys were for the file of prompts. The run gets the bundled task, which it never looks at.
    config["data"] = resolve(compose(["data.too_long=truncate"]))["data"] | of_the_text

    def line_of(number: int, text: str, finish_reason: str) -> str:
        if not options.prompts and not options.to:
            return printable(text)
        row = {**prompts[number][0].fields, "generated": text, "finish_reason": finish_reason}
        return json.dumps(row, ensure_ascii=not options.to, default=str)

    if options.to:
        asked = [source.version(), config["model"], config["data"], answering, conversations]
        asked += [record.fields for record, _ in prompts]
        file = AnswerFile(options.to, hashlib.sha256(json.dumps(asked, default=str).encode()).hexdigest())
        with file.filling(len(prompts)):
            _run(config, answering, [conversations, list(file.lines)], lambda n, *rest: file.add(n, line_of(n, *rest)))
        return 0
    lines: dict[int, str] = {}
    try:
        _run(config, answering, [conversations, []], lambda n, *rest: lines.update({n: line_of(n, *rest)}))
    finally:  # Whatever has ended the run, the answers so far are kept.
        for _, line in sorted(lines.items()):
            print(line)
    return 0


def _run(config: dict[str, Any], answering: dict[str, Any], prompts: list[Any], on_answer: Callable[..., None]) -> None:
    """The prompts and the answers go through files that have no name, so nothing of them outlives this process."""

    def receive(descriptor: int) -> None:
        with os.fdopen(descriptor) as pipe:
            for line in pipe:
                if line.endswith("\n"):
                    on_answer(*json.loads(line))

    reading, writing = os.pipe()
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile("w") as file, ThreadPoolExecutor(1) as thread:
        receiving, descriptors = thread.submit(receive, reading), f"/proc/{os.getpid()}/fd"
        try:
            print(json.dumps(prompts), file=file, flush=True)
            paths = {"prompts": f"{descriptors}/{file.fileno()}", "answers": f"{descriptors}/{writing}"}
            callbacks = {"answer": answering | paths}
            with _printing_to_stderr():
                launch(as_config(config | {"callbacks": callbacks}), RunFolder(Path(scratch)), Identity("generate"))
        finally:
            os.close(writing)
            receiving.result()


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    first = argparse.ArgumentParser(add_help=False)
    first.add_argument(
        "model", metavar="MODEL", help="a checkpoint, a run folder for its newest, a model or an adapter, or a Hub id"
    )
    first.add_argument("prompt", nargs="?", metavar="PROMPT", help="unless there is --prompts")
    parser = parser_with_overrides("generate", __doc__, first)
    add = parser.add_argument
    add("--prompts", type=Path, metavar="FILE", help="prompts or conversations, as in training data; or one a line")
    add("--to", type=Path, metavar="FILE", help="a new or unfinished file of JSON lines; default: print them")
    add("--best", action="store_true", help="of a run folder, take the best checkpoint")
    add(
        "--system",
        metavar="TEXT",
        help="a system prompt, for the prompts that have none; default: the run's data.system",
    )
    add("--max-tokens", type=int, default=256, metavar="N", help="of an answer; default: 256")
    add("--temperature", type=float, metavar="X", help="default: 0, which is greedy, or 1 with --top-k or --top-p")
    add("--top-k", type=int, metavar="N", help="draw from the N most likely tokens")
    add("--top-p", type=float, default=1.0, metavar="X", help="draw from the most likely tokens that make up X")
    add("--seed", type=int, default=0, metavar="N", help="of the draws; default: 0")
    add("--batch-size", type=int, default=32, metavar="N", help="the answers under way on one replica; default: 32")
    options = parser.parse_intermixed_args(arguments)
    if options.max_tokens < 1:
        parser.error("--max-tokens must be at least 1")
    if options.prompts and options.prompt is not None:  # It is the first override.
        if "=" not in options.prompt and not options.prompt.startswith("~"):
            parser.error("give a PROMPT or --prompts, and not both")
        options.overrides.insert(0, options.prompt)
    elif not options.prompts and options.prompt is None:
        parser.error("give a PROMPT, or a file of them with --prompts")
    return options


def _answer_callback(options: argparse.Namespace) -> dict[str, Any]:
    draws = options.top_k is not None or options.top_p != 1
    given = vars(options) | {"temperature": float(draws) if options.temperature is None else options.temperature}
    kinds = Sampling.__annotations__ | {"batch_size": Count, "seed": CountOrZero}
    chosen = {key: checked(kind, given[key], f"--{key.replace('_', '-')}") for key, kind in kinds.items()}
    return {"_target_": f"{__name__}.Answer", "max_tokens": options.max_tokens, "options": chosen}


def _prompts(options: argparse.Namespace, data: DataSettings) -> list[tuple[Record, Conversation]]:
    if options.prompts:
        if not (prompts := list(read_prompts(options.prompts, data, options.system))):
            raise UserError(f"{options.prompts} holds no prompts.")
        return prompts
    turns = {"system": options.system, "user": options.prompt}
    messages = [{"role": role, "content": content} for role, content in turns.items() if content is not None]
    return [(Record("The prompt", {"prompt": options.prompt}), Conversation(messages))]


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
