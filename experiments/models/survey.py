"""Goes through every causal `model_type` of the installed `transformers` on the general path.

A type trains if its default config is admitted at full size, and a small model of it equals `transformers` in a run.
"""

import argparse
import contextlib
import io
import json
import multiprocessing
import tempfile
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from transformers.models.auto import modeling_auto

from experiments.harness import markdown
from experiments.models import against_transformers
from experiments.models.small_models import default_config, save_small_model
from framework.errors import UserError
from framework.model.hf.families import TRANSFORMERS, family_of
from framework.model.spec.transformers_model import TransformersModel

TEXT = "decoder-only text models"
REFUSED = "is refused"
WRONG = "is admitted, but fails"


class Result(NamedTuple):
    kind: str
    outcome: str
    reason: str = ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", default=list(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    parser.add_argument("--to", type=Path, default=Path("outputs/model_survey"), help="results found here are reused")
    parser.add_argument("--jobs", type=int, default=2)
    options = parser.parse_args()
    options.to.mkdir(parents=True, exist_ok=True)
    files = [options.to / f"{model_type}.json" for model_type in options.types]
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        results = dict(zip(options.types, pool.map(stored_result, files), strict=True))
    print(report(results))


def stored_result(file: Path) -> Result:
    if not file.exists():
        torch.set_num_threads(1)
        transformers.logging.set_verbosity_error()
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            file.write_text(json.dumps(survey(file.stem)))
    return Result(*json.loads(file.read_text()))


def survey(model_type: str) -> Result:
    kind = kind_of(model_type)
    try:
        config = json.loads(default_config(model_type))
    except Exception:
        return Result(kind, REFUSED, "it has no default config to try")
    try:
        facts = family_of(config, TRANSFORMERS).read_architecture().transformers
    except UserError as error:
        return Result(kind, REFUSED, str(error).rstrip("."))
    assert facts is not None
    layout = "single" if facts.obstacle_to_splitting else "ldt"
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder, "model")
        try:
            save_small_model(facts.config, model)
            overrides = f"model.family={TRANSFORMERS}", f"parallelism={layout}", "parallelism.microbatches=2"
            against_transformers.assert_equal(model, against_transformers.train(model, Path(folder, "run"), overrides))
        except Exception as error:
            if isinstance(error, AssertionError) and against_transformers.is_chaotic(model):
                return Result(
                    kind, "cannot be judged", "its random model magnifies rounding errors in `transformers` too"
                )
            return Result(kind, WRONG, f"{type(error).__name__}: {error!s:.300}")
    return Result(kind, *_way(facts))


def kind_of(model_type: str) -> str:
    config_class = transformers.CONFIG_MAPPING[model_type]
    if model_type in modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES or model_type in ("trocr", "whisper"):
        return "decoders of encoder-decoder models"
    if model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES or model_type in ("bert-generation", "xlnet"):
        return "encoders"
    if any(word in name for name in config_class.sub_configs for word in ("text", "vision", "audio")):
        return "multimodal models"
    return TEXT


def _way(facts: TransformersModel) -> tuple[str, str]:
    if facts.obstacle_to_splitting:
        return "trains in one stage", facts.obstacle_to_splitting
    packed = sum(layer.is_packed for layer in facts.layers)
    share = "all" if packed == len(facts.layers) else "some" if packed else "no"
    return "trains", f"{share} layers are packed" + ("" if facts.decodes else "; generates without a cache")


def report(results: dict[str, Result]) -> str:
    counts = []
    for kind in dict.fromkeys([TEXT, *(each.kind for each in results.values())]):
        outcomes = [each.outcome for each in results.values() if each.kind == kind]
        trains = sum(outcome.startswith("trains") for outcome in outcomes)
        counts.append([kind, *map(str, (len(outcomes), trains, outcomes.count(REFUSED), outcomes.count(WRONG)))])
    groups = defaultdict(list)
    for model_type, result in results.items():
        if result.kind == TEXT or result.outcome == WRONG:
            groups[result.outcome, result.reason].append(f"`{model_type}`")
    rows = [[*key, ", ".join(types)] for key, types in sorted(groups.items(), reverse=True)]
    tables = (
        markdown(["Kind", "Types", "Train", "Refused", "Fail"], counts),
        markdown(["It", "Why, or how", "Types"], rows),
    )
    return f"transformers {transformers.__version__}\n\n" + "\n\n".join(tables)


if __name__ == "__main__":
    main()
