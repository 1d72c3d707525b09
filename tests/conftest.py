import collections
import contextlib
import gc
import itertools
import json
import math
import os
import random
import shutil
import subprocess
import sys
import tempfile
import uuid
from pathlib import Path

import pytest
import torch

# Before any library reads them. No test may go online with W&B, or touch the user's sample cache and keys.
_cache = tempfile.TemporaryDirectory(prefix="horseshoe-tests-")
os.environ |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "XDG_CACHE_HOME": _cache.name}
os.environ["XDG_CONFIG_HOME"] = f"{_cache.name}/config"
os.environ.setdefault("HF_HOME", os.path.expanduser("~/.cache/huggingface"))  # noqa: PTH111

os.environ["OMP_NUM_THREADS"] = "1"  # For models this small, threads only get in each other's way.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # The tests start a hundred interpreters.

import framework  # noqa: E402
from experiments.faults.disks import small_disk  # noqa: E402
from framework.cli import main  # noqa: E402
from framework.model.ops.nf4 import import_bitsandbytes  # noqa: E402
from framework.runs.folder import RunFolder  # noqa: E402
from tests import oracle, simulated_cuda  # noqa: E402

gc.set_threshold(200_000)  # as the command line does
torch.set_num_threads(1)
with contextlib.suppress(ImportError):  # The tests of a GPU do without it.
    import_bitsandbytes()  # before `peft` does, with which it would download code


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also run the slow tests, and every case of the sampled ones")
    parser.addoption("--rotate", type=int, metavar="N", help="run one in N of the tests that train")
    parser.addoption("--seed", default=commit(), help="chooses the sampled cases; default: the commit")


def commit():
    found = subprocess.run(["git", "rev-parse", "HEAD"], cwd=Path(__file__).parent, capture_output=True, text=True)
    return found.stdout.strip()


def pytest_report_header(config):
    return None if config.getoption("--all") else f"cases are sampled with the seed {config.getoption('--seed')!r}"


@pytest.hookimpl(trylast=True)  # after -m has chosen
def pytest_collection_modifyitems(config, items):
    """Leaves out the `slow` tests. Of a test that is marked `sampled(n)`, it keeps n CPU cases, chosen by the seed."""
    if config.getoption("--all"):
        return
    left_out, cases = [item for item in items if item.get_closest_marker("slow")], collections.defaultdict(list)
    for item in items:
        if (marker := item.get_closest_marker("sampled")) and not item.get_closest_marker("cuda"):
            cases[item.function, *marker.args].append(item)
    seed = config.getoption("--seed")
    for (function, kept), own in cases.items():
        left_out += random.Random(f"{seed} {function.__name__}").sample(own, len(own))[kept:]
    if share := config.getoption("--rotate"):
        training = [item for item in items if "train" in item.fixturenames]
        left_out += random.Random(seed).sample(training, len(training))[math.ceil(len(training) / share) :]
    config.hook.pytest_deselected(items=left_out)
    items[:] = [item for item in items if item not in left_out]


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.device_count():
        pytest.skip("needs a GPU")
    if item.get_closest_marker("simulated") and not simulated_cuda.is_active():
        pytest.skip("needs the simulated GPU")


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """Folders of small random Llamas that `transformers` made."""
    configs = {"tied": {"tied": True}, "untied": {"tied": False}, "shallow": {"tied": True, "num_hidden_layers": 3}}
    return {name: oracle.save_llama(tmp_path_factory.mktemp(name), **config) for name, config in configs.items()}


@pytest.fixture(scope="session")
def mixture(tmp_path_factory):
    """A Qwen3-MoE with a dense layer. Under tp=2, a rank's three query heads share one key-value head."""
    experts = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 20, "mlp_only_layers": [2]}
    config = {"vocab_size": 264, "num_hidden_layers": 4, **experts}
    return oracle.save_llama(tmp_path_factory.mktemp("mixture"), tied=True, family="qwen3_moe", **config)


