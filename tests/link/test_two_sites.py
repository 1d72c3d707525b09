"""An edge and a cloud that are started separately."""

import json
import os
import re
import shutil
import signal
import stat
import subprocess
import sys
import time
from concurrent.futures import Future
from threading import Thread

import pytest
import torch

import framework
from experiments.faults.injection import full_disk, injecting
from framework import RunFailed, UserError
from framework.cli.certs import main as make_certs
from framework.errors import LinkError, Stopped
from framework.launch.edge_choices import with_edge_choices
from framework.link import certificates
from framework.runs.folder import RunFolder
from tests import oracle
from tests.helpers import Command, Torchrun, wait_until
from tests.link.forward import Forward, free_port
from tests.plugins import callback

TINY = "model=tiny", "model.architecture.num_layers=4", "parallelism=ldt", "trainer.threads=1", "trainer.device=cpu"
TINY += "data.path=bundled:tickets", "trainer.batch_size=4"


@pytest.fixture(scope="module")
def certs(tmp_path_factory):
    make_certs(["--to", str(folder := tmp_path_factory.mktemp("certs"))])
    return folder


class Sites:
    """Starts either site in the background. They connect through a TCP forward, as through an SSH tunnel."""

    def __init__(self, certs, folder):
        self.certs, self.folder, self.port = certs, folder, free_port()
        self.forward, self.run = Forward(self.port), RunFolder(folder / "edge")

    def overrides(self, site):
        port = self.port if site == "cloud" else self.forward.port
        consent = ["link.cloud_may_read=text"] if site == "edge" else []
        return [f"link.site={site}", f"link.address=127.0.0.1:{port}", f"link.certs={self.certs / site}", *consent]

    def start(self, site, *overrides, folder=None):
        config, outcome = framework.compose([*self.overrides(site), "callbacks=[]", *overrides]), Future()

        def work():
            try:
                outcome.set_result(framework.train(config, self.folder / (folder or site)))
            except BaseException as error:
                outcome.set_exception(error)

        Thread(target=work, daemon=True).start()
        return outcome

    def wait_for_step(self, step):
        wait_until(lambda: self.run.furthest_step() >= step)


@pytest.fixture
def sites(certs, tmp_path):
    return Sites(certs, tmp_path)


def weights(run):
    return oracle.flat(oracle.load(run.path / "hf").parameters())


def test_a_cloud_waits_while_the_user_of_a_client_thinks(sites):
    common = *TINY, "parallelism.pp=3", "trainer.timeout_s=8", "callbacks=[]"
    cloud = sites.start("cloud", *common)
    with framework.TrainingClient(framework.compose([*sites.overrides("edge"), *common]), sites.run.path) as client:
        samples = [framework.Sample([1, 2, 3], [0, 1, 1])]
        before = client.forward_backward(samples)["loss"]
        time.sleep(10)
        client.optim_step()
        assert client.forward_backward(samples)["loss"] < before
    cloud.result(60)
    assert (sites.run.summary()["status"], sites.run.summary()["steps"]) == ("finished", 1)


def test_keys_are_for_their_owner_only_and_never_overwritten(certs):
    assert {stat.S_IMODE(file.stat().st_mode) for file in certs.glob("*/key.pem")} == {0o600}
    assert sorted(file.name for file in certs.iterdir()) == ["cloud", "edge"]
    with pytest.raises(UserError, match=f"--to {certs}"):
        make_certs(["--to", str(certs)])


def test_mistakes_are_named_before_anything_listens_or_dials(train, certs, tmp_path):
    certificates.write_credentials(tmp_path / "old", certificates.issue(days=-0.01)[0])
    edge = "parallelism=ldt link.site=edge link.address=127.0.0.1"
    mistakes = {
        "parallelism=ldt link.site=cloud link.address=0.0.0.0:7443": "link.address=0.0.0.0:7443.*link.certs",
        "parallelism=ldt link.site=edge link.address=cloud.example.org": "link.certs=certs/edge",
        edge: "link.cloud_may_read",
        "parallelism=ldt link.site=edge": "link.address=null",
        "parallelism=ldt link.address=127.0.0.1": "link.address.*link.site=edge",
        f"{edge} link.peer_name=cloud.example.org": "link.peer_name.*link.certs",
        "link.site=cloud": "link.site=cloud.*parallelism=ldt",
        f"{edge} link.certs={certs}/cloud": f"link.certs={certs}/cloud.*clientAuth",
        f"{edge} link.certs={certs}": f"link.certs={certs} .*authority.pem",
        f"{edge} link.certs={tmp_path}/old": f"link.certs={tmp_path}/old.*expired",
    }
    for overrides, message in mistakes.items():
        with pytest.raises(UserError, match=message):
            train(*overrides.split())


