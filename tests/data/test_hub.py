"""A dataset id goes through the real `datasets` library, to a small stand-in for the Hub on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlparse

import pytest

from tests.helpers import Command

COMMIT = "1" * 40
FILES = {
    f"{split}.jsonl": (json.dumps({"question": split, "answer": "A"}) + "\n").encode() for split in ("train", "test")
}
TREE = [
    {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
    for name, data in FILES.items()
]


class Hub(BaseHTTPRequestHandler):
    def answer(self):
        path = urlparse(self.path).path
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if "/tiny/tickets" not in path:
            return None
        if "/resolve/" in path:
            return FILES.get(path.rpartition("/")[2])
        if "/tree/" in path or "/paths-info/" in path:
            return json.dumps(TREE).encode() if path.endswith((COMMIT, "main")) else None
        return json.dumps(
            {"id": "tiny/tickets", "sha": COMMIT, "siblings": [{"rfilename": name} for name in FILES]}
        ).encode()

    def do_GET(self):
        body = self.answer()
        self.send_response(404 if body is None else 200)
        self.send_header("Content-Length", str(len(body or b"")))
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha1(body or b"").hexdigest())
        if body is None:
            self.send_header("X-Error-Code", "EntryNotFound" if "/tiny/tickets" in self.path else "RepoNotFound")
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body or b"")

    do_HEAD = do_POST = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def show(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        hub = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path),
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
        }
        yield lambda path: Command("data", "model=tiny", f"data.path={path}", cwd=tmp_path, env=hub).wait()
        server.shutdown()


@pytest.mark.parametrize(("path", "split"), [("tiny/tickets", "train"), ("tiny/tickets:default@test", "test")])
def test_a_dataset_id(show, path, split):
    command = show(path)
    assert f"<|im_start|>user\n{split}<|im_end|>" in command.out, command.err


def test_an_id_that_does_not_exist(show):
    command = show("tiny/nothing")
    assert command.code == 2
    assert "data.path=tiny/nothing is not a file, and did not load as a Hugging Face dataset" in command.err
