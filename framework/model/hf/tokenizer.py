"""Loads the model's tokenizer, or builds a byte-level one for a random model."""

from collections.abc import Mapping
from typing import Any

from framework.errors import UserError
from framework.model.hf.source import ModelSource

Tokenizer = Any
"""A `transformers` tokenizer with a `tokenizers` backend."""

_CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def load_tokenizer(source: ModelSource, *, fetch: bool = True) -> Tokenizer:
    from transformers import AutoTokenizer

    if fetch:
        source.fetch_tokenizer()
    folder = source.folder
    if folder is not None and not any(folder.glob("tokenizer*")):
        raise UserError(f"model.path={source.path} has no tokenizer files. Save the model's tokenizer there.")
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False) if folder else byte_tokenizer()
    except (OSError, ValueError) as error:
        raise UserError(f"The tokenizer of model.path={source.path} does not load: {error}") from None
    if len(tokenizer) > source.architecture.vocab_size:
        raise UserError(
            f"The tokenizer of {source.name} has {len(tokenizer)} tokens, more than the model's "
            f"vocab_size={source.architecture.vocab_size}."
        )
    return tokenizer


def byte_tokenizer() -> Tokenizer:
    """Builds a tokenizer with one token per byte and the ChatML chat template."""
    import tokenizers
    from transformers import PreTrainedTokenizerFast

    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({byte: i for i, byte in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<|im_start|>",
        eos_token="<|im_end|>",
        pad_token="<|im_end|>",
        chat_template=_CHATML,
    )


def stop_tokens(generation_config: Mapping[str, Any]) -> list[int]:
    stops = generation_config.get("eos_token_id")
    return [] if stops is None else stops if isinstance(stops, list) else [stops]
