"""The chat templates of real models, which TRL ships with its package, on a byte-level tokenizer.

Most have a twin, NAME_training, whose `{% generation %}` blocks mark what TRL trains on. That is the oracle.
"""

import importlib.util
import re
from pathlib import Path

from transformers.utils.chat_template_utils import render_jinja_template

from framework.model.hf.tokenizer import byte_tokenizer

FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
NAMES = sorted(file.stem for file in FOLDER.glob("*.jinja") if not file.stem.endswith("_training"))
_MARKER = re.compile(r"<[|｜][\w▁]+[|｜]?>|<[\w▁]+[|｜]>|<(?:start|end)_of_\w+>|</?s>|</assistant>|\[/?[A-Z_]{4,}\]")  # noqa: RUF001


def source(name):
    return (FOLDER / f"{name}.jinja").read_text()


def has_twin(name):
    return (FOLDER / f"{name}_training.jinja").exists()


def tokenizer_of(name):
    """Whatever looks like a special token in the template is one."""
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"bos_token": "<|bos|>", "eos_token": "<|eos|>"})
    roles = [f"<|{role}|>" for role in ("system", "user", "assistant")]  # Some templates put these together.
    tokenizer.add_tokens(sorted({*_MARKER.findall(source(name)), *roles}), special_tokens=True)
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.chat_template, tokenizer.name_or_path = source(name), name
    return tokenizer


def rendered(template, tokenizer, messages, tools, **options):
    """The text and the marked spans. Content is given as parts if the template shows it only so."""
    as_parts = [each | {"content": [{"type": "text", "text": each["content"]}]} for each in messages]
    options |= {
        "chat_template": template,
        "return_assistant_tokens_mask": "generation %}" in template.replace("-%", "%"),
    }
    takes_text = "idefics" not in tokenizer.name_or_path and not tokenizer.name_or_path.startswith(("llava", "smolvlm"))
    (text,), spans = render_jinja_template(
        [messages if takes_text else as_parts], tools, **options, **tokenizer.special_tokens_map
    )
    return text, spans[0] if spans else []


def prompt(tokenizer, messages, tools):
    return rendered(tokenizer.chat_template, tokenizer, messages, tools, add_generation_prompt=True)[0]


def marked_by_trl(tokenizer, messages, tools=None):
    """What the twin marks of the last turn. The message before it must end in ¶."""
    text, spans = rendered(source(f"{tokenizer.name_or_path}_training"), tokenizer, messages, tools)
    return "".join(text[start:end] for start, end in spans if start > text.rindex("¶"))


def stops_of(tokenizer):
    """The last special token that TRL trains on stands in for the model's generation config."""
    if not has_twin(tokenizer.name_or_path):
        return ()
    marked = marked_by_trl(tokenizer, [{"role": "user", "content": "¶"}, {"role": "assistant", "content": "A"}])
    return tuple(tokenizer.convert_tokens_to_ids(_MARKER.findall(marked)[-1:]))
