"""Answers a prompt, or a file of them, through the pipeline that the overrides describe."""

import argparse
import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from framework.cli.answer_file import AnswerFile
from framework.cli.answering import Answer, answer_prompts
from framework.cli.generate_source import GenerationSource
from framework.cli.overrides import parser_with_overrides
from framework.config.components import checked
from framework.config.composition import compose, read_settings, resolve
from framework.config.settings import Count, CountOrZero, DataSettings, Sampling
from framework.data.formats.conversations import Conversation
from framework.data.formats.prompts import read_prompts
from framework.data.sources.records import Record
from framework.errors import UserError
from framework.system.terminal import printable


def main(arguments: Sequence[str]) -> int:
    options = _parse(arguments)
    given = compose([*options.overrides, "trainer.resume=auto"], options.config_dir)  # as it takes a run's keys
    source = GenerationSource.find(
        options.model, options.best, resolve(given)["model"]["revision"], has_cloud=given.link.site == "edge"
    )
    config = source.config(given)
    if options.system is not None:  # It goes with the prompts, which reach no file.
        config["data"]["system"] = None
    source.check_texts(config["data"])
    data = read_settings(config).data
    source.check_pseudonyms(data.pseudonyms)
    sampling = _sampling_options(options)
    prompts = _prompts(options, data)

    def line_of(answer: Answer) -> str:
        if not options.prompts and not options.to:
            return printable(answer.text)
        record, _ = prompts[answer.number]
        row = {**record.fields, "generated": answer.text, "finish_reason": answer.finish_reason}
        return json.dumps(row, ensure_ascii=not options.to, default=str)

    if options.to:
        asked = [source.version(), config["model"], config["data"], sampling]
        asked += [(record.fields, each.messages, each.tools) for record, each in prompts]
        file = AnswerFile(options.to, hashlib.sha256(json.dumps(asked, default=str).encode()).hexdigest())
        with file.filling(len(prompts)):
            answer_prompts(config, prompts, file.lines, sampling, lambda each: file.add(each.number, line_of(each)))
        return 0
    lines: dict[int, str] = {}
    try:
        answer_prompts(config, prompts, (), sampling, lambda each: lines.update({each.number: line_of(each)}))
    finally:  # Whatever has ended the command, the answers so far are kept.
        for _, line in sorted(lines.items()):
            print(line)
    return 0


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


def _sampling_options(options: argparse.Namespace) -> dict[str, Any]:
    draws = options.top_k is not None or options.top_p != 1
    given = vars(options)
    if options.temperature is None:
        given = given | {"temperature": 1.0 if draws else 0.0}
    kinds = Sampling.__annotations__ | {"batch_size": Count, "seed": CountOrZero}
    chosen = {key: checked(kind, given[key], f"--{key.replace('_', '-')}") for key, kind in kinds.items()}
    return {"max_tokens": options.max_tokens, **chosen}


def _prompts(options: argparse.Namespace, data: DataSettings) -> list[tuple[Record, Conversation]]:
    if options.prompts:
        if not (prompts := list(read_prompts(options.prompts, data, options.system))):
            raise UserError(f"{options.prompts} holds no prompts.")
        return prompts
    turns = {"system": options.system, "user": options.prompt}
    messages = [{"role": role, "content": content} for role, content in turns.items() if content is not None]
    return [(Record("The prompt", {"prompt": options.prompt}), Conversation(messages))]
