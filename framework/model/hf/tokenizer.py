"""Loads the model's tokenizer, or builds a byte-level one for a random model."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Any

from framework.errors import UserError
from framework.model.hf.repository import GENERATION_CONFIG, Repository

if TYPE_CHECKING:
    from framework.model.hf.source import ModelSource

Tokenizer = Any
"""A `transformers` tokenizer with a `tokenizers` backend."""

NAMED_TEMPLATES = "additional_chat_templates"
TEMPLATE_FILES = "chat_template.jinja", "chat_template.json", f"{NAMED_TEMPLATES}/*.jinja"
_FILES = "tokenizer*", "vocab.*", "merges.txt", "*tokens*.json", "*.model", "tekken.json", *TEMPLATE_FILES
_CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def load_tokenizer(source: "ModelSource", *, fetch: bool = True) -> Tokenizer:
    """The model's tokenizer, with `model.new_tokens`."""
    tokenizer = read_tokenizer(source.repositories, fetch=fetch)
    add_tokens(tokenizer, source.new_tokens)
    # Some have tokens that their text model lacks, such as Gemma's for an image. No data may hold those.
    if tokenizer.vocab_size > source.architecture.vocab_size:
        raise UserError(
            f"The tokenizer of {source.name} has {len(tokenizer)} tokens, more than the model's "
            f"vocab_size={source.architecture.vocab_size}."
        )
    return tokenizer


def read_tokenizer(repositories: Sequence[Repository], *, fetch: bool = True) -> Tokenizer:
    """Loads the tokenizer of the first repository that has one. Without repositories, returns the byte-level one."""
    from transformers import AutoTokenizer

    if not repositories:
        return byte_tokenizer()
    for repository in repositories if fetch else ():
        repository.fetch([*_FILES, "processor_config.json", GENERATION_CONFIG])
    if (own := next(filter(has_tokenizer, repositories), None)) is None:
        raise UserError(f"model.path={repositories[0].path} has no tokenizer files. Save the model's tokenizer there.")
    try:
        tokenizer = AutoTokenizer.from_pretrained(own.folder, trust_remote_code=False)
        templates = (
            (each is own and tokenizer.chat_template) or chat_template_in(each.folder) for each in repositories
        )
        tokenizer.chat_template = next(filter(None, templates), None)
    except (OSError, ValueError, KeyError) as error:
        raise UserError(f"The tokenizer of model.path={own.path} does not load: {error}") from None
    return tokenizer


def has_tokenizer(repository: Repository) -> bool:
    return repository.has("tokenizer*") or repository.has("vocab.json")


def is_tokenizer_file(name: str) -> bool:
    return any(map(PurePath(name).match, _FILES))


def chat_template_in(folder: Path) -> str | dict[str, str] | None:
    """The chat template, or the named ones, that a folder has for its processor or else for its tokenizer."""
    from transformers import AutoTokenizer, ProcessorMixin

    if template := ProcessorMixin.get_processor_dict(folder)[0].get("chat_template"):
        return {each["name"]: each["template"] for each in template} if isinstance(template, list) else template
    file = folder / "tokenizer_config.json"
    if not file.exists() or "chat_template" not in file.read_text("utf-8"):
        return None
    return AutoTokenizer.from_pretrained(folder, trust_remote_code=False).chat_template


def add_tokens(tokenizer: Tokenizer, tokens: Sequence[str]) -> None:
    """Adds the tokens that the tokenizer lacks. They are not special tokens, so the data may contain them."""
    from tokenizers import AddedToken

    known = tokenizer.get_vocab() if tokens else {}
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in tokens if token not in known])


def make_special(tokenizer: Tokenizer, ids: Collection[int]) -> None:
    """Marks added tokens as special, so that decoding skips them. A token that ends a turn needs that."""
    from tokenizers import AddedToken

    tokens = tokenizer.convert_ids_to_tokens(sorted(ids))
    tokenizer.add_tokens([AddedToken(token, normalized=False, special=True) for token in tokens], special_tokens=True)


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
    if stops is None:
        return []
    return stops if isinstance(stops, list) else [stops]
