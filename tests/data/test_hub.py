"""A dataset id goes through the real `datasets` library, to a small stand-in for the Hub on loopback."""

import hashlib
import json
import re
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlparse

import pytest

from framework.runs.folder import RunFolder
from tests.helpers import Command

OLD, COMMIT = "0" * 39 + "a", "1" * 39 + "b"
REVISIONS = {"main": COMMIT, "v1": OLD, COMMIT: COMMIT, OLD: OLD}
FILES = {
    commit: {f"{split}.jsonl": json.dumps({"q": split, "a": answer}).encode() for split in ("train", "test")}
    for commit, answer in {OLD: "old", COMMIT: "new"}.items()
}


class Hub(BaseHTTPRequestHandler):
    def answer(self, path, commit):
        if "/tiny/tickets" not in path or commit is None:
            return None
        files = FILES[commit]
        if "/resolve/" in path:
            return files.get(path.rpartition("/")[2])
        if "/tree/" in path or "/paths-info/" in path:
            tree = [
                {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
                for name, data in files.items()
            ]
            return json.dumps(tree).encode() if path.endswith(tuple(REVISIONS)) else None
        siblings = [{"rfilename": name} for name in files]
        return json.dumps({"id": "tiny/tickets", "sha": commit, "siblings": siblings}).encode()

    def do_GET(self):
        path = urlparse(self.path).path
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        named = re.search("/(?:resolve|tree|paths-info|revision)/([^/]+)", path)
        commit = REVISIONS.get(named[1] if named else "main")
        body = self.answer(path, commit)
        self.send_response(404 if body is None else 200)
        self.send_header("Content-Length", str(len(body or b"")))
        self.send_header("X-Repo-Commit", commit or COMMIT)
        self.send_header("ETag", hashlib.sha1(body or b"").hexdigest())
        if body is None:
            missing = "Repo" if "/tiny/tickets" not in path else "Entry" if commit else "Revision"
            self.send_header("X-Error-Code", f"{missing}NotFound")
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body or b"")

    do_HEAD = do_POST = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path),
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
        }
        server.shutdown()


@pytest.fixture
def show(hub, tmp_path):
    return lambda path: Command("data", "model=tiny", f"data.path={path}", cwd=tmp_path, env=hub).wait()


@pytest.mark.parametrize(("path", "split"), [("tiny/tickets", "train"), ("tiny/tickets:default@test", "test")])
def test_a_dataset_id(show, path, split):
    command = show(path)
    assert f"<|im_start|>user\n{split}<|im_end|>" in command.out, command.err


def test_an_id_that_does_not_exist(show):
    command = show("tiny/nothing")
    assert command.code == 2
    assert "data.path=tiny/nothing" in command.err


RESOLVE = """
import json, sys
import datasets.config, huggingface_hub.constants
from framework import UserError
from framework.data.sources.files import find_sources, hub_revisions
from framework.config.composition import compose, read_settings, resolve

for revision, recorded, offline in json.loads(sys.argv[1]):
    datasets.config.HF_HUB_OFFLINE = huggingface_hub.constants.HF_HUB_OFFLINE = offline
    settings = read_settings(resolve(compose(["data.path=tiny/tickets", f"data.revision={revision}"]))).data
    try:
        sources = find_sources(settings, recorded)
        print(json.dumps([hub_revisions(sources), next(sources["train"][0].records()).fields["a"]]))
    except UserError as error:
        print(json.dumps(str(error)))
"""


def test_the_settings_revision_wins_over_a_recorded_one_and_that_over_the_newest(hub):
    old, new = {"datasets/tiny/tickets@main": OLD}, {"datasets/tiny/tickets@main": COMMIT}
    online = [("null", old), ("v1", new), ("null", {}), ("v9", {})]
    asked = json.dumps([*((*each, False) for each in online), ("null", new, True), ("null", old, True)])
    command = Command(asked, program=(sys.executable, "-c", RESOLVE), env=hub).wait()
    *found, unknown, offline, other_offline = map(json.loads, command.out.splitlines())
    assert [*found, offline] == [[old, "old"], [{"datasets/tiny/tickets@v1": OLD}, "old"], [new, "new"], [new, "new"]]
    assert "revision v9" in unknown
    assert OLD in other_offline and f"data.revision={COMMIT}" in other_offline


def test_a_resumed_run_keeps_the_commit_though_main_has_moved(hub, tmp_path, monkeypatch):
    common = "train", "model=tiny", "data.path=tiny/tickets", "callbacks=[checkpoint]", "trainer.batch_size=1"
    common += "hydra.run.dir=run", "trainer.resume=auto", "trainer.device=cpu", "trainer.peak_tflops=0.05"
    for steps, main in (1, OLD), (2, COMMIT):
        monkeypatch.setitem(REVISIONS, "main", main)
        command = Command(*common, f"trainer.steps={steps}", cwd=tmp_path, env=hub).wait()
        assert command.code == 0, command.err
    assert "Resume after step 1" in command.out
    assert RunFolder(tmp_path / "run").starts()[-1]["revisions"] == {"datasets/tiny/tickets@main": OLD}
