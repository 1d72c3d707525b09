"""Whole runs under a GPU's defaults. The simulated one raises at mixed devices and races, and records the rest."""

import json

import pytest

from experiments.faults.injection import injecting
from tests.helpers import replaced_kernels
from tests.model.families import save_model
from tests.trainer.test_cuda import CUDA

pytestmark = [pytest.mark.cuda, pytest.mark.simulated]
SYNCS = {"TrainStep": 1, "OptimizerStep": 0, "Generate": 1}


def recorder(folder):
    return f"+worker_callbacks.record={{_target_:tests.plugins.RecordCommands,folder:'{folder}'}}"


def records_in(folder):
    return [json.loads(line) for log in folder.glob("*.jsonl") for line in log.read_text().splitlines()]


@pytest.fixture
def assert_clean(train, tmp_path, capfd):
    def check(*overrides):
        train(*CUDA, "callbacks=[evaluate,samples]", "callbacks.samples.max_tokens=3", recorder(tmp_path), *overrides)
        assert not replaced_kernels(capfd)
        records = records_in(tmp_path)
        assert {record["command"] for record in records} >= SYNCS.keys()
        assert [each for record in records for each in record["compilations"]] == []
        for record in records:
            if record["command"] in SYNCS:
                assert len(record["syncs"]) <= SYNCS[record["command"]], (record["command"], record["syncs"])
                assert record["slow_paths"] == [], record["command"]

    return check


@pytest.mark.parametrize(
    "overrides",
    [
        *("model=tiny", "model=tiny_moe", "model=tiny_mla", "model=tiny_mtp", "model=tiny_heterogeneous"),
        *("precision=fp8", "precision=fp8 peft=lora", "precision=fp16", "optimizer=muon"),
        "precision=bf16 precision.param_dtype=bf16",
        "peft=lora model.architecture.qk_layernorm=true",
        "objective=dpo data.path=bundled:ticket_pairs",
        *("parallelism=ldt", "parallelism=dualpipev", "parallelism.cp=2", "parallelism.dp=2 parallelism.zero_stage=3"),
        "parallelism.tp=2 parallelism.sequence_parallel=true model.architecture.vocab_size=289",
    ],
)
def test_a_step_and_a_token_wait_once_and_use_only_kernels_that_were_checked(assert_clean, overrides):
    assert_clean(*overrides.split())


@pytest.mark.parametrize("name", ["qwen3", "gemma3", "olmo2", "gpt_oss", "gpt2", "smollm3", "ministral3"])
def test_so_do_those_of_each_kind_of_family(assert_clean, tmp_path, name):
    experts = {"num_local_experts": 8} if name == "gpt_oss" else {}
    model = save_model(tmp_path / "model", name, hidden_size=48, **experts)
    assert_clean(f"model.path={model}", "model=smollm2")


@pytest.mark.parametrize(("microbatch_tokens", "stay_on_gpu"), [("auto", True), (4096, False)])
def test_an_elastic_run_loses_no_step_wherever_its_snapshots_are(train, tmp_path, microbatch_tokens, stay_on_gpu):
    common = *CUDA, "precision=fp32", "trainer.kernels=reference", "trainer.steps=4", "parallelism.dp=2"
    elastic = "parallelism.elastic=true", f"parallelism.microbatch_tokens={microbatch_tokens}"
    fault = injecting([("SIGKILL", "backward", 1, 4)], tmp_path)
    (logs := tmp_path / "logs").mkdir()
    expected, run = train(*common).metrics(), train(*common, *elastic, *fault, recorder(logs)).metrics()
    assert [row["train/replicas"] for row in run] == [2, 2, 2, 1]
    assert [row["train/loss"] for row in run] == pytest.approx([row["train/loss"] for row in expected], rel=1e-5)
    updates = [record["launches"] for record in records_in(logs) if record["command"] == "OptimizerStep"]
    assert any("_foreach_copy_" in launches for launches in updates) == stay_on_gpu
