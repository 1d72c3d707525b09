"""Every command that the leader gives, with the type of its reply. `worker/` has a handler for each."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Literal, NamedTuple

from pydantic import AfterValidator, Field

from framework.config.settings import Count, CountOrZero, Decay, DType, Positive, Sampling
from framework.layout.memory import MemoryDemand
from framework.link.codecs import AutoOption
from framework.model.nn.kv_cache import SharedPrefix
from framework.model.spec.forest import Forest
from framework.protocol.messages import Command, Query
from framework.protocol.step_statistics import RankStatistics
from framework.runs.schemas import RankInfo
from framework.schedules.spans import Span

Forests = Annotated[list[Annotated[Forest, AfterValidator(Forest.checked)]], Field(min_length=1)]
"""The shape of each microbatch. The leader's own site also gets the `tokens` and `targets`, as tensors."""


OBJECTIVE = "objective"
"""The tensor of a client's `TrainStep` that has the bytes of another objective than the run's."""


class Fault(NamedTuple):
    site: str
    reason: str


# Training


@dataclass(frozen=True)
class TrainStep(Query[RankStatistics], kind="train_step"):
    """Runs the forward and backward passes, and reduces the gradients. It or `OptimizerStep` must follow."""

    step: int
    forests: Forests
    order: list[str]
    """The actions of each pipeline rank."""
    norm_type: float
    loss_scale: float
    with_tensor_norms: bool = False
    earlier_share: Decay = 0.0
    """If the ranks still hold the gradients of earlier samples of this step, their share in the result."""


@dataclass(frozen=True)
class OptimizerStep(Command, kind="optimizer_step"):
    """Applies the clipping decision. It has no reply, so the next step can start while it is on its way."""

    step: int
    lr: float
    divisor: float
    """The gradients are divided by it: the loss scale times the clip coefficient."""
    dropped: bool
    tensor_divisors: Sequence[tuple[CountOrZero, float]] = ()
    """The numbers of the logical tensors that have a further divisor, each with that divisor."""
    overflowed: bool = False
    """Whether it is dropped because the loss scale was too high, and not by the clipping policy."""


class EvaluationSums(NamedTuple):
    """One rank's share of a round of an evaluation."""

    objective: dict[str, float]
    top_tokens: float
    """The number of targets that are the most likely token."""
    log_likelihood: float


@dataclass(frozen=True)
class Evaluate(Query[EvaluationSums], kind="evaluate"):
    """Asks the ranks with the head for the sums of the objective's loss and metrics."""

    step: int
    forests: Forests


@dataclass(frozen=True)
class GetLogProbs(Query[tuple[int, list[float]]], kind="get_log_probs"):
    """Asks them for the number of each microbatch, with the log-probability of each of its supervised tokens."""

    step: int
    forests: Forests
    temperature: Positive = 1.0
    reference: bool = False
    """Whether to use the weights with which the run began."""


class NextToken(NamedTuple):
    sample: int
    token: int
    log_prob: float
    """At the sampling temperature, or at 1 if that is 0, and before `top_k` and `top_p`."""
    entropy: float
    """That of the same distribution, or 0 at a temperature of 0."""


class CacheSize(NamedTuple):
    """The room for the keys and values of one replica's samples."""

    slots: Count
    capacity: Count
    """The tokens that a slot holds."""


@dataclass(frozen=True)
class Generate(Query[NextToken], kind="generate"):
    """Asks them for the next token of each sample. Each replica has one microbatch."""

    step: int
    forests: Forests
    """The samples' new tokens, with no branch. Samples share through the cache, also with those of earlier rounds."""
    samples: list[list[CountOrZero | None]]
    """Their numbers, or `None` for a dummy. Those of the last `Generate` go on, and are forgotten if left out."""
    prefixes: list[list[SharedPrefix]]
    """For each replica, what its new samples take from others."""
    new_cache: CacheSize | None
    """If these are all new prompts, the size of each replica's cache from now on."""
    sampling: Sampling


@dataclass(frozen=True)
class ChooseCodec(Command, kind="choose_codec"):
    """Says what `link/codec=auto` stands for in this run."""

    name: AutoOption


class KeepSnapshotsOnGpu(Command, kind="keep_snapshots_on_gpu"):
    """Says that the GPUs have room for the `snapshot_bytes` of their `MemoryDemand`."""


class Shutdown(Command, kind="shutdown"):
    """Ends the job."""


# Inspection


class Ping(Query[float], kind="ping", root_only=True):
    """Asks for the time on the cloud's clock."""


