"""An export's files other than the weights. Each is the base model's own, with only what training has changed.

`save_pretrained` would write them in the form of the installed `transformers`, which older readers do not load.
"""

import contextlib
import json
from collections.abc import Collection, Mapping
from pathlib import PurePath
from typing import Any

from framework.errors import UserError
from framework.model.hf.multimodal import LanguageModelOf
from framework.model.hf.repository import ADAPTER_CONFIG, CONFIG, GENERATION_CONFIG, TEXT_RECORD, Repository
from framework.model.hf.source import ModelSource
from framework.model.hf.tokenizer import (
    NAMED_TEMPLATES,
    TEMPLATE_FILES,
    Tokenizer,
    has_tokenizer,
    is_tokenizer_file,
    make_special,
)

Files = dict[str, bytes]
"""Contents by path within the folder."""

_TOKENIZER = "tokenizer.json"
_TOKENIZER_CONFIG = "tokenizer_config.json"
_TEMPLATE = "chat_template.jinja"
_WEIGHT_SUFFIXES = "safetensors bin pt pth ckpt h5 msgpack onnx onnx_data gguf tflite ot npz nemo tar zip index.json"
_NOT_CARRIED = [*(f"*.{suffix}" for suffix in _WEIGHT_SUFFIXES.split()), ".*", ADAPTER_CONFIG, TEXT_RECORD]
_LARGEST_BYTES = 100 * 10**6


def describe(source: ModelSource, tokenizer: Tokenizer, has_own_template: bool, learned_stops: list[int]) -> Files:
    """Returns an export's files other than the weights.

    `learned_stops` are the tokens that end a turn in the training data. The first is the one that ends a plain answer.
    """
    make_special(tokenizer, set(source.adaptation.added_ids).intersection(learned_stops))
    files = _base_files(source) if source.repository else _new_files(source, tokenizer)
    if source.repository:
        files[CONFIG] = json_bytes(source.config, files.get(CONFIG))  # An override may have removed a key.
    _add_tokens(files, tokenizer, source.adaptation.added_ids)
    if not has_own_template or not (_TEMPLATE in files or _read(files, _TOKENIZER_CONFIG).get("chat_template")):
        _set_template(files, tokenizer.chat_template)
    if new := [token for token in dict.fromkeys(learned_stops) if token not in source.stop_tokens]:
        _add_stops(files, source, new)
        # Converters and servers take the tokenizer's EOS. A template that writes it would change with it.
        if learned_stops[0] in new and "eos_token" not in str(tokenizer.chat_template):
            _set_eos(files, tokenizer.convert_ids_to_tokens(learned_stops[0]))
    return files


def json_bytes(content: Mapping[str, Any], original: bytes | None = None) -> bytes:
    """Encodes a JSON file. If the `original` file has this content already, it is kept byte for byte."""
    if original is not None and json.loads(original) == content:
        return original
    return json.dumps(content, indent=2, ensure_ascii=False).encode() + b"\n"


def files_of_adapter(files: Mapping[str, bytes]) -> Files:
    """Selects the files that belong beside an adapter: the tokenizer, the generation config and our own record."""
    return {name: files[name] for name in files if is_tokenizer_file(name) or name in (GENERATION_CONFIG, TEXT_RECORD)}


def _base_files(source: ModelSource) -> Files:
    assert source.repository is not None
    files = _files_of(source.repository)
    if source.adapter:
        if has_tokenizer(source.adapter.repository):
            files = {name: content for name, content in files.items() if not is_tokenizer_file(name)}
        files |= files_of_adapter(_files_of(source.adapter.repository))
    if isinstance(source.family, LanguageModelOf):  # The export has no use for images.
        files = {name: content for name, content in files.items() if "processor" not in name}
    return files


def _files_of(repository: Repository) -> Files:
    with contextlib.suppress(UserError):  # Offline, those that are in the cache will do.
        repository.fetch(["*"], ignore=[*_NOT_CARRIED, "*/*"])
    found = sorted([*repository.folder.iterdir(), *repository.folder.glob(f"{NAMED_TEMPLATES}/*.jinja")])
    return {
        file.relative_to(repository.folder).as_posix(): file.read_bytes()
        for file in found
        if file.is_file() and not any(map(file.match, _NOT_CARRIED)) and file.stat().st_size <= _LARGEST_BYTES
    }


def _new_files(source: ModelSource, tokenizer: Tokenizer) -> Files:
    """Creates the files of a random model. Every version of `transformers` knows this tokenizer class."""
    files = {_TOKENIZER: tokenizer.backend_tokenizer.to_str(pretty=True).encode()}
    ids = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    _update(files, _TOKENIZER_CONFIG, {"tokenizer_class": "PreTrainedTokenizerFast", **tokenizer.special_tokens_map})
    _update(files, GENERATION_CONFIG, ids)
    _update(files, CONFIG, ids | dict(source.config))
    return files


def _add_tokens(files: Files, tokenizer: Tokenizer, ids: Collection[int]) -> None:
    if not ids:
        return
    added = {each["id"]: each for each in json.loads(tokenizer.backend_tokenizer.to_str())["added_tokens"]}
    new = {token: added[token] for token in sorted(ids)}
    if _TOKENIZER in files:
        others = [each for each in _read(files, _TOKENIZER)["added_tokens"] if each["id"] not in new]
        _update(files, _TOKENIZER, {"added_tokens": [*others, *new.values()]})
    if "added_tokens.json" in files:
        _update(files, "added_tokens.json", {each["content"]: token for token, each in new.items()})
    listed = _read(files, _TOKENIZER_CONFIG).get("added_tokens_decoder")
    if listed is not None or _TOKENIZER not in files:
        more = {str(token): {key: each[key] for key in each if key != "id"} for token, each in added.items()}
        _update(files, _TOKENIZER_CONFIG, {"added_tokens_decoder": more | (listed or {})})


def _set_template(files: Files, template: str | Mapping[str, str]) -> None:
    """Replaces all of the base model's chat templates, in the places where it has them."""
    named = {"default": template} if isinstance(template, str) else template
    is_inline = "chat_template" in _read(files, _TOKENIZER_CONFIG)
    had_file = _TEMPLATE in files
    for name in [name for name in files if any(map(PurePath(name).match, TEMPLATE_FILES))]:
        del files[name]
    if is_inline:
        listed = [{"name": name, "template": text} for name, text in named.items()]
        _update(files, _TOKENIZER_CONFIG, {"chat_template": template if isinstance(template, str) else listed})
    if had_file or not is_inline:
        for name, text in named.items():
            files[_TEMPLATE if name == "default" else f"{NAMED_TEMPLATES}/{name}.jinja"] = text.encode()


def _add_stops(files: Files, source: ModelSource, new: list[int]) -> None:
    if GENERATION_CONFIG not in files:
        config = _read(files, CONFIG)
        _update(files, GENERATION_CONFIG, {key: value for key, value in config.items() if key.endswith("_token_id")})
    for name in GENERATION_CONFIG, CONFIG:
        _update(files, name, {"eos_token_id": [*source.stop_tokens, *new]})


def _set_eos(files: Files, token: str) -> None:
    for name in _TOKENIZER_CONFIG, *(files.keys() & {"special_tokens_map.json"}):
        old = _read(files, name).get("eos_token")
        _update(files, name, {"eos_token": old | {"content": token} if isinstance(old, dict) else token})


def _read(files: Files, name: str) -> dict[str, Any]:
    return json.loads(files.get(name, b"{}"))


def _update(files: Files, name: str, changes: Mapping[str, Any]) -> None:
    files[name] = json_bytes(_read(files, name) | dict(changes), files.get(name))
