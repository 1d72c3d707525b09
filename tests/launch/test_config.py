"""Every overlay composes with every option, and every promised key can be set without a +."""

import re

import pytest
import transformers
from omegaconf import OmegaConf

import framework
from framework.config.composition import CONF, choices, compose, read_settings, resolve
from framework.config.settings import Lora, ModelSettings, PseudonymSettings, flatten
from framework.launch.checks.settings import check_settings
from framework.runs.folder import RunFolder
from tests.helpers import ROOT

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
    folder = tmp_path_factory.mktemp("divisible")
    transformers.Qwen3MoeConfig(**shape).save_pretrained(folder)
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


PUBLIC = """Action AdaptiveGradClipInfo BadState Callback ClipPolicy Codec Costs Kind LrSchedule ModelFamily Objective
RankView RunFailed Schedule StepSummary SupervisedTokens Trainer UserError WorkerCallback compose train"""


def test_the_public_names_import_and_are_those_that_the_manual_lists():
    assert [getattr(framework, name).__name__ for name in framework.__all__] == framework.__all__
    assert set(PUBLIC.split()) <= set(framework.__all__)
    page = (ROOT / "docs/extending.md").read_text()
    assert [name for name in framework.__all__ if not re.search(rf"`(framework\.)?{name}`", page)] == []


def test_the_defaults_of_classes_that_code_builds_are_those_in_conf():
    settings = read_settings(resolve(compose(["peft=lora"])))
    peft = settings.peft
    assert settings.model == ModelSettings(settings.model.path, None)
    assert settings.data.pseudonyms == PseudonymSettings(models=["openai/privacy-filter", "dslim/bert-base-NER"])
    assert peft == Lora("lora", peft.rank, peft.alpha, peft.target_modules, peft.lr_ratio)


def test_an_optimizer_of_ones_own_needs_only_its_arguments(tmp_path):
    (tmp_path / "optimizer").mkdir()
    (tmp_path / "optimizer/sgd.yaml").write_text("_target_: torch.optim.SGD\nlr: 0.1\n")
    optimizer = read_settings(resolve(compose(["optimizer=sgd"], tmp_path))).optimizer
    assert (optimizer.algorithm, optimizer.groups) == ({"_target_": "torch.optim.SGD", "lr": 0.1}, [])


def test_a_config_folder_that_does_not_exist_is_refused(tmp_path):
    with pytest.raises(framework.UserError, match=r"config-dir=.*nowhere"):
        compose([], tmp_path / "nowhere")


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
