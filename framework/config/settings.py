"""The types of a run's settings. Their defaults and descriptions are in `conf/`.

A field has a default here only if `conf/` has no place for it, or if code builds its class without a config.
"""

import datetime
import math
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator, ConfigDict, Field, with_config

Count = Annotated[int, Field(ge=1, le=10**9, strict=True)]
CountOrZero = Annotated[int, Field(ge=0, strict=True)]
Pieces = Annotated[Count, Field(le=4096)]
"""A count of ranks, layers or the like, for each of which something is built. The bound catches a typo early."""
Size = Annotated[Count, Field(le=2**24)]
"""A width, or a count of tokens that are held at once."""
Positive = Annotated[float, Field(gt=0, le=1e30, allow_inf_nan=False)]
NonNegative = Annotated[float, Field(ge=0, le=1e30, allow_inf_nan=False)]
"""These two stay well within what fp32 can hold."""
Fraction = Annotated[float, Field(ge=0, le=1)]
Decay = Annotated[float, Field(ge=0, lt=1)]
Text = Annotated[str, BeforeValidator(lambda value: str(value) if type(value) in (int, float) else value)]
"""A name, even if it looks like a number on the command line."""

_SHORT_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
DType = Annotated[
    Literal["float32", "bfloat16", "float16"], BeforeValidator(lambda name: _SHORT_DTYPES.get(str(name), name))
]

Reduction = Literal["sum", "mean", "max", "min", "norm"]

Component = dict[str, Any]
"""A swappable part: the `_target_` that names its class, and that class's arguments."""


@dataclass(frozen=True)
class ModelSettings:
    path: Text | None
    architecture: dict[str, Any] | None
    revision: Text | None = None
    config_overrides: dict[str, Any] | None = None
    family: Text | None = None
    new_tokens: list[Annotated[Text, Field(min_length=1)]] = field(default_factory=list)


@dataclass(frozen=True)
class NoPeft:
    method: Literal["none"] = "none"


@dataclass(frozen=True)
class Lora:
    method: Literal["lora"]
    rank: Pieces
    alpha: Positive
    target_modules: Annotated[list[str], Field(min_length=1)] | Literal["all-linear"]
    lr_ratio: Positive
    _: KW_ONLY
    dropout: Decay = 0.0
    modules_to_save: list[str] = field(default_factory=list)
    rank_pattern: dict[str, Pieces] | None = None
    alpha_pattern: dict[str, Positive] | None = None


@dataclass(frozen=True)
class QLora(Lora):
    method: Literal["qlora"]  # type: ignore[assignment]


@dataclass(frozen=True)
class LuLora(Lora):
    method: Literal["lu_lora"]  # type: ignore[assignment]
    final_layer_index: CountOrZero | None
    local_lr: NonNegative
    local_lr_ratio: Positive


Peft = Annotated[NoPeft | Lora | QLora | LuLora, Field(discriminator="method")]


@dataclass(frozen=True)
class Columns:
    prompt: Text | None = None
    response: Text | None = None
    system: Text | None = None
    messages: Text | None = None
    score: Text | None = None
    rejected: Text | None = None
    input: Text | None = None
    history: Text | None = None
    tools: Text | None = None


@dataclass(frozen=True)
class DataEntry:
    """One item of `data.path`, `data.val_path` or `data.test_path`, with the settings that it has for itself."""

    path: Text
    name: Text | None = None
    weight: Annotated[Positive, Field(le=10**6)] | None = None
    max_samples: Count | None = None
    columns: Columns | None = None
    filter: dict[Text, Any] | None = None
    system: Text | None = None
    revision: Text | None = None


DataPaths = Text | list[Text | dict[str, Any]] | dict[str, Any]
"""A path or a `DataEntry`, a list of those, or a mapping from names to any of these."""


IdentifierKind = Literal["email", "phone", "card", "iban", "person", "address", "number", "ip", "credential"]


@dataclass(frozen=True)
class PseudonymSettings:
    """What `data.pseudonyms` replaces. The names, the patterns and the key are files, since settings get shared."""

    kinds: list[IdentifierKind] | Literal["all"] = field(default_factory=list)
    names: Text | None = None
    patterns: Text | None = None
    key_file: Text | None = None
    models: list[Text] = field(default_factory=list)
    labels: dict[Text, IdentifierKind | Literal["place"] | None] = field(default_factory=dict)
    device: Literal["cpu", "cuda"] = "cpu"


@dataclass(frozen=True)
class DataSettings:
    path: DataPaths
    val_path: DataPaths | None
    test_path: DataPaths | None
    val_fraction: Annotated[float, Field(ge=0, lt=1)]
    max_length: Annotated[int, Field(ge=2)] | None
    too_long: Literal["refuse", "truncate", "drop"] | None
    shuffle: bool
    columns: Columns
    encoding: Text
    template: Text | None
    template_args: dict[str, Any]
    unrenderable: Literal["refuse", "drop"]
    corrupt_steps: list[Count]
    cache_dir: Text | None
    revision: Text | None
    max_samples: Count | None
    system: Text | None
    min_score: Annotated[float, Field(allow_inf_nan=False)] | None
    template_date: datetime.date | None
    parse_special_tokens: bool
    on_change: Literal["refuse", "resume"]
    pseudonyms: PseudonymSettings
    filter: dict[Text, Any]
    fields: list[Text]

    def with_length_rule(self) -> "DataSettings":
        """Fills in `too_long`, and the length at which samples are cut or dropped if only that is asked for."""
        too_long = self.too_long or ("truncate" if self.max_length else "refuse")
        return replace(self, too_long=too_long, max_length=self.max_length or (None if too_long == "refuse" else 2048))

    def longest(self, model_limit: int) -> int:
        """The most tokens that a sample may have."""
        return min(self.with_length_rule().max_length or model_limit, model_limit)


