"""The public interface for a training loop of one's own."""

import atexit
import contextlib
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import numpy as np
from omegaconf import DictConfig

from framework.config.components import checked
from framework.config.settings import Count, CountOrZero, DType, Positive, Sampling
from framework.data.formats.examples import to_example, to_prompt
from framework.data.samples import Answer, Sample
from framework.data.sources.records import BadRecord, Dropped, Unrenderable
from framework.errors import UserError
from framework.launch.client.arguments import (
    check_objective,
    checked_messages,
    checked_metrics,
    checked_samples,
    checked_tokens,
)
from framework.launch.client.session import Session
from framework.model.hf.tokenizer import Tokenizer
from framework.objectives import Objective
from framework.optim.clipping import AdaptiveGradClipInfo

Messages = Sequence[Mapping[str, Any]]
Samples = Iterable[Sample | Sequence[Sample]]


class TrainingClient:
    """Starts the ranks of `config`, with `folder` as the run folder, and lets your own loop drive them.

    It reads no dataset. A mistake in a call raises `UserError`, and leaves the client usable.
    """

    def __init__(self, config: DictConfig, folder: str | Path) -> None:
        self.folder = Path(folder).resolve()
        self._session = Session(config, self.folder)
        self._job = self._session.job
        self._model = self._job.ranks.source.architecture
        atexit.register(self._close_at_exit)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None) -> None:
        atexit.unregister(self._close_at_exit)
        self._session.close(has_raised=kind is not None)

    def close(self) -> None:
        """Ends the run. Its callbacks then do what they do after training: by default they save, export and report."""
        self.__exit__(None, None, None)

    def _close_at_exit(self) -> None:
        self._session.close(has_raised=hasattr(sys, "last_value"))  # Python keeps an exception that nobody has caught.

    @property
    def step(self) -> int:
        """The number of optimizer steps taken, those before a resume included."""
        return self._session.step

    @property
    def stop_reason(self) -> str | None:
        """Why a callback or the clipping policy has stopped the training, if one has. Asking fires the callbacks."""
        if self._session.is_open:
            self._session.call("end_step")
        return self._session.stop_reason

    @property
    def tokenizer(self) -> Tokenizer:
        return self._job.tokenizer

    def prompt(self, messages: str | Messages, tools: Sequence[Any] | None = None) -> list[int]:
        """The token ids after which the model answers. A text is the one message of a user."""
        values = {"prompt": messages} if isinstance(messages, str) else {"messages": checked_messages(messages)}
        if not isinstance(messages, str) and messages[-1].get("role") == "assistant":
            raise UserError("These messages end with an answer. Leave it out, or add its tokens to the prompt's.")
        with _rendering():
            return self._job.renderer.prompt(to_prompt(values | {"tools": tools}, None))

    def to_samples(self, messages: Messages, tools: Sequence[Any] | None = None) -> list[Sample]:
        """The samples that teach a conversation's assistant turns. It is one, unless the template rewrites turns."""
        renderer = self._job.renderer
        with _rendering():
            example = to_example({"messages": checked_messages(messages), "tools": tools}, self._job.text_format.system)
            return renderer.encode([renderer.render(example)])

    def decode(self, tokens: Sequence[int]) -> str:
        """The text of token ids, without special tokens, and with any pseudonyms undone."""
        ids = checked_tokens(tokens, self._model, "tokens").tolist() if np.size(tokens) else []
        return self._job.text_format.restore(self.tokenizer.decode(ids, skip_special_tokens=True))

    def sample(
        self,
        prompts: Iterable[Sequence[int]],
        max_tokens: int,
        temperature: float = 1.0,
        *,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int | None = None,
        batch_size: int = 256,
    ) -> list[Answer]:
        """Answers each prompt once. Without a `seed`, the draws follow from the run's, the step and the call."""
        tokens = [checked_tokens(each, self._model, f"prompts[{n}]").tolist() for n, each in enumerate(prompts)]
        options = checked(Sampling, {"temperature": temperature, "top_k": top_k or None, "top_p": top_p}, "")._asdict()
        options["batch_size"] = checked(Count, batch_size, "batch_size")
        seed = checked(CountOrZero | None, int(seed) if isinstance(seed, np.integer) else seed, "seed")
        return self._session.call("sample", tokens, checked(Count, max_tokens, "max_tokens"), seed, options)

    def forward_backward(self, samples: Samples, objective: Objective | None = None) -> dict[str, float]:
        """Adds these samples to the step's gradient. Returns their `loss`, and the objective's other metrics."""
        groups = checked_samples(samples, self._model, with_fields=True)
        check_objective(self._job.objective if objective is None else objective, groups)
        return self._session.call("forward_backward", groups, objective)

    def optim_step(self) -> AdaptiveGradClipInfo:
        """Clips the gradient and updates the weights."""
        return self._session.call("optim_step")

    def log_probs(self, samples: Samples, temperature: float = 1.0, reference: bool = False) -> list[list[float]]:
        """For each sample, those of its supervised tokens. With `reference`, under the starting model."""
        groups = checked_samples(samples, self._model, with_fields=False)
        arrays = self._session.call("log_probs", groups, checked(Positive, temperature, "temperature"), bool(reference))
        return [each.tolist() for each in arrays]

    def log(self, metrics: Mapping[str, float]) -> None:
        """Adds to the metrics of the latest step, for metrics.jsonl, W&B and the report."""
        self._session.call("log", checked_metrics(metrics))

    def save(self) -> Path:
        """Writes a checkpoint of this step, and returns its folder."""
        return self._session.call("save")

    def load(self, step: int) -> None:
        """Takes the weights and the optimizer's state back to a checkpoint of this run. The steps count on."""
        self._session.call("load", checked(CountOrZero, step, "step"))

    def export(self, folder: str | Path, adapter: bool = False, dtype: str = "float32") -> None:
        """Writes a folder that `transformers` loads or, with `adapter`, one that `peft` loads."""
        source = self._job.ranks.source
        if source.family is None:
            raise UserError("This model cannot be exported, since no Hugging Face family has its architecture.")
        if adapter and not source.param_index.has_adapters:
            raise UserError("This run has no adapters to export. Leave out adapter=True, or choose peft=lora.")
        self._session.call("export", Path(folder).absolute(), bool(adapter), checked(DType, dtype, "dtype"))


@contextlib.contextmanager
def _rendering() -> Iterator[None]:
    try:
        yield
    except BadRecord as error:
        raise UserError(f"The conversation {error}.") from None
    except Dropped as reason:
        raise UserError(f"The conversation has {reason}.") from None
    except Unrenderable as part:
        raise UserError(f"The chat template cannot render {part}.") from None