def test_the_edge_may_start_first_and_a_link_that_keeps_breaking_changes_nothing(
    sites, models, uneven, tmp_path, capfd
):
    common = [*oracle.overrides(models["tied"], uneven)[:-1], "parallelism=ldt", "parallelism.pp=3"]
    common += ["link.streams=3", "link.leave_shards=true"]  # A fragment of a shard would not fit between two cuts.
    sites.forward.cut_every = 300_000  # The probe of the link must fit.
    edge = sites.start("edge", *common, "callbacks=[evaluate,checkpoint,export]", *callback("Slow", seconds=0.6))
    wait_until(lambda: "Waiting for the cloud at 127.0.0.1" in capfd.readouterr().out)
    bare = shutil.copytree(models["tied"], tmp_path / "bare", ignore=shutil.ignore_patterns("token*", "chat*"))
    cloud = sites.start(
        "cloud", *common, f"model.path={bare}", "data.path=/nowhere", "optimizer.lr=7", "callbacks=[wandb]"
    )
    assert edge.result()["status"] == cloud.result()["status"] == "finished"
    oracle.assert_invariant(sites.run, oracle.fine_tune(models["tied"], uneven))
    assert sites.forward.connections > 3 * 2
    left = {file.name for file in (tmp_path / "cloud").rglob("*") if file.is_file()}
    shards = {f"rank-{rank}.{suffix}" for rank in (1, 2) for suffix in ("json", "safetensors")}
    assert left == {"run.json", "config.yaml", "ranks.json", "summary.json", "metrics.jsonl", *shards}
    assert "data" not in RunFolder(tmp_path / "cloud").config()
    for figure in "steps", "clipped_steps", "dropped_steps":
        assert cloud.result()[figure] == edge.result()[figure]
    assert re.search(
        r"^step 1 .* Mbit/s over the link\n(.*\n)*The edge has ended its job, after step 5",
        capfd.readouterr().out,
        re.M,
    )


def test_the_cloud_keeps_its_own_precision_unless_it_would_scale_its_loss(sites, train):
    """So an edge on a CPU works with a cloud on GPUs."""
    common = [*TINY, "trainer.steps=3"]
    cloud, edge = sites.start("cloud", *common, "precision=bf16"), sites.start("edge", *common)
    assert edge.result()["status"] == cloud.result()["status"] == "finished"
    ranks = json.loads((sites.run.path / "ranks.json").read_text())
    assert [rank["precision"] for rank in ranks] == ["fp32", "bf16"]
    mixed, exact = (run.metrics()[-1]["train/loss"] for run in (sites.run, train(*common)))
    assert 0 < abs(mixed / exact - 1) < 2**-8

    cloud, edge = sites.start("cloud", *common, "precision=fp16", folder="c"), sites.start("edge", *common, folder="e")
    assert edge.result()["final"]["train/loss"] == exact and cloud.result()["status"] == "finished"


def test_the_clouds_summary_tells_overflows_from_dropped_steps(sites):
    common = [*TINY, "trainer.steps=2", "precision=fp16", f"precision.loss_scale.initial={2.0**40}"]
    for site in sites.start("cloud", *common), sites.start("edge", *common):
        assert [site.result()[key] for key in ("steps", "overflowed_steps", "dropped_steps")] == [2, 2, 0]


