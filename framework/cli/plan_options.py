"""The options of `horseshoe plan`, and the scenario that they describe."""

import argparse
import functools
import math
from collections.abc import Mapping, Sequence
from pathlib import Path

from framework.cli.overrides import parser_with_overrides, picture
from framework.config.composition import compose, read_settings, resolve
from framework.config.settings import Settings
from framework.data.dataset import load_dataset
from framework.data.workload import measure_workload
from framework.errors import UserError
from framework.launch.checks.settings import Checked, check_settings, checked_objective
from framework.layout.placement import Workload
from framework.model.hf.tokenizer import load_tokenizer
from framework.planning.corpus import Corpus
from framework.planning.devices import GPUS
from framework.planning.hardware import CPU, DeviceChoice, Hardware
from framework.planning.scenario import Scenario
from framework.system.terminal import print_warning

_USUAL_LONGEST = 2048


def positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise ValueError(text)
    return float(text)


def count(text: str) -> int:
    positive(text)
    return int(text)


def parse_options(arguments: Sequence[str], description: str | None = None) -> argparse.Namespace:
    parser = parser_with_overrides("plan", description)
    add = parser.add_argument
    add("--suggest", type=count, metavar="N", help="find the best layout on N devices; under ldt, the cloud's")
    add("--to", type=picture, default=Path("plan.png"), metavar="FILE", help="the timeline: .png, .svg or .pdf")

    about = "By default, this machine is measured. link.delay_ms and link.mbit_per_s give the link."
    add = parser.add_argument_group("devices", about).add_argument
    names = [*GPUS, CPU]
    add("--device", type=str.lower, choices=names, metavar="NAME", help=f"{', '.join(GPUS)}, or this machine's {CPU}")
    add("--edge-device", type=str.lower, choices=names, metavar="NAME", help="the same for the edge, if it differs")
    add("--tflops", type=positive, metavar="X", help="the TFLOP/s of a device in a run; sets trainer.peak_tflops")
    add("--edge-tflops", type=positive, metavar="X", help="the same for rank 0, if it differs")
    add("--memory-gb", type=positive, metavar="X", help="a device's memory; with --tflops alone: 80")
    add("--edge-memory-gb", type=positive, metavar="X", help="the same for rank 0, if it differs")
    add("--memory-gb-per-s", type=positive, metavar="X", help="its bandwidth; with --tflops alone: 1000")
    add("--layer-ms", type=positive, metavar="X", help="the host's time for one layer; with --tflops alone: 0")
    add("--node-gpus", type=count, metavar="N", help="the GPUs of one machine; default: 8")
    add("--node-gb-per-s", type=positive, metavar="X", help="bandwidth within a machine; with --tflops alone: 300")
    add("--network-gb-per-s", type=positive, metavar="X", help="bandwidth from a GPU to other machines; default: 40")

    about = "By default, the data is read. --sample-tokens describes it instead."
    add = parser.add_argument_group("data", about).add_argument
    add("--sample-tokens", type=positive, metavar="N", help="the mean length of a sample")
    add("--longest-sample", type=count, metavar="N", help=f"default: data.max_length, or {_USUAL_LONGEST}")
    add("--supervised-share", type=positive, default=0.5, metavar="X", help="share of the tokens; default: 0.5")
    add("--samples", type=count, metavar="N", help="the number of samples, for the length of an epoch")

    options = parser.parse_intermixed_args(arguments)
    if options.supervised_share > 1:
        parser.error("--supervised-share cannot be over 1")
    if (options.samples or options.longest_sample) and not options.sample_tokens:
        parser.error("--samples and --longest-sample describe data that is not read. Give --sample-tokens too")
    if options.longest_sample and options.longest_sample < options.sample_tokens:
        parser.error("--longest-sample cannot be under --sample-tokens")
    if options.tflops:
        options.overrides.append(f"trainer.peak_tflops={options.tflops}")
    return options


def read_scenario(options: argparse.Namespace) -> Scenario:
    @functools.cache
    def settings_with(*overrides: str) -> Settings:
        return read_settings(resolve(compose([*options.overrides, *overrides], options.config_dir)))

    settings = settings_with()
    checked = check_settings(settings)
    if options.edge_device and not checked.schedule.has_link:
        raise UserError("--edge-device needs a schedule with an edge. Choose parallelism=ldt.")
    corpus = (_described_corpus if options.sample_tokens else _read_corpus)(options, settings, checked)
    return Scenario(settings, checked.schedule, checked.model, corpus, _hardware(options), settings_with).with_codec()


def _hardware(options: argparse.Namespace) -> Hardware:
    def given(scale: float, **figures: float | None) -> Mapping[str, float]:
        return {name: value * scale for name, value in figures.items() if value}

    memory = given(1e9, memory_bytes=options.memory_gb, memory_bytes_per_second=options.memory_gb_per_s)
    host = given(1e-3, layer_seconds=options.layer_ms)
    others = DeviceChoice(options.device, {**given(1e12, flops=options.tflops), **memory, **host})
    like = DeviceChoice(options.edge_device, host) if options.edge_device else others
    own = {**given(1e12, flops=options.edge_tflops), **given(1e9, memory_bytes=options.edge_memory_gb)}
    rates = given(1e9, node_rate=options.node_gb_per_s, network_rate=options.network_gb_per_s)
    connections = {**rates, **given(1, node_gpus=options.node_gpus)}
    return Hardware(DeviceChoice(like.name, {**like.figures, **own}), others, connections)


def _described_corpus(options: argparse.Namespace, settings: Settings, checked: Checked) -> Corpus:
    allowed = settings.data.longest(checked.model.architecture.max_sequence_length)
    usual = allowed if settings.data.max_length else min(allowed, _USUAL_LONGEST)
    longest = options.longest_sample or max(usual, math.ceil(options.sample_tokens))
    if longest > allowed:
        print_warning(f"Samples of {longest:,} tokens are too long: data.max_length or the model allows {allowed:,}.")
    return Corpus(Workload(options.sample_tokens, options.supervised_share), longest, options.samples)


def _read_corpus(options: argparse.Namespace, settings: Settings, checked: Checked) -> Corpus:
    model = checked.model
    tokenizer = load_tokenizer(model)
    objective = checked_objective(settings, model)
    dataset = load_dataset(
        settings.data, checked.data, tokenizer, model, as_pairs=objective.takes_pairs, rollouts=objective.rollouts
    )
    corpus = Corpus.of(dataset, measure_workload(dataset, settings, model.param_index))
    if model.path is None and model.architecture.vocab_size > 2 * len(tokenizer):
        print_warning(
            f"model.path=null has no tokenizer, so each of a sample's {corpus.workload.sample_tokens:,.0f} bytes "
            "counts as a token. The model's own tokenizer makes several times fewer tokens. Give --sample-tokens, or "
            "leave out model.path=null, which downloads the tokenizer but no weights."
        )
    return corpus
