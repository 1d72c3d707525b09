import json
import re

import pytest
import torch
from transformers import AutoTokenizer

from framework import UserError
from framework.audit.secrets import PlantedData
from framework.cli.audit import main
from tests import oracle


def audit(tmp_path, *arguments):
    assert main(["+exp=ldt_sft", "--depths=", "--to", str(tmp_path / "audit.png"), *arguments]) == 0
    return json.loads((tmp_path / "audit.png.json").read_text())


def whole(found, side, what="secrets"):
    return {kind: counts[what] for kind, counts in found["secrets"][side]["kinds"].items()}


@pytest.mark.slow
def test_the_probe_recovers_text_after_one_smollm2_layer_where_the_lookup_fails(smollm2, tmp_path, capsys):
    found = audit(tmp_path, "--samples=3", "--practice-tokens=6144", "--secrets=2")
    (cut,), control = found["cuts"], found["control"]
    assert (cut["first_layers"], cut["last_layers"]) == (1, 1)
    assert cut["probe"] > 0.9
    assert cut["lookup"] < 0.05
    assert cut["gradient"] > 0.5 > 2 * control["gradient"]
    assert control["prediction"] < cut["prediction"] < cut["probe_of_answers"]
    assert [found["secrets"][side]["kinds"]["card number"]["secrets"] for side in ("without", "with")] == [2, 0]
    assert "lower bound" in capsys.readouterr().out
    assert (tmp_path / "audit.png").read_bytes().startswith(b"\x89PNG")


def test_it_attacks_the_tensors_after_noise(tmp_path):
    tiny = "model=tiny", "parallelism.layers=[0,8,0]", "--samples=4", "--practice-tokens=4096"
    found = [audit(tmp_path, *tiny, f"link.noise={level}", "--secrets=1") for level in (0, 100)]
    (bare,), (noisy,) = (each["cuts"] for each in found)
    assert [sum(whole(each, "without").values()) for each in found] == [8, 0]
    assert bare["lookup"] == 1  # With no layer on the edge, the embeddings themselves cross.
    assert min(bare["probe"], bare["gradient"]) > 0.9
    assert max(noisy["lookup"], noisy["probe"], noisy["gradient"]) < 0.15


def test_it_attacks_the_tensors_after_the_codec(tmp_path):
    tiny = "model=tiny", "parallelism.layers=[0,8,0]", "--samples=4", "--practice-tokens=4096"
    (found,) = audit(tmp_path, *tiny, "link.codec._target_=tests.plugins.FirstChannels", "--secrets=0")["cuts"]
    assert max(found["lookup"], found["probe"], found["gradient"]) < 0.5


def test_pseudonyms_hide_the_secrets_of_their_kinds_and_no_others(tmp_path):
    """With no layer on the edge, the cloud reads all that is sent."""
    tiny = "model=tiny", "parallelism.layers=[0,8,0]", "--samples=2", "--practice-tokens=4096", "--secrets=3"
    found = audit(tmp_path, *tiny)
    assert list(whole(found, "without").values()) == [3] * 8
    assert list(whole(found, "with").values()) == [0] * 6 + [3] * 2
    assert list(whole(found, "with", "stand_ins").values()) == [3] * 6 + [0] * 2

    (tmp_path / "data.csv").write_text("q,a\nIs T-123456 done?,Yes\nAnd the next,No\n")
    (tmp_path / "patterns").write_text(r"T-\d+")
    own = "kinds=[iban]", f"patterns={tmp_path}/patterns", f"key_file={tmp_path}/key"
    found = audit(tmp_path, *tiny, f"data.path={tmp_path}/data.csv", *(f"data.pseudonyms.{each}" for each in own))
    assert [kind for kind, count in whole(found, "with").items() if count < 3] == ["IBAN", "own pattern"]
    assert "listed name" not in whole(found, "with")
    assert found["secrets"]["with"]["val_loss"] is None


def test_the_losses_are_those_of_transformers_on_the_planted_samples(tmp_path, models, uneven, monkeypatch):
    sides, original = [], PlantedData.of
    monkeypatch.setattr(PlantedData, "of", lambda *given: sides.append(original(*given)) or sides[-1])
    run = f"model.path={models['shallow']}", f"data.path={uneven}/train.jsonl", f"data.val_path={uneven}/val.jsonl"
    run += "optimizer/clip=none", "optimizer/lr_schedule=constant", "optimizer.lr=1e-3"
    run += "optimizer.weight_decay=0", "trainer.peak_tflops=1"
    found = audit(tmp_path, *run, "--practice-tokens=1024", "--secrets=1", "--steps=1")

    def loss(model, samples):
        total = 0
        for tokens, mask in ((torch.tensor(s.tokens, dtype=torch.long), torch.tensor(s.mask)) for s in samples):
            logits = model(tokens[None]).logits[0, :-1][mask[1:]]
            total += torch.nn.functional.cross_entropy(logits, tokens[mask], reduction="sum")
        return total / sum(sample.mask.sum() for sample in samples)

    tokenizer = AutoTokenizer.from_pretrained(models["shallow"])
    for data, figures in zip(sides, found["secrets"].values(), strict=True):
        assert re.search(r"\w Write to \S+@\w+\.com\.<\|im_end\|>", tokenizer.decode(data.val[0].tokens))
        model = oracle.load(models["shallow"])
        assert figures["val_loss"] == pytest.approx(loss(model, data.val).item(), rel=1e-5)
        loss(model, data.train).backward()
        torch.optim.Adam(model.parameters(), lr=1e-3).step()
        assert figures["trained_val_loss"] == pytest.approx(loss(model, data.val).item(), rel=1e-4)


def test_a_run_without_a_link_has_nothing_to_audit():
    with pytest.raises(UserError, match="parallelism=ldt"):
        main(["model=tiny"])
