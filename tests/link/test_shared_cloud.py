"""A cloud that stays, and serves the edges of a team in turn."""

import json
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import framework
from framework import RunFailed, UserError
from framework.cli.certs import main as certs
from framework.errors import Stopped
from framework.link.turns import Turns
from framework.runs.folder import RunFolder
from tests.helpers import Command, wait_until
from tests.link.forward import free_port
from tests.link.test_two_sites import TINY, shards_in

SAMPLES = [framework.Sample([1, 2, 3], [0, 1, 1])]
TIMEOUT_S = 8


class Team:
    def __init__(self, folder):
        self.folder, self.address = folder, f"link.address=127.0.0.1:{free_port()}"
        self.certs = folder / "certs"
        certs(["--to", str(self.certs)])
        listening = "link.site=cloud", "link.stay=true", self.address, f"link.certs={self.certs}/cloud"
        self.cloud = Command(
            "train", *TINY, *listening, f"trainer.timeout_s={TIMEOUT_S}", f"hydra.run.dir={folder}/cloud"
        )
        assert self.cloud.process.stdout.readline().startswith("Waiting for an edge")

    def change(self, *arguments):
        certs([*arguments, "--cloud", str(self.certs / "cloud"), "--to", str(self.certs)])

    def link(self, edge):
        return "link.site=edge", "link.cloud_may_read=text", self.address, f"link.certs={self.certs / edge}"

    def config(self, edge, *overrides):
        return framework.compose([*TINY, *self.link(edge), "callbacks=[checkpoint]", *overrides])

    def line(self):
        file = self.folder / "cloud/line.json"
        return json.loads(file.read_text()) if file.exists() else []


@pytest.fixture(scope="module")
def team(tmp_path_factory):
    """Its edges are added while the cloud waits."""
    team = Team(tmp_path_factory.mktemp("team"))
    try:
        for name in "ann", "bob", "cyd":
            team.change("--add", name)
        yield team
    finally:
        team.cloud.process.send_signal(signal.SIGTERM)
    assert team.cloud.wait().code == 3, team.cloud.err
    assert team.cloud.survivors() == []


def step(client):
    loss = client.forward_backward(SAMPLES)["loss"]
    client.optim_step()
    return loss


def test_edges_take_turns_and_a_silent_one_loses_its_own_with_its_state_saved(team, tmp_path, capfd):
    ended = []

    def train(edge, config):
        framework.train(config, tmp_path / edge)
        ended.append(edge)

    with ThreadPoolExecutor() as threads:
        waiting = []
        with pytest.raises((RunFailed, Stopped)), framework.TrainingClient(team.config("ann"), tmp_path / "ann") as ann:
            step(ann)
            for edge, seed in ("bob", 1), ("cyd", 0):  # For the first, the cloud has to restart.
                waiting.append(threads.submit(train, edge, team.config(edge, "trainer.steps=1", f"seed={seed}")))
                wait_until(lambda edge=edge: ann.log_probs(SAMPLES) and edge in team.line())  # She is not silent yet.
            step(ann)
            expected = ann.log_probs(SAMPLES)
            wait_until(lambda: ended)
            step(ann)
        assert [each.exception() for each in waiting] == [None, None]
    assert ended == ["bob", "cyd"] and "This edge is number 2 in line." in capfd.readouterr().out
    with framework.TrainingClient(team.config("ann", "trainer.resume=auto"), tmp_path / "ann") as ann:
        assert (ann.step, ann.log_probs(SAMPLES)) == (2, expected)


def test_only_its_own_edge_reaches_a_run_and_generates_from_its_two_halves(team, train, horseshoe, tmp_path, capfd):
    settings = "trainer.steps=2", "optimizer.lr=0.01", "parallelism.layers=[2,1,1]"
    framework.train(team.config("ann", *settings, "link.leave_shards=true"), tmp_path / "ann")
    run = RunFolder(tmp_path / "ann")
    on_cloud = team.folder / f"cloud/checkpoints/ann-{run.identity().id}"
    for thief in "bob", "edge":  # Each has all of the run's folder.
        with pytest.raises(UserError, match="does not know this run"):
            framework.train(team.config(thief, f"trainer.resume={run.path}", "trainer.steps=3"), tmp_path / thief)

    def answer(*arguments):
        capfd.readouterr()
        assert horseshoe("generate", *arguments, "trainer.device=cpu", "--max-tokens=8") == 0
        return capfd.readouterr().out

    whole = train(*TINY, *settings, "callbacks=[checkpoint]")
    assert answer(run.path, "Hello", *team.link("ann")) == answer(whole.path, "Hello") != "\n"
    assert (shards_in(on_cloud), shards_in(run.path)) == (["step-000002"], [])


def test_a_revoked_edge_loses_its_job_and_cannot_return(team, tmp_path):
    team.change("--add", "dan")
    config = team.config("dan", "trainer.timeout_s=4")
    with pytest.raises((RunFailed, Stopped, UserError)), framework.TrainingClient(config, tmp_path / "first") as dan:
        step(dan)
        team.change("--revoke", "dan")
        time.sleep(2)
        step(dan)
    (team.certs / "dan").rename(team.certs / "old")
    team.change("--add", "dan")  # The name alone gives no access.
    with pytest.raises(UserError, match="The cloud at"):
        framework.train(team.config("old", "trainer.timeout_s=4"), tmp_path / "second")
    assert framework.train(team.config("dan", "trainer.steps=1"), tmp_path / "third")["status"] == "finished"


def test_mistakes_with_named_certificates(tmp_path):
    certs(["--to", str(tmp_path)])
    common = "--cloud", str(tmp_path / "cloud"), "--to", str(tmp_path)
    certs(["--add", "ann", *common])
    for arguments, words in {"--add ann": "already", "--add ../x": "lower-case", "--revoke bob": "It has: ann"}.items():
        with pytest.raises(UserError, match=words):
            certs([*arguments.split(), *common])


def test_the_line_outlasts_a_job_and_drops_an_edge_that_has_stopped_dialing(tmp_path):
    turns = Turns(tmp_path / "line")
    assert [turns.place(edge) for edge in "abca"] == [1, 2, 3, 1]
    turns.put_first("c")
    later = Turns(tmp_path / "line", patience_s=1)
    assert later.place("b") == 3
    time.sleep(1.1)
    assert later.place("b") == 1