@dataclass(frozen=True)
class TrainerSettings:
    steps: Count | None
    epochs: Annotated[Positive, Field(le=10**6)] | None
    batch_size: Annotated[Count, Field(le=2**20)]
    share_prefixes: bool
    skip_train: bool
    resume: Text | None
    checkpoint_dir: Text | None
    cloud_checkpoint_dir: Text | None
    timeout_s: Annotated[Positive, Field(le=10**6)]
    device: Literal["auto", "cpu", "cuda"]
    threads: Pieces | Literal["auto"]
    peak_tflops: Positive | None
    kernels: Literal["auto", "reference", "fast"]
    share_gpus: bool

    def total_steps(self, samples: int) -> int:
        """The length of a run over a dataset of so many training samples."""
        if self.skip_train:
            return 0
        return self.steps or math.ceil((self.epochs or 1) * samples / self.batch_size)


@dataclass(frozen=True)
class ParallelismSettings:
    pp: Annotated[Count, Field(le=256)]
    layers: list[CountOrZero] | Literal["auto"]
    microbatches: Pieces | Literal["auto"]
    microbatch_tokens: Size | Literal["auto"]
    recompute: bool
    tp: Pieces
    sequence_parallel: bool
    cp: Pieces
    dp: Pieces
    ep: Pieces
    zero_stage: Annotated[int, Field(ge=0, le=3, strict=True)]
    optimizer_replicas: Pieces
    elastic: bool
    regrow_after_s: Annotated[Positive, Field(le=10**6)] | None
    schedule: Component
    edge_tp: Pieces = 1  # Only a schedule with a link has the edge's sizes.
    edge_dp: Pieces = 1
    edge_cp: Pieces = 1


@dataclass(frozen=True)
class ParameterGroup:
    """An entry of `optimizer.groups`."""

    pattern: Text
    lr_ratio: NonNegative = 1.0
    weight_decay: NonNegative | None = None
    frozen: bool = False


@dataclass(frozen=True)
class OptimizerSettings:
    algorithm: Component
    clip: Component
    lr_schedule: Component
    groups: list[ParameterGroup]
    works_on: Literal["auto", "shards", "tensors"]


@dataclass(frozen=True)
class LossScaleSettings:
    initial: Positive
    growth_interval: Count
    minimum: Positive


@dataclass(frozen=True)
class PrecisionSettings:
    dtype: DType | Literal["auto"]
    param_dtype: DType
    lower_precision_safe_modules: list[str]
    loss_scale: LossScaleSettings
    fp8: bool

    def resolved(self, has_bf16: bool) -> "PrecisionSettings":
        """Resolves `dtype=auto` to bfloat16 if the site's GPUs have it, and else to float32."""
        return replace(self, dtype="bfloat16" if has_bf16 else "float32") if self.dtype == "auto" else self

    @property
    def name(self) -> str:
        """The name of this `precision=` option, such as `bf16`."""
        return "fp8" if self.fp8 else {long: short for short, long in _SHORT_DTYPES.items()}.get(self.dtype, self.dtype)

    @property
    def product_bytes(self) -> int:
        """The bytes of an element of a matrix product's inputs and outputs."""
        return 4 if self.dtype == "float32" else 2

    @property
    def param_bytes(self) -> int:
        """The bytes of an element of the weights, and of the hidden states between stages."""
        return 4 if self.param_dtype == "float32" else 2


@dataclass(frozen=True)
class LinkSettings:
    site: Literal["both", "edge", "cloud"]
    address: Text | None
    certs: Text | None
    stay: bool
    models: list[Text]
    leave_shards: bool
    codec: Component
    noise: NonNegative
    max_frame_mb: Annotated[Positive, Field(le=10**6)]
    delay_ms: Annotated[NonNegative, Field(le=10**6)]
    mbit_per_s: Positive | None
    peer_name: Text | None
    streams: Annotated[int, Field(ge=1, le=32, strict=True)] | Literal["auto"]
    cloud_may_read: Literal["text", "pseudonyms"] | None


class Sampling(NamedTuple):
    """How generation chooses a token. At a temperature of 0 it takes the most likely one."""

    temperature: NonNegative = 0.0
    top_k: Count | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0


class Rollouts(NamedTuple):
    """What becomes of each prompt, for an objective that trains on the model's own answers."""

    answers: int
    max_tokens: int
    updates: int
    """The steps that each batch of answers is used for."""
    needs_expected: bool
    """Whether the answers are compared with the data's."""
    needs_reference: bool


@dataclass(frozen=True)
class RankSettings:
    """What every rank is told. It holds nothing about the data, so the cloud may have it."""

    seed: Annotated[CountOrZero, Field(lt=2**64)]
    model: ModelSettings
    peft: Peft
    trainer: TrainerSettings
    parallelism: ParallelismSettings
    optimizer: OptimizerSettings
    precision: PrecisionSettings
    link: LinkSettings
    objective: Component
    worker_callbacks: dict[str, Component] = field(default_factory=dict, kw_only=True)


@with_config(ConfigDict(extra="forbid"))
@dataclass(frozen=True)
class Settings(RankSettings):
    """All the settings of a run. Only the launcher and the leader see them."""

    data: DataSettings
    callbacks: dict[str, Component] = field(default_factory=dict)

    def for_ranks(self) -> RankSettings:
        return RankSettings(**{shared.name: getattr(self, shared.name) for shared in fields(RankSettings)})


def flatten(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Flattens a config to the dotted keys that the command line uses."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) and value else {f"{prefix}{key}": value}
    return flat
