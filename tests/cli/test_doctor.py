import re
from dataclasses import replace

import pytest

from framework.cli import doctor
from framework.errors import HorseshoeError
from framework.launch.collectives import try_collectives
from framework.model.ops import selection
from framework.model.ops.kernels import REFERENCE


def test_a_kernel_that_is_wrong_fails_the_doctor_and_one_that_is_missing_does_not(horseshoe, monkeypatch, capfd):
    def doubled(both):
        return 2 * REFERENCE.swiglu(both)

    arguments = "doctor", "model=tiny", "trainer.device=cpu"
    assert horseshoe(*arguments) == 0
    out = capfd.readouterr().out
    assert re.search(r"python 3.* torch 2.* megatron-core 0.16.1", out)
    assert re.search(r"attention +missing", out) and re.search(r"swiglu +ok +\S+ +[\d.]+ +[\d.]+ +[\d.]+x", out)

    for module in selection, doctor:
        monkeypatch.setattr(module, "FAST", replace(REFERENCE, swiglu=doubled))
    assert horseshoe(*arguments) == 1
    out, err = capfd.readouterr()
    assert re.search(r"swiglu +mismatch +1.0e\+00", out) and "swiglu" in err


def test_the_collectives_are_right_between_any_number_of_ranks():
    collectives = try_collectives(["cpu"] * 3, timeout_s=120)
    assert len(collectives) == 5 and all(each.is_right and each.bytes_per_second > 0 for each in collectives)


@pytest.mark.parametrize(
    ("devices", "timeout_s", "message"),
    [(["cpu", "cuda:99"], 120, "rank 1 failed"), (["cpu", "cpu"], 1e-3, "timeout_s=0.001|failed")],
)
def test_a_rank_that_fails_or_hangs_is_reported(devices, timeout_s, message):
    with pytest.raises(HorseshoeError, match=message):
        try_collectives(devices, timeout_s)


@pytest.mark.cuda
@pytest.mark.simulated
def test_on_a_gpu_it_names_what_triton_lacks(horseshoe, monkeypatch, tmp_path, capfd):
    monkeypatch.setattr(doctor.sysconfig, "get_path", lambda name: str(tmp_path))
    monkeypatch.setitem(selection.CHECK_TOKENS, "cuda", 203)
    assert horseshoe("doctor", "model=tiny") == 0
    out, err = capfd.readouterr()
    assert "Python.h" in err and re.search(r"cached_attention +ok", out)
