"""What goes wrong only on machines with GPUs, as far as it can be staged without one."""

import multiprocessing
import os
import time

import pytest

from framework.launch.rank.fork_server import _tuned_allocator
from framework.launch.rank.watchdog import Failure, Heartbeat, Watchdog
from tests.helpers import Command
from tests.plugins import callback


def test_extensions_that_would_initialise_cuda_are_not_imported(tmp_path, uneven):
    for name in "transformer_engine", "flash_attn", "apex", "flashinfer", "deep_ep", "grouped_gemm":
        (tmp_path / name).mkdir()
        (tmp_path / name / "__init__.py").write_text(f"open({str(tmp_path / 'imported')!r}, 'a').write('{name} ')\n")
    settings = "model=tiny_mla", f"data.path={uneven}/train.jsonl", "trainer.steps=1", "callbacks=[]"
    command = Command("train", *settings, f"hydra.run.dir={tmp_path}/run", env={"PYTHONPATH": str(tmp_path)}).wait()
    assert not (tmp_path / "imported").exists(), (tmp_path / "imported").read_text()
    assert command.code == 0, command.err


@pytest.mark.parametrize("own", [None, "", "glibc.malloc.mxfast=64"])
def test_the_tunables_have_no_empty_entry_and_the_users_come_last(monkeypatch, own):
    monkeypatch.setenv("GLIBC_TUNABLES", own or "")
    if own is None:
        monkeypatch.delenv("GLIBC_TUNABLES")
    with _tuned_allocator():
        entries = os.environ["GLIBC_TUNABLES"].split(":")
    assert all(entries) and entries[-1] == (own or "glibc.malloc.mxfast=0")
    assert os.environ.get("GLIBC_TUNABLES") == own


def test_on_one_machine_nccl_listens_on_loopback(train, monkeypatch):
    monkeypatch.delenv("NCCL_SOCKET_IFNAME", raising=False)
    run = train(*callback("Environment", name="NCCL_SOCKET_IFNAME"))
    assert (run.path / "variable").read_text() == "lo"


def behind_a_stalled_device(pipe):
    """As under NCCL with a dead peer: the device finishes nothing, and the host waits at some line of ours."""
    Watchdog(pipe).watch_device(lambda: time.sleep(1000), rank=3, timeout_s=2)
    time.sleep(1000)


def test_a_rank_whose_device_stalls_is_not_taken_for_the_culprit_and_times_out():
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=behind_a_stalled_device, args=(theirs,))
    process.start()
    try:
        messages = [ours.recv()]
        while not isinstance(messages[-1], Failure):
            messages.append(ours.recv())
    finally:
        process.kill()
    assert messages[0].location and messages[-2] == Heartbeat(None, None)
    assert messages[-1].rank == 3
    assert "trainer.timeout_s" in messages[-1].description
