"""Measures how much of a run's text a cloud could read. It runs locally, and sends nothing anywhere."""

import argparse
import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from framework.audit.texts import GroundTruth, microbatches, practice_samples
from framework.cli.overrides import parser_with_overrides, picture
from framework.config.components import build
from framework.config.composition import compose, read_settings, resolve
from framework.config.settings import NoPeft
from framework.data.dataset import load_dataset
from framework.data.samples import IGNORED
from framework.data.store.batches import epoch_order
from framework.errors import UserError
from framework.launch.checks.settings import check_settings, checked_weight_files
from framework.layout.balance import place
from framework.model.hf.tokenizer import Tokenizer, load_tokenizer
from framework.reports.outputs import SIGNATURE, check_output, write_output
from framework.reports.tables import table
from framework.system.terminal import console, print_warning, printable

COLUMNS = {
    "probe": "text, by a learned probe",
    "lookup": "text, by the nearest embedding",
    "prediction": "answers, from the cloud's output",
    "gradient": "answers, from the gradient",
}
_EXAMPLE_TOKENS = 60


def main(arguments: Sequence[str]) -> int:
    options = _parse(arguments)
    say = console().print
    config = resolve(compose(options.overrides, options.config_dir))
    settings = replace(read_settings(config), peft=NoPeft())  # Adapters start by adding nothing.
    checked = check_settings(settings)
    model = checked.model
    topology = checked.schedule.topology
    total = model.architecture.num_layers
    if not topology.has_link:
        raise UserError("This run has no link, so nothing leaves the machine. Choose parallelism=ldt or +exp=ldt_sft.")
    if model.architecture.stream_size != model.architecture.hidden_size:
        raise UserError("The audit's attacks need hidden states as wide as the embedding, and this model's are not.")
    if too_deep := [depth for depth in options.depths or () if not 0 <= depth < total]:
        raise UserError(f"--depths {too_deep[0]} must be from 0 to {total - 1}, for a model of {total} layers.")
    figures = options.to.with_name(f"{options.to.name}.json")
    for file in options.to, figures:
        check_output(file)
    tokenizer = load_tokenizer(model)
    dataset = load_dataset(settings.data, checked.data, tokenizer, model)
    if options.steps and "val" not in dataset.splits:
        raise UserError(f"--steps {options.steps} needs validation data. Set data.val_path or data.val_fraction.")
    samples = dataset.splits["train"]
    layers = place(model.param_index, topology, settings.parallelism, dataset.workload).layers
    data = microbatches([samples[number] for number in epoch_order(len(samples), settings.seed, 0)[: options.samples]])
    practice = microbatches(practice_samples(tokenizer, options.practice_tokens, _read_text(options.practice_text)))
    own = layers[0], layers[-1]
    truth = GroundTruth.of(data)
    depths = [0, total // 8, total // 4] if options.depths is None else options.depths
    cuts = sorted({own, *((depth, min(depth, total - 1 - depth)) for depth in depths)})

    import torch

    from framework.audit.attacks import attack
    from framework.audit.link_simulator import LinkSimulator, single_rank_group
    from framework.cli.audit_secrets import SecretAudit
    from framework.link.codecs import Codec, is_auto
    from framework.link.noise import Noise
    from framework.model.hf.weights import InitialWeights
    from framework.reports.leakage import draw_leakage

    on_gpu = settings.trainer.device != "cpu" and torch.cuda.is_available()
    simulator = LinkSimulator(
        model.param_index,
        InitialWeights(model, checked_weight_files(model), settings.seed),
        build(Codec, settings.link.codec, "link.codec"),
        Noise(settings.link.noise, samples.fingerprint()),
        torch.device("cuda" if on_gpu else "cpu"),
    )
    say(printable(f"Model  {model.name}"))
    if is_auto(settings):
        say("Codec  none, the most exact that auto may choose. Name another to audit it.")
    say(f"Text   {truth.counted.sum():,} tokens, without the prefix that all samples share")
    enough = 16 * model.architecture.stream_size
    if options.practice_tokens < enough:
        print_warning(f"The probes will understate the leakage. Give --practice-tokens {enough} or more.")
    secrets = None
    if options.secrets:
        planted = SecretAudit.of(settings, checked, tokenizer, dataset, options.secrets, options.steps, options.samples)
        secrets = planted.measure(config, simulator, practice, own, options.steps)
    guesses = {}
    with single_rank_group():
        for cut in cuts:
            say(f"Attacking an edge with {cut[0]} first and {cut[1]} last layers", style="dim")
            guesses[cut] = attack(simulator, data, practice, *cut)

    scorers = dict.fromkeys(("probe", "lookup"), truth.text_accuracy)
    scorers |= dict.fromkeys(("prediction", "gradient"), truth.answer_accuracy)
    shares = {cut: {name: score(found[name]) for name, score in scorers.items()} for cut, found in guesses.items()}
    control = {name: score(None) for name, score in scorers.items()}
    rows = {f"{cut[0]} + {cut[1]}{' (this run)' if cut == own else ''}": shares[cut] for cut in cuts}
    rows["control: most frequent"] = control
    say("\nShare of tokens recovered")
    cells = [[label, *(f"{share:.1%}" for share in row.values())] for label, row in rows.items()]
    say(table(["edge's layers", *COLUMNS.values()], cells))
    as_inputs = {cut: truth.answer_accuracy(np.roll(found["probe"], -1)) for cut, found in guesses.items()}
    say(f"\nThe answers are part of the text: at this run's cuts, the probe reads {as_inputs[own]:.1%} of them.")
    _show_example(tokenizer, truth, guesses[own])
    if secrets:
        planted.show(secrets, options.steps)
    say("\nThis is a lower bound. These attacks are simple, and see each sample once; a better one recovers more.")

    results = [
        {"first_layers": cut[0], "last_layers": cut[1], **shares[cut], "probe_of_answers": as_inputs[cut]}
        for cut in cuts
    ]
    draw_leakage(shares, control, COLUMNS, options.to)
    content = {"cuts": results, "control": control, "secrets": secrets, "creator": SIGNATURE}
    write_output(figures, json.dumps(content, indent=2).encode() + b"\n")
    say(printable(f"Plot   {options.to}, with its figures in {figures}"))
    return 0


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = parser_with_overrides("audit", __doc__)
    parser.add_argument(
        "--to", type=picture, default=Path("audit.png"), metavar="FILE", help="the plot: .png, .svg or .pdf"
    )
    parser.add_argument(
        "--depths",
        type=lambda text: [int(depth) for depth in text.split(",") if depth],
        metavar="N,N",
        help="layers at either end of the edge, to try beside the run's own; default: 0, an eighth and a quarter",
    )
    parser.add_argument(
        "--samples", type=int, default=24, metavar="N", help="to attack, and for the validation loss; default: 24"
    )
    parser.add_argument("--practice-text", type=Path, metavar="FILE", help="public text for the attacker to learn from")
    parser.add_argument("--practice-tokens", type=int, default=24576, metavar="N", help="default: 24576")
    parser.add_argument("--secrets", type=int, default=25, metavar="N", help="to plant, of each kind; default: 25")
    parser.add_argument(
        "--steps",
        type=int,
        default=0,
        metavar="N",
        help="also train N steps with and without pseudonyms, with both sites on this machine; default: 0",
    )
    options = parser.parse_intermixed_args(arguments)
    if options.samples < 1 or options.practice_tokens < 1:
        parser.error("--samples and --practice-tokens must be at least 1")
    if min(options.secrets, options.steps) < 0 or (options.steps and not options.secrets):
        parser.error("--secrets and --steps cannot be negative, and --steps needs secrets")
    return options


def _read_text(file: Path | None) -> str | None:
    try:
        return file.read_text("utf-8-sig") if file else None
    except (OSError, ValueError) as error:
        raise UserError(f"--practice-text {file} cannot be read as UTF-8 text: {error}") from None


def _show_example(tokenizer: Tokenizer, truth: GroundTruth, guesses: dict[str, np.ndarray]) -> None:
    answered = truth.targets[truth.example] != IGNORED
    lines = {
        "The text": truth.tokens[truth.example],
        "by the probe": guesses["probe"][truth.example],
        "Its answer": truth.targets[truth.example][answered],
        "from the output": guesses["prediction"][truth.example][answered],
        "from the gradient": guesses["gradient"][truth.example][answered],
    }
    console().print("\nAn example, at this run's cuts")
    for heading, tokens in lines.items():
        text = " ".join(tokenizer.decode(tokens[:_EXAMPLE_TOKENS].tolist()).split())
        console().print(printable(f"{heading:>17}  {text}"))