@pytest.fixture(scope="session")
def uneven(tmp_path_factory):
    """A training file that five steps of eight run past the end of, and a validation file."""
    folder, generator = tmp_path_factory.mktemp("uneven"), random.Random(0)

    def words(most):
        return " ".join(generator.choices(["edge", "cloud", "a", "zwölf", "42", "link"], k=generator.randint(1, most)))

    for name, count in ("train", 27), ("val", 7):
        records = [{"question": words(14), "answer": words(9)} for _ in range(count)]
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return folder


@pytest.fixture(scope="session")
def pairs(tmp_path_factory, uneven):
    """The same records as preference data. Each one's rejected answer is the one before it."""
    folder = tmp_path_factory.mktemp("pairs")
    for file in uneven.glob("*.jsonl"):
        records = list(map(json.loads, file.read_text().splitlines()))
        rows = (
            {"prompt": record["question"], "chosen": record["answer"], "rejected": records[n - 1]["answer"] + "!"}
            for n, record in enumerate(records)
        )
        (folder / file.name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


@pytest.fixture
def train(tmp_path, uneven):
    """Runs real ranks: the tiny model on the `uneven` data with no callbacks, unless the overrides say otherwise."""
    numbers = itertools.count()

    def run(*overrides, config_dir=None, folder=None):
        defaults = ["model=tiny", "callbacks=[]", "trainer.steps=2", "trainer.device=cpu", "trainer.peak_tflops=0.05"]
        given = {override.split("=")[0] for override in overrides}
        if "data.path" not in given:
            defaults += [f"data.path={uneven}/train.jsonl", f"data.val_path={uneven}/val.jsonl"]
        kept = [default for default in defaults if default.split("=")[0] not in given]
        run.folder = folder or RunFolder(tmp_path / f"run{next(numbers)}")
        framework.train(framework.compose([*kept, *overrides], config_dir), run.folder.path)
        return run.folder

    return run


@pytest.fixture
def horseshoe(monkeypatch):
    """Runs a command within this process, which has imported torch already, and returns its exit code."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", list(sys.argv))
        monkeypatch.setattr(sys, "path", list(sys.path))
        with pytest.raises(SystemExit) as exited:
            main(list(map(str, arguments)))
        return exited.value.code

    return run


def published(path):
    from framework.config.settings import ModelSettings
    from framework.model.hf.source import find_model

    try:
        source = find_model(ModelSettings(path, None))
        source.weight_files()
    except framework.UserError as error:
        pytest.skip(f"{path} cannot be had: {error}")
    return source


@pytest.fixture(scope="session")
def smollm2():
    return published("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="session")
def gpt2():
    return published("openai-community/gpt2")


@pytest.fixture
def disk(tmp_path):
    """A small file system of its own, which a test can fill."""
    with contextlib.ExitStack() as mounted:
        try:
            folder = mounted.enter_context(small_disk(tmp_path / "disk"))
        except subprocess.CalledProcessError:
            pytest.skip("needs the right to mount a tmpfs")
        yield folder


@pytest.fixture
def machines():
    """For each of two network namespaces on one cable: its address, and how to run a command in it."""
    names = [f"hs{uuid.uuid4().hex[:8]}" for _ in range(2)]
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", names[0]], capture_output=True).returncode:
        pytest.skip("needs iproute2, and the right to make network namespaces")
    steps = [
        f"netns add {names[1]}",
        f"-n {names[0]} link add cable type veth peer name cable netns {names[1]}",
        *(f"-n {name} address add 10.77.0.{index + 1}/24 dev cable" for index, name in enumerate(names)),
        *(f"-n {name} link set {device} up" for name in names for device in ("lo", "cable")),
    ]
    try:
        for step in steps:
            subprocess.run(["ip", *step.split()], check=True)
        yield [(f"10.77.0.{index + 1}", ["ip", "netns", "exec", name]) for index, name in enumerate(names)]
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], check=False)
