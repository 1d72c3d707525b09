"""The same command on several machines. Each agent has a working folder of its own."""

import json
import shutil
import socket

import pytest
from torch.distributed import TCPStore

from framework.runs.folder import RunFolder
from tests import oracle
from tests.helpers import ROOT, Torchrun, read_wandb, wait_until
from tests.plugins import callback


def two_agents(tmp_path, ranks, overrides, address="127.0.0.1", prefixes=((), ()), prepare=lambda folder: None):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        rendezvous = ["--nnodes=2", f"--master-addr={address}", f"--master-port={probe.getsockname()[1]}"]
    agents = []
    for node in range(2):
        folder = tmp_path / f"machine{node}"
        folder.mkdir()
        prepare(folder)
        options = [*rendezvous, f"--node-rank={node}", f"--nproc-per-node={ranks[node]}"]
        agents.append(Torchrun(options, *overrides[node], cwd=folder, prefix=prefixes[node]))
    return [agent.wait() for agent in agents]


@pytest.mark.slow
def test_a_sweep_on_two_machines_has_one_folder_and_one_wandb_run_a_job(machines, models, uneven, tmp_path):
    """The first machine is the edge and has the data. The cloud's two ranks are on the second."""
    (address, first), (_, second) = machines
    common = [
        *oracle.overrides(models["shallow"], uneven)[:-1],
        "callbacks=[console,wandb,evaluate,checkpoint,export]",
        "-m",
    ]
    common += ["callbacks.export.in_sweeps=true", "parallelism=ldt", "parallelism.dp=2,3,2", "parallelism.zero_stage=3"]
    leader, other = two_agents(tmp_path, (1, 2), [common, common], address, (first, second))

    (sweep,) = tmp_path.glob("machine0/outputs/*")
    good, refused, later = (RunFolder(sweep / str(job)) for job in range(3))
    for run in good, later:
        oracle.assert_invariant(run, oracle.fine_tune(models["shallow"], uneven))
        assert len(read_wandb(run.path)["history"]) == oracle.STEPS + 1
        assert [rank["rank"] for rank in json.loads((run.path / "ranks.json").read_text())] == [0, 1, 2]
    assert "torchrun has started 3 ranks, but the layout has 4" in refused.summary()["reason"]
    assert leader.code == other.code == 1
    assert "but the layout has 4" in other.err
    assert (sweep / "report.html").exists()
    assert (other.out, list(tmp_path.glob("machine1/*"))) == ("", [])
    assert leader.survivors() == other.survivors() == []


def test_replicas_on_two_machines(machines, models, uneven, tmp_path):
    (address, first), (_, second) = machines
    common = [*oracle.overrides(models["shallow"], uneven), "parallelism.dp=2", "hydra.run.dir=run"]
    assert [agent.code for agent in two_agents(tmp_path, (1, 1), [common, common], address, (first, second))] == [0, 0]
    oracle.assert_invariant(RunFolder(tmp_path / "machine0/run"), oracle.fine_tune(models["shallow"], uneven))
    assert list(tmp_path.glob("machine1/*")) == []


def test_ranks_whose_settings_differ_are_refused(tmp_path):
    common = ["model=tiny", "parallelism.dp=2"]
    for agent in two_agents(tmp_path, (1, 1), [common, [*common, "optimizer.lr=0.5"]]):
        assert agent.code != 0
        assert "optimizer.lr is 0.0001 at rank 0 and 0.5 at rank 1" in agent.err
    assert list(tmp_path.glob("machine*/outputs/*")) == []


def test_machines_with_different_weights_are_refused(models, tmp_path):
    def prepare(folder):
        model = oracle.load(shutil.copytree(models["shallow"], folder / "model"))
        for weight in model.parameters():
            weight.data *= 1.001 if folder.name == "machine1" else 1
        model.save_pretrained(folder / "model")

    common = ["model.path=./model", "parallelism.dp=2"]
    for agent in two_agents(tmp_path, (1, 1), [common, common], prepare=prepare):
        assert "fingerprint of the model's weights" in agent.err


def test_the_store_holds_neither_the_settings_nor_the_links_key_in_clear(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"
    settings = (
        "model=tiny",
        "parallelism=ldt",
        "data.system=zebra",
        "callbacks=[]",
        "trainer.steps=4",
        *callback("Slow"),
    )
    run = RunFolder(tmp_path / "run")
    agent = Torchrun(options, *settings, "trainer.device=cpu", f"hydra.run.dir={run.path}", cwd=ROOT)
    wait_until(run.metrics)
    store = TCPStore("127.0.0.1", port)
    stored = {key: store.get(key) for key in store.list_keys()}
    assert agent.wait().code == 0, agent.err
    assert any(key.endswith("invitation") for key in stored) and any("/shared/" in key for key in stored)
    assert [key for key, value in stored.items() if b"zebra" in value or b"PRIVATE KEY" in value] == []