def test_a_long_outage_stops_both_at_a_step_that_they_share(sites, train, capfd):
    common = [*TINY, "parallelism.pp=3", "trainer.steps=8", "trainer.timeout_s=6", "trainer.resume=auto"]
    cloud = sites.start("cloud", *common)
    wait_until(lambda: "Waiting for an edge" in capfd.readouterr().out)
    edge = sites.start("edge", *common, *callback("PauseBeforeVerdict", step=3))
    wait_until((sites.run.path / "paused").exists)
    sites.forward.swallowing = True  # So the edge takes step 3, and the cloud never hears of it.
    (sites.run.path / "paused").unlink()
    for site in edge, cloud:
        with pytest.raises(Stopped, match=r"6 s.*trainer\.timeout_s"):
            site.result()
    assert (sites.run.summary()["status"], sites.run.summary()["steps"]) == ("stopped", 3)
    assert [RunFolder(sites.folder / "cloud").summary()[key] for key in ("status", "steps")] == ["stopped", 2]
    sites.forward.swallowing = False

    def again(cloud_folder):
        cloud = sites.start("cloud", *common, folder=cloud_folder)
        wait_until(lambda: "Waiting for an edge" in capfd.readouterr().out)
        return cloud.exception, sites.start("edge", *common, "callbacks=[export]").exception()

    cloud_error, error = again("in the wrong place/cloud")
    assert "The cloud does not know this run" in str(error)
    assert isinstance(cloud_error(), RunFailed)
    cloud_error, error = again("beside the old one")
    assert (error, cloud_error()) == (None, None)
    assert "Resume after step 2," in capfd.readouterr().out
    assert torch.equal(weights(sites.run), weights(train(*common, "callbacks=[export]")))


def test_both_sites_name_what_the_edge_cannot_choose(sites):
    """The cloud takes no class that is not shipped, and keeps its devices."""
    cloud = sites.start("cloud", *TINY, "parallelism.tp=2")
    edge = sites.start("edge", *TINY, "optimizer._target_=torch.optim.Adam", "seed=5")
    for site, ours, theirs in (edge, ("Adam", 1), ("AdamW", 2)), (cloud, ("AdamW", 2), ("Adam", 1)):
        with pytest.raises(UserError) as refusal:
            site.result()
        assert str(refusal.value) == (
            f"The edge and the cloud disagree: optimizer._target_ is torch.optim.{ours[0]} here and "
            f"torch.optim.{theirs[0]} there; parallelism.tp is {ours[1]} here and {theirs[1]} there."
        )


@pytest.mark.parametrize(
    "chosen",
    [
        "seed=3 peft=lora peft.rank=2 optimizer.weight_decay=0.5 parallelism.layers=[2,1,1]",
        "optimizer=muon link/codec=int8 precision=bf16 optimizer.groups=[{pattern:'*norm*',frozen:true}]",
        "parallelism.edge_tp=2 model.architecture.hidden_dropout=0.1",
    ],
)
@pytest.mark.sampled(1)
def test_the_edge_chooses_what_is_plain_data(sites, train, chosen):
    cloud = sites.start("cloud", *TINY, "precision=fp32", "optimizer.eps=0.1")
    settings = *TINY, "trainer.steps=3", *chosen.split()
    final = sites.start("edge", *settings).result()["final"]
    assert cloud.result()["status"] == "finished"
    assert final["train/loss"] == train(*settings).summary()["final"]["train/loss"]


def test_an_edge_gets_any_model_that_the_cloud_offers_and_no_other(sites, models, uneven, tmp_path, train):
    with pytest.raises(UserError, match=r"nowhere in link\.models"):
        sites.start("cloud", *TINY, "link.models=[/nowhere]").result()
    settings = *oracle.overrides(models["tied"], uneven), "parallelism=ldt"
    cloud = sites.start("cloud", *TINY, f"link.models=[{models['shallow']}]")
    for site in sites.start("edge", *settings, folder="refused"), cloud:
        with pytest.raises(UserError, match=r"link\.models"):
            site.result()
    elsewhere = shutil.copytree(models["tied"], tmp_path / "elsewhere")
    cloud = sites.start("cloud", *TINY, f"link.models=[{models['shallow']},{elsewhere}]")
    assert sites.start("edge", *settings).result()["status"] == cloud.result()["status"] == "finished"
    oracle.assert_invariant(sites.run, oracle.fine_tune(models["tied"], uneven))


