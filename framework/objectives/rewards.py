"""Scores the model's answers: by the user's functions, or by comparing them with the data's."""

import contextlib
import copy
import math
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from framework.config.components import imported
from framework.errors import UserError
from framework.runs.scoring import SCORE, Comparison


class Rewards:
    """Calls reward functions as TRL does, but with the answers to one prompt at a time, so that a fault has a line."""

    def __init__(self, paths: Sequence[str], weights: Sequence[float] | None, pattern: str | None) -> None:
        self._comparison = Comparison(pattern)
        self._functions: dict[str, Callable] = {}
        for path in paths:
            name = path.rpartition(".")[2]
            if name in self._functions:
                raise ValueError(f"reward_funcs has two functions with the name {name}.")
            self._functions[name] = imported(path, "objective.reward_funcs")
            if not callable(self._functions[name]):
                raise ValueError(f"reward_funcs has {path}, which is not a function.")
        names = list(self._functions) or [SCORE]
        if weights is not None and len(weights) != len(names):
            raise ValueError(f"reward_weights={list(weights)} must have one number for each of {', '.join(names)}.")
        self.weights = dict(zip(names, weights or [1.0] * len(names), strict=True))

    def of(
        self,
        where: str,
        prompt: str | list[dict[str, Any]],
        expected: str | None,
        columns: Mapping[str, Any],
        texts: Sequence[str],
        token_ids: Sequence[list[int]],
    ) -> dict[str, list[float]]:
        """Each function's reward for each answer to the prompt of the record at `where`."""
        if not self._functions:
            return {SCORE: [self._comparison.scores((expected or "").strip(), each.strip())[SCORE] for each in texts]}
        completions = texts if isinstance(prompt, str) else [[{"role": "assistant", "content": text}] for text in texts]
        arguments = {name: [value] * len(texts) for name, value in {**columns, "prompts": prompt}.items()}
        arguments |= {"completions": list(completions), "completion_ids": list(token_ids)}
        return {name: _checked_call(name, function, arguments, where) for name, function in self._functions.items()}


def _checked_call(name: str, function: Callable, arguments: dict[str, list], where: str) -> list[float]:
    count = len(arguments["prompts"])
    try:
        returned = function(**copy.deepcopy(arguments))
    except Exception as error:  # It is the user's code.
        *_, (frame, line) = traceback.walk_tb(error.__traceback__)
        raise UserError(
            f"The reward function {name} raised {type(error).__name__} for {where}: {error} "
            f"({frame.f_code.co_filename}:{line})"
        ) from None
    with contextlib.suppress(TypeError, ValueError):
        rewards = [math.nan if isinstance(each, str) else float(each) for each in returned]
        if len(rewards) == count and all(map(math.isfinite, rewards)):
            return rewards
    raise UserError(
        f"The reward function {name} must return {count} numbers, but for {where} it gave {returned!r:.80}."
    )
