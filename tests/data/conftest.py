import functools
import itertools
import json
from dataclasses import replace
from types import SimpleNamespace

import pytest

from framework.config.composition import compose, read_settings, resolve
from framework.data.dataset import load_dataset
from framework.data.sources.files import find_sources
from framework.model.hf.tokenizer import byte_tokenizer


@functools.cache
def defaults():
    return read_settings(resolve(compose())).data


@pytest.fixture
def load(tmp_path):
    """Loads records, a file's text or its bytes; or, with `path=`, files that are already there."""

    def run(content=None, name="data.jsonl", tokenizer=None, as_pairs=False, limit=100_000, stops=(), **settings):
        if isinstance(content, list):
            content = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in content)
        if content is not None:
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        settings = {"path": str(tmp_path / name), "cache_dir": str(tmp_path / ".cache")} | settings
        chosen = replace(
            defaults(), **settings | {"columns": replace(defaults().columns, **settings.get("columns", {}))}
        )
        run.tokenizer = tokenizer or byte_tokenizer()
        model = SimpleNamespace(architecture=SimpleNamespace(max_sequence_length=limit), stop_tokens=stops)
        run.dataset = load_dataset(chosen, find_sources(chosen), run.tokenizer, model, as_pairs=as_pairs)
        return [show(sample, run.tokenizer) for sample in run.dataset.splits["train"]]

    return run


def show(sample, tokenizer):
    """The sample's text, with ⟦ and ⟧ around what is supervised."""
    runs = itertools.groupby(zip(sample.tokens, sample.mask, strict=True), key=lambda pair: pair[1])
    texts = ((supervised, tokenizer.decode([int(token) for token, _ in run])) for supervised, run in runs)
    return "".join(f"⟦{text}⟧" if supervised else text for supervised, text in texts)
