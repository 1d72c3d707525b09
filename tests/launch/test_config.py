"""Every overlay composes with every option, and every promised key can be set without a +."""

import pytest
import transformers
from omegaconf import OmegaConf

import framework
from framework.config.composition import CONF, choices, compose, read_settings, resolve
from framework.config.settings import flatten
from framework.launch.checks.settings import check_settings
from framework.runs.folder import RunFolder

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
parallelism.cp parallelism.ep model.config_overrides
precision.lower_precision_safe_modules precision.param_dtype
optimizer.lr optimizer.betas optimizer.eps optimizer.weight_decay optimizer.clip.ema_decay optimizer.clip.norm_type
optimizer.clip.max_norm link.delay_ms link.mbit_per_s"""


@pytest.fixture(scope="module")
def divisible(tmp_path_factory):
    """The config of a model that every overlay's sizes divide."""
    shape = {"hidden_size": 64, "num_hidden_layers": 8, "num_attention_heads": 16, "num_experts": 8}
    transformers.Qwen3MoeConfig(**shape).save_pretrained(folder := tmp_path_factory.mktemp("divisible"))
    return folder


@pytest.mark.parametrize("mix", MIXES, ids=lambda mix: " ".join(mix.values()))
@pytest.mark.parametrize("overlay", OVERLAYS, ids=str)
@pytest.mark.sampled(30)
def test_every_overlay_composes_with_every_option(overlay, mix, divisible):
    chosen = [f"callbacks=[{name}]" if group == "callbacks" else f"{group}={name}" for group, name in mix.items()]
    config = resolve(compose([*overlay, *chosen, f"model.path={divisible}"]))
    check_settings(read_settings(config))
    assert all(any(f"{name}.".startswith(f"{key}.") for name in flatten(config)) for key in KEYS.split())
    assert all(mix[group].replace("default", "tensorwise").startswith(name) for group, name in choices(config).items())


def test_every_public_name_imports():
    assert [getattr(framework, name).__name__ for name in framework.__all__] == framework.__all__


@pytest.fixture
def own_conf(tmp_path):
    """Options with shipped names, and a config.yaml that belongs to something else."""
    fixed = OmegaConf.load(CONF / "optimizer/clip/fixed.yaml")
    files = {
        "optimizer/clip/fixed.yaml": {**fixed, "max_norm": 7},
        "optimizer/clip/zclip.yaml": {**fixed, "max_norm": 9},
        "config.yaml": {"unrelated": True},
    }
    (tmp_path / "conf/optimizer/clip").mkdir(parents=True)
    for name, content in files.items():
        OmegaConf.save(content, tmp_path / "conf" / name)
    return tmp_path / "conf"


def test_a_users_option_wins_over_a_shipped_one_in_compose(own_conf):
    own, shipped = (framework.compose(["optimizer/clip=fixed"], folder) for folder in (own_conf, None))
    assert own.optimizer.clip.max_norm == 7 != shipped.optimizer.clip.max_norm
    assert own.trainer == shipped.trainer and "unrelated" not in own


def test_a_users_option_wins_in_a_run_and_in_a_sweep(own_conf, horseshoe, tmp_path):
    small = "model=tiny", "model.architecture.num_layers=1", "trainer.steps=1", "trainer.batch_size=1", "callbacks=[]"
    command = "train", "--config-dir", own_conf, *small
    assert horseshoe(*command, "optimizer/clip=fixed", f"hydra.run.dir={tmp_path}/run") == 0
    assert horseshoe(*command, "-m", "optimizer/clip=fixed,zclip", f"hydra.sweep.dir={tmp_path}/sweep") == 0
    runs = [RunFolder(tmp_path / name) for name in ("run", "sweep/0", "sweep/1")]
    assert [run.metrics()[-1]["clip/max_norm"] for run in runs] == [7, 7, 9]


@pytest.mark.parametrize("command", ["plan", "data", "audit", "doctor"])
def test_a_users_option_wins_in_the_other_commands(own_conf, horseshoe, capsys, command):
    (own_conf / "peft").mkdir()
    (own_conf / "peft/none.yaml").write_text("method: my_own")
    assert horseshoe(command, "--config-dir", own_conf, "model=tiny") == 2
    assert "my_own" in capsys.readouterr().err