def test_a_cloud_imports_and_resolves_nothing_that_an_edge_names():
    config = framework.compose(TINY)
    plain = {"seed": 1, "peft": {"method": "none"}, "layers": [1, 2, 1], "optimizer": {}, "groups": [], "codec": {}}
    plain |= {"weights": "/etc", "hidden_dropout": None, "attention_dropout": None}
    plain |= {"edge_tp": 1, "edge_cp": 1, "edge_dp": 1}
    plain |= {"precision": "auto", "param_dtype": "float32"}
    for optimizer in {"_target_": "os.system"}, {"_target_": "torch.optim.AdamW", "eps": {"_target_": "os.system"}}:
        text = json.dumps(plain | {"optimizer": optimizer, "codec": {"_target_": "torch.optim.AdamW"}})
        taken = with_edge_choices(config, "auto", {}, text)
        assert taken.model == config.model
        assert (taken.seed, taken.optimizer, taken.link) == (1, config.optimizer, config.link)
    hidden = json.dumps(plain | {"groups": [{"pattern": "${oc.env:HOME}"}]}).replace("$", r"\u0024")
    for text in hidden, "[", json.dumps(plain | {"precision": "../config"}):
        with pytest.raises(LinkError):
            with_edge_choices(config, "auto", {}, text)


def shards_in(folder):
    return sorted(file.parent.parent.name for file in folder.rglob("cloud/*.safetensors"))


def test_a_finished_run_moves_to_the_edge_and_resumes_from_there(sites, train, horseshoe, tmp_path):
    """Its first step is the best, which the resumed run takes over."""
    common = [*TINY, "optimizer/lr_schedule=constant", "callbacks=[checkpoint]", "callbacks.checkpoint.keep=1"]
    common += ["callbacks.checkpoint.monitor=step", "callbacks.checkpoint.mode=min"]
    for folder, last, more in ("edge", 2, ()), ("longer", 4, [f"trainer.resume={sites.run.path}"]):
        cloud = sites.start("cloud", *TINY)
        sites.start("edge", *common, f"trainer.steps={last}", *more, folder=folder).result()
        assert cloud.result()["steps"] == last
        assert shards_in(tmp_path / folder) == ["step-000001", f"step-00000{last}"]
        left = {file.name for file in (tmp_path / "cloud").rglob("*")}
        assert left == {"checkpoints", "run.json", "config.yaml", "ranks.json", "summary.json"}
    assert horseshoe("export", tmp_path / "longer", "--to", tmp_path / "longer/hf") == 0
    whole = train(*common[:-4], "trainer.steps=4", "callbacks=[export]")
    assert torch.equal(weights(RunFolder(tmp_path / "longer")), weights(whole))


class DamageOnCloud(framework.Callback):
    priority = -2

    def after_training(self, trainer):
        (file,) = trainer.folder.parent.glob("cloud/checkpoints/*/step-*/cloud/*.safetensors")
        file.write_bytes(file.read_bytes()[:-1])


@pytest.mark.parametrize("case", ["damaged", "asked to", "one disk"])
def test_the_cloud_keeps_its_shards_if_the_edge_has_no_whole_copy_of_its_own(sites, tmp_path, case):
    shared = [f"trainer.checkpoint_dir={tmp_path}/cloud/shared"] * (case == "one disk")
    more = {"damaged": [f"+callbacks.damage._target_={__name__}.DamageOnCloud"], "asked to": ["link.leave_shards=true"]}
    cloud = sites.start("cloud", *TINY, *shared)
    edge = sites.start("edge", *TINY, "trainer.steps=1", "callbacks=[checkpoint]", *shared, *more.get(case, ()))
    assert ("the cloud has deleted nothing" in str(edge.exception())) == (case == "damaged")
    assert (cloud.exception() is None) == (case != "damaged")
    assert "step-000001" in shards_in(tmp_path / "cloud") and not shards_in(sites.run.path / "checkpoints/step-000001")


def test_an_edge_without_room_for_the_shards_is_told_at_the_start(sites):
    cloud = sites.start("cloud", *TINY)
    many = "callbacks=[checkpoint]", "callbacks.checkpoint.keep=999999999", "trainer.steps=1000000000"
    with pytest.raises(UserError, match=r"GB.*link\.leave_shards=true"):
        sites.start("edge", *TINY, *many).result()
    assert cloud.exception() and sites.run.furthest_step() < 1


@pytest.mark.parametrize(
    ("fault", "other"), [(callback("Raise"), "cloud"), (callback("Signal", rank=1, name="SIGKILL"), "edge")]
)
def test_a_site_that_fails_tells_the_other_at_once(sites, fault, other):
    started = {"cloud": sites.start("cloud", *TINY), "edge": sites.start("edge", *TINY, *fault)}
    assert all(isinstance(site.exception(), RunFailed) for site in started.values())
    assert "has ended this job" in str(started[other].exception())


