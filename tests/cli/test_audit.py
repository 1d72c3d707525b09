import json

import pytest

from framework import UserError
from framework.cli.audit import main


def audit(tmp_path, *arguments):
    assert main(["+exp=ldt_sft", "--depths=", "--to", str(tmp_path / "audit.png"), *arguments]) == 0
    return json.loads((tmp_path / "audit.png.json").read_text())


def test_the_probe_recovers_text_after_one_smollm2_layer_where_the_lookup_fails(smollm2, tmp_path, capsys):
    found = audit(tmp_path, "--samples=3", "--practice-tokens=6144")
    (cut,), control = found["cuts"], found["control"]
    assert (cut["first_layers"], cut["last_layers"]) == (1, 1)
    assert cut["probe"] > 0.9
    assert cut["lookup"] < 0.05
    assert cut["gradient"] > 0.5 > 2 * control["gradient"]
    assert control["prediction"] < cut["prediction"] < cut["probe_of_answers"]
    assert "lower bound" in capsys.readouterr().out
    assert (tmp_path / "audit.png").read_bytes().startswith(b"\x89PNG")


def test_it_attacks_the_tensors_after_noise(tmp_path):
    tiny = "model=tiny", "parallelism.layers=[0,8,0]", "--samples=4", "--practice-tokens=4096"
    (bare,), (noisy,) = (audit(tmp_path, *tiny, f"link.noise={level}")["cuts"] for level in (0, 100))
    assert bare["lookup"] == 1  # With no layer on the edge, the embeddings themselves cross.
    assert min(bare["probe"], bare["gradient"]) > 0.9
    assert max(noisy["lookup"], noisy["probe"], noisy["gradient"]) < 0.15


def test_it_attacks_the_tensors_after_the_codec(tmp_path):
    tiny = "model=tiny", "parallelism.layers=[0,8,0]", "--samples=4", "--practice-tokens=4096"
    (found,) = audit(tmp_path, *tiny, "link.codec._target_=tests.plugins.FirstChannels")["cuts"]
    assert max(found["lookup"], found["probe"], found["gradient"]) < 0.5


def test_a_run_without_a_link_has_nothing_to_audit():
    with pytest.raises(UserError, match="nothing leaves the machine"):
        main(["model=tiny"])
