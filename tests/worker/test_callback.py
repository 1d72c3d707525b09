"""Worker callbacks, against the gradients of a plain `transformers` model."""

import pytest

from framework import UserError
from tests import oracle


@pytest.mark.parametrize(
    ("settings", "within"),
    [
        ("parallelism=ldt parallelism.tp=2 parallelism.dp=2 parallelism.zero_stage=2", 1e-5),
        ("parallelism=pp parallelism.dp=2", 1e-5),  # The tied embedding has four copies.
        ("precision=fp16 precision.loss_scale.initial=1024", 2**-7),
    ],
)
def test_each_layers_gradient_norm_under_any_layout(train, models, uneven, settings, within):
    model = oracle.load(models["shallow"])
    oracle.mean_loss(model, oracle.batch(oracle.read_samples(uneven / "train.jsonl", models["shallow"]), 0)).backward()
    modules = {"embedding.word_embeddings": model.model.embed_tokens, "final_layernorm": model.model.norm}
    modules |= {f"layers.{index}": layer for index, layer in enumerate(model.model.layers)}
    expected = {
        f"worker/grad_norms/{name}": oracle.flat(weight.grad for weight in module.parameters()).norm().item()
        for name, module in modules.items()
    }
    common = *oracle.overrides(models["shallow"], uneven), "trainer.steps=1", "callbacks=[]"
    (row,) = train(*common, *settings.split(), "worker_callbacks=[grad_norms]").metrics()
    assert {name: row[name] for name in row if name.startswith("worker/")} == pytest.approx(expected, rel=within)


def test_it_runs_on_every_rank_and_sees_each_number_once_unless_it_asks_for_duplicates(train, models):
    counting = "+worker_callbacks.count._target_=tests.plugins.CountParameters"
    rows = train(f"model.path={models['untied']}", "parallelism=pp", "parallelism.dp=2", counting).metrics()
    size = oracle.load(models["untied"]).num_parameters()
    counts = [[row[f"worker/count/{name}"] for name in ("steps", "once", "all")] for row in rows]
    assert counts == [[4, size, 2 * size], [8, size, 2 * size]]


def test_a_leaders_callback_is_refused_before_launch(train):
    with pytest.raises(UserError, match="is not a WorkerCallback"):
        train("+worker_callbacks.diary._target_=tests.plugins.Diary")