def test_a_signal_to_the_cloud_stops_both_with_a_checkpoint(sites):
    cloud = sites.start("cloud", *TINY)
    edge = sites.start("edge", *TINY, *callback("Signal", rank=1, name="SIGTERM"), *callback("Slow"))
    assert isinstance(edge.exception(), Stopped) and "cloud" in str(edge.exception())
    assert "SIGTERM" in str(cloud.exception())
    assert list(sites.folder.glob(f"cloud/checkpoints/*/{sites.run.checkpoints()['newest']}/cloud/*.safetensors"))


def test_the_edge_follows_an_elastic_cloud_down_and_up_again(sites, train):
    common = [*TINY, "parallelism.dp=2", "parallelism.elastic=true", "trainer.steps=16", "trainer.batch_size=4"]
    faulty = injecting([("SIGKILL", "backward", 2, 3)], sites.folder)
    cloud = sites.start("cloud", *common, *faulty, "parallelism.regrow_after_s=4")
    sites.start("edge", *common, *faulty, *callback("Slow", seconds=0.4)).result()
    assert cloud.result()["status"] == "finished"
    replicas = [row["train/replicas"] for row in sites.run.metrics()]
    assert (replicas[:3], replicas[-1]) == ([2, 2, 1], 2)
    expected = [row["train/loss"] for row in train(*TINY, *common[-2:]).metrics()]
    assert [row["train/loss"] for row in sites.run.metrics()] == pytest.approx(expected, rel=1e-4)


def test_one_cloud_command_serves_a_whole_sweep(sites, train, horseshoe, tmp_path):
    cloud = sites.start("cloud", *TINY)
    sweep = (
        "-m",
        "optimizer.lr=0.001",
        "seed=7,0",
        "trainer.steps=2",
        "callbacks=[]",
        f"hydra.sweep.dir={tmp_path}/sweep",
    )
    assert horseshoe("train", *TINY, *sites.overrides("edge"), *sweep) == 0
    assert cloud.result(timeout=60)["status"] == "finished"
    alone = train(*TINY, "optimizer.lr=0.001").metrics()[-1]
    assert RunFolder(tmp_path / "sweep/1").metrics()[-1]["train/loss"] == alone["train/loss"]


