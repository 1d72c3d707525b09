"""Every overlay composes with every option, and every promised key can be set without a +."""

import pytest

import framework
from framework.launch.checks import check_settings
from framework.launch.config import CONF, choices, compose, read_settings, resolve
from framework.settings import flatten

OVERLAYS = [[], *([f"+exp={file.stem}"] for file in sorted(CONF.glob("exp/*.yaml")))]
GROUPS = {
    folder.relative_to(CONF).as_posix(): sorted(file.stem for file in folder.glob("*.yaml"))
    for folder in sorted({file.parent for file in CONF.rglob("*/*.yaml")})
    if not {"exp", "hydra"} & set(folder.relative_to(CONF).parts)
}
MIXES = [
    {group: options[turn % len(options)] for group, options in GROUPS.items()}
    for turn in range(max(map(len, GROUPS.values())))
]
"""Each has an option of every group, and every option is in one."""
KEYS = """seed model.path data.path data.val_path data.test_path data.max_length data.shuffle data.val_fraction
data.columns.prompt data.columns.response trainer.steps trainer.epochs trainer.batch_size trainer.skip_train
trainer.resume parallelism.elastic
trainer.timeout_s trainer.device parallelism.pp parallelism.layers parallelism.microbatches
parallelism.microbatch_tokens parallelism.tp parallelism.dp parallelism.zero_stage parallelism.optimizer_replicas
precision.lower_precision_safe_modules precision.param_dtype
optimizer.lr optimizer.betas optimizer.eps optimizer.weight_decay optimizer.clip.ema_decay optimizer.clip.norm_type
optimizer.clip.max_norm link.delay_ms link.mbit_per_s"""


@pytest.mark.parametrize("mix", MIXES, ids=lambda mix: " ".join(mix.values()))
@pytest.mark.parametrize("overlay", OVERLAYS, ids=str)
def test_every_overlay_composes_with_every_option(overlay, mix, models):
    chosen = [f"callbacks=[{name}]" if group == "callbacks" else f"{group}={name}" for group, name in mix.items()]
    config = resolve(compose([*overlay, *chosen, f"model.path={models['tied']}"]))
    check_settings(read_settings(config))
    assert flatten(config).keys() >= set(KEYS.split())
    assert all(mix[group].startswith(name) for group, name in choices(config).items())


def test_every_public_name_imports():
    assert [getattr(framework, name).__name__ for name in framework.__all__] == framework.__all__