class GetRankInfo(Query[RankInfo], kind="get_rank_info"):
    """Asks where each rank runs."""


class GetGpuId(Query[str | None], kind="get_gpu_id"):
    """Asks every rank for an id that is equal for those that share a GPU. A rank on a CPU has none."""


class MeasurePeakFlops(Query[Positive], kind="measure_peak_flops"):
    """Asks each rank to time a matrix product."""


@dataclass(frozen=True)
class GetMemoryDemand(Query[MemoryDemand], kind="get_memory_demand"):
    """Asks what memory each rank has, and what it would need for steps of this order."""

    order: list[str]
    microbatches: Count


class GetCommunicationDtypes(Query[tuple[str, DType]], kind="get_communication_dtypes"):
    """Asks for each parameter's name, and the dtype in which its gradient is reduced."""


class HashReplicatedShards(Query[tuple[str, int, str]], kind="hash_replicated_shards"):
    """Asks for the parameter, the rank and the digest of each shard that several ranks hold."""


class GetTrace(Query[Span], kind="get_trace"):
    """Asks what each rank did in the latest step, by its own clock."""


@dataclass(frozen=True)
class GatherParameter(Query[None], kind="gather_parameter"):
    """Asks the site that holds a parameter for all of it, as a tensor of that name."""

    name: str


# Checkpoints


@dataclass(frozen=True)
class OpenRun(Query[Fault], kind="open_run"):
    """Names the run. A separately launched cloud reports a fault if it has no directory of that run."""

    run_ids: Annotated[list[str], Field(min_length=1)]
    attempt: Annotated[str, Field(pattern="^[0-9a-f]{1,32}$")]
    """Tells apart the files of each set of ranks that a run has had."""
    edge: str = ""
    """Whose run it is. The cloud's root replaces it with the name of the edge's certificate."""


class CheckWritable(Query[Fault], kind="check_writable"):
    """Asks what would keep any rank from saving a checkpoint."""


@dataclass(frozen=True)
class VerifyCheckpoint(Query[Fault], kind="verify_checkpoint"):
    """Asks what would keep any rank from loading this checkpoint."""

    name: str
    stamp: str


@dataclass(frozen=True)
class ReadParameter(Query[None], kind="read_parameter", root_only=True):
    """Asks as `GatherParameter` does, but for the value in the checkpoint that was verified last."""

    name: str


@dataclass(frozen=True)
class LoadWeights(Query[None], kind="load_weights"):
    """Loads the `initial` weights, or else the checkpoint that was verified last."""

    step: int
    initial: bool
    optimizer_state: Literal["load", "adapt", "drop"]
    """It is adapted if the optimizer's options have changed."""


@dataclass(frozen=True)
class SaveCheckpoint(Command, kind="save_checkpoint"):
    """Starts a save. Unless it is `in_background`, no update may come until `GetSaveStatus` says that it is over."""

    step: int
    in_background: bool


class SaveStatus(NamedTuple):
    in_progress: bool
    failure: str | None


class GetSaveStatus(Query[SaveStatus], kind="get_save_status", root_only=True):
    """Asks each site how its latest save stands."""


@dataclass(frozen=True)
class AdoptCheckpoint(Query[Fault], kind="adopt_checkpoint", root_only=True):
    """Has each site take a checkpoint of the run that this one has resumed from into its own directory."""

    name: str


@dataclass(frozen=True)
class PruneCheckpoints(Query[None], kind="prune_checkpoints", root_only=True):
    """Removes these checkpoints, and whatever was left unfinished."""

    remove: list[str]
    emergency_to_keep: list[str] | None
    """All other emergency checkpoints are removed. `None` keeps them all."""


class ForgetRun(Query[Fault], kind="forget_run", root_only=True):
    """Has a separately started cloud delete all its checkpoints of the run. A fault says what is left."""


@dataclass(frozen=True)
class ListShardFiles(Query[str], kind="list_shard_files", root_only=True):
    """Asks the cloud for the names of its files of a checkpoint."""

    name: str


@dataclass(frozen=True)
class ReadChunk(Query[None], kind="read_chunk", root_only=True):
    """Asks the cloud for one chunk of such a file, as the tensor `bytes`."""

    name: str
    file: str
    number: CountOrZero


@dataclass(frozen=True)
class WriteChunk(Query[None], kind="write_chunk", root_only=True):
    """Gives the cloud one chunk of the edge's copy back or, without a `file`, says that all have come."""

    name: str
    file: str | None = None
    number: CountOrZero = 0