@pytest.mark.slow
def test_on_two_machines_with_a_cable_that_is_pulled_in_mid_step(machines, certs, models, uneven, tmp_path):
    """The cloud runs under torchrun, and an empty file system hides the data from it."""
    (_, at_edge), (address, at_cloud) = machines
    for site in "edge", "cloud":
        (tmp_path / site).mkdir()
    common = [
        *oracle.overrides(models["shallow"], uneven)[:-1],
        "parallelism=ldt",
        "parallelism.tp=2",
        "trainer.timeout_s=15",
    ]
    hidden = [*at_cloud, "unshare", "--mount", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', str(uneven)]
    assert subprocess.run([*hidden, "cat", uneven / "train.jsonl"], capture_output=True).returncode != 0
    listening = "link.site=cloud", "link.address=0.0.0.0:7443", f"link.certs={certs}/cloud"
    options = ["--master-addr=127.0.0.1", "--nproc-per-node=2"]
    cloud = Torchrun(options, *common, *listening, cwd=tmp_path / "cloud", prefix=hidden)
    wait_until(lambda: b":7443" in subprocess.check_output([*at_cloud, "ss", "-ltn"]))
    dialing = "link.site=edge", f"link.address={address}", f"link.certs={certs}/edge", "link.delay_ms=150"
    dialing += ("link.cloud_may_read=text",)
    edge = Command(
        *("train", *common, *dialing, "hydra.run.dir=run", "callbacks=[evaluate,checkpoint,export]"),
        cwd=tmp_path / "edge",
        program=[*at_edge, sys.executable, "-m", "framework"],
    )
    run = RunFolder(tmp_path / "edge/run")
    wait_until(lambda: run.furthest_step() >= 2)
    subprocess.run([*at_edge, "ip", "link", "set", "cable", "down"], check=True)
    ports = [line.split()[3] for line in subprocess.check_output([*at_edge, "ss", "-Hltn"], text=True).splitlines()]
    time.sleep(9)  # longer than the keep-alives take to give the connection up
    assert run.furthest_step() < oracle.STEPS
    subprocess.run([*at_edge, "ip", "link", "set", "cable", "up"], check=True)

    assert (edge.wait().code, cloud.wait().code) == (0, 0), (edge.err, cloud.err)
    assert all(port.startswith("127.0.0.1:") for port in ports)  # Nobody could have called the edge.
    oracle.assert_invariant(run, oracle.fine_tune(models["shallow"], uneven))
    assert [rank["site"] for rank in json.loads((run.path / "ranks.json").read_text())] == ["edge", "cloud", "cloud"]
    assert edge.survivors() == cloud.survivors() == []


def test_a_cloud_that_stays_trains_adapters_for_one_edge_after_another_until_ctrl_c(sites, train, tmp_path):
    common = [*TINY, "peft=lu_lora", "optimizer.lr=3e-3", "optimizer/lr_schedule=constant", "trainer.batch_size=4"]
    cloud = Command("train", *sites.overrides("cloud"), *common, "link.stay=true", cwd=tmp_path)
    try:
        assert cloud.process.stdout.readline().startswith("Waiting for an edge on 127.0.0.1")
        sites.start("edge", *common, "trainer.steps=2", "callbacks=[checkpoint]").result()
        resuming = "trainer.steps=4", f"trainer.resume={sites.run.path}"
        resumed = sites.start("edge", *common, *resuming, folder="resumed").result()
    finally:
        os.killpg(cloud.process.pid, signal.SIGINT)
    assert cloud.wait().code == 3, cloud.err
    assert cloud.survivors() == []
    whole = train(*common, "trainer.steps=4").summary()
    assert resumed["final"]["train/loss"] == whole["final"]["train/loss"]


def test_a_cloud_that_stays_outlives_bad_jobs_and_gives_each_edge_fresh_weights(sites, train, tmp_path):
    common = [*TINY, "trainer.steps=2"]
    cloud = Command("train", *sites.overrides("cloud"), *common, "link.stay=true", "hydra.run.dir=cloud", cwd=tmp_path)
    try:
        with pytest.raises(RunFailed, match="the callback's own fault"):
            sites.start("edge", *common, *callback("Raise"), folder="failing").result()
        with pytest.raises(UserError, match=r"num_layers is 5 here and 4 there"):
            sites.start("edge", *common, "model.architecture.num_layers=5", folder="incompatible").result()
        later = sites.start("edge", *common).result()
        assert cloud.process.poll() is None
    finally:
        cloud.process.send_signal(signal.SIGTERM)
    assert cloud.wait().code == 3, cloud.err
    assert "has ended this job" in cloud.err and "num_layers" in cloud.err
    assert RunFolder(tmp_path / "cloud").summary()["status"] == "stopped"
    assert cloud.survivors() == []
    assert later["final"]["train/loss"] == train(*common).summary()["final"]["train/loss"]


@pytest.mark.parametrize("folder", ["edge", "another"])
@pytest.mark.sampled(1)
def test_an_edge_that_was_killed_is_let_back_in_long_before_the_timeout(sites, train, folder, capfd):
    common = [*TINY, "parallelism.pp=3", "trainer.steps=8", "trainer.resume=auto", "callbacks=[checkpoint]"]
    common += ["callbacks.checkpoint.every=2", *callback("Slow")]
    cloud = sites.start("cloud", *common)
    edge = Command("train", *sites.overrides("edge"), *common, f"hydra.run.dir={sites.run.path}")
    wait_until(sites.run.checkpoints)
    sites.forward.swallowing = folder == "edge"  # as when its machine loses power, and the cloud is not told
    os.killpg(edge.process.pid, signal.SIGKILL)
    edge.wait()
    sites.forward.swallowing = False
    summary = sites.start("edge", *common, folder=folder).result(timeout=100)
    assert cloud.result()["status"] == summary["status"] == "finished"
    assert "The edge has been restarted" in capfd.readouterr().err
    assert summary["final"]["train/loss"] == train(*common).summary()["final"]["train/loss"]


def test_an_edge_goes_on_when_it_has_no_room_for_an_emergency_checkpoint(sites, disk):
    common = [*TINY, "trainer.steps=8"]
    cloud, edge = (
        sites.start("cloud", *common),
        sites.start("edge", *common, *full_disk(disk, 1, 7), folder="disk/edge"),
    )
    assert cloud.result()["status"] == edge.result()["status"] == "finished"
    assert edge.result()["steps"] == 8
