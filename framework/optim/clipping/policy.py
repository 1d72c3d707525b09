"""The interface of a clipping policy: a step's gradient norms go in, and a clipping decision comes out."""

import abc
import copy
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Annotated, Any, ClassVar

from pydantic import Field

from framework.config.settings import Count, Decay, Positive
from framework.errors import UserError
from framework.optim.clipping.moments import Moments

NormType = Annotated[float, Field(ge=1)]


@dataclass(frozen=True)
class StepSummary:
    """What a policy may know of a step. None of it depends on how the run is spread over ranks."""

    norm: float
    """The global gradient norm, which may be 0, infinite or NaN."""
    loss: float = math.nan
    tensor_norms: Mapping[str, float] = field(default_factory=dict)
    """The gradient norm of each logical tensor, by its Hugging Face name, if the policy `wants_tensor_norms`."""


@dataclass(frozen=True)
class AdaptiveGradClipInfo:
    """One step's clipping decision. Every number that is not `None` is logged as `clip/FIELD`."""

    max_grad_norm: float
    """The global gradient norm, g."""
    max_norm: float | None = None
    """This step's threshold."""
    zero_grad_flag: bool = False
    """Whether the update is dropped."""
    extreme_error_flag: bool = False
    """Whether g is not finite, or beyond the extreme threshold."""
    moving_avg_max_grad_norm: float | None = None
    """The mean m, after this step."""
    moving_avg_max_grad_norm_var: float | None = None
    """The variance v, after this step."""
    max_grad_norm_var: float | None = None
    """The latest squared deviation that entered v."""
    weight_norm: float | None = None
    """The 2-norm of the weights before the update. The trainer fills it in, and `num_zero_grad` too."""
    num_zero_grad: int | None = None
    clip_coef: float = math.nan
    """The divisor of the gradients. Unless it is given, it is g over the threshold, or 1."""
    tensor_clip_coefs: Mapping[str, float] = field(default_factory=dict)
    """A further divisor for any of the tensors in `StepSummary.tensor_norms`."""

    max_grad_norm_after_clip: float = field(init=False)
    nan_norm_flag: bool = field(init=False)
    """Whether g is not finite. Such an update is always dropped."""

    def __post_init__(self) -> None:
        norm = self.max_grad_norm
        threshold = math.inf if self.max_norm is None else self.max_norm
        broken = not math.isfinite(norm)
        dropped = self.zero_grad_flag or broken
        clip_coef = 1.0 if dropped else self.clip_coef
        if math.isnan(clip_coef):
            clip_coef = 1.0 if norm <= threshold else norm / threshold if threshold > 0 else math.inf
        vars(self).update(
            nan_norm_flag=broken,
            zero_grad_flag=dropped,
            extreme_error_flag=self.extreme_error_flag or broken,
            clip_coef=clip_coef,
            tensor_clip_coefs={} if dropped else {name: c for name, c in self.tensor_clip_coefs.items() if c != 1},
            max_grad_norm_after_clip=norm / clip_coef,
        )

    def metrics(self) -> dict[str, float]:
        given = {name: value for name, value in vars(self).items() if value is not None and name != "tensor_clip_coefs"}
        return {f"clip/{name}": int(value) if isinstance(value, bool) else value for name, value in given.items()}


class ClipPolicy:
    """Decides whether to clip or drop each step's gradients. It runs on the leader, and sees only numbers."""

    norm_type: float = 2.0
    """The p of the norms that it is given."""
    wants_tensor_norms: bool = False
    """Whether the ranks measure each logical tensor, which costs them a pass over the gradients."""

    def decide(self, norm: float) -> AdaptiveGradClipInfo:
        """Returns the clipping decision for a step's global gradient `norm`, which may be 0, infinite or NaN."""
        raise UserError(f"The clipping policy {type(self).__name__} must define decide or decide_step.")

    def decide_step(self, step: StepSummary) -> AdaptiveGradClipInfo:
        """Override this in place of `decide` to see the loss, or the tensors' norms."""
        return self.decide(step.norm)

    def stop_reason(self) -> str | None:
        """Returns a reason to end the run as `stopped`, or `None`. It is called after each decision."""
        return None

    def state_dict(self) -> dict[str, Any]:
        """Returns the policy's state for a checkpoint, as plain JSON."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restores the policy's state, before the first decision of a resumed run."""


@dataclass
class BuiltInPolicy(ClipPolicy, abc.ABC):
    """The base of the built-in policies. They all accept its settings, so that one sweep can range over them."""

    ema_decay: Decay
    max_norm: Positive | None
    norm_type: NormType = field()
    patience: Count = field()

    _STATE: ClassVar[tuple[str, ...]] = "dropped", "warmup", "accepted"
    """The private attributes that a checkpoint keeps, besides the moments."""

    def __post_init__(self) -> None:
        self._dropped: list[float] = []  # the norms of the latest steps, for as long as each was dropped
        self._warmup: list[float] = []
        self._accepted = 0
        self._moments: Moments | None = None

    def state_dict(self) -> dict[str, Any]:
        state = {name: getattr(self, f"_{name}") for name in self._STATE}
        return state | {"moments": self._moments and asdict(self._moments)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name in self._STATE:
            setattr(self, f"_{name}", copy.copy(state[name]))
        self._moments = state["moments"] and Moments(**state["moments"])

    def decide(self, norm: float) -> AdaptiveGradClipInfo:
        return self._tracked(StepSummary(norm))

    def decide_step(self, step: StepSummary) -> AdaptiveGradClipInfo:
        is_overridden = type(self).decide is not BuiltInPolicy.decide  # as by a user's subclass
        return self.decide(step.norm) if is_overridden else self._tracked(step)

    def _tracked(self, step: StepSummary) -> AdaptiveGradClipInfo:
        info = self._decide(step) if self.ema_decay else AdaptiveGradClipInfo(step.norm, self.max_norm)
        self._dropped = [*self._dropped, step.norm] if info.zero_grad_flag else []
        return info

    def _may_drop(self) -> bool:
        """Whether a finite step may be dropped. A rise that lasts for `patience` steps is the run's new level."""
        return len(self._dropped) < self.patience - 1

    def stop_reason(self) -> str | None:
        last = self._dropped[-self.patience :]
        if len(last) < self.patience or any(map(math.isfinite, last)):
            return None
        return (
            f"{self._what_was_dropped()}, which is not finite. Lower optimizer.lr, or raise optimizer.clip.patience to "
            "wait longer."
        )

    def _what_was_dropped(self) -> str:
        what = f"{len(self._dropped)} steps in a row were" if self.patience > 1 else "A step was"
        return f"{what} dropped, at a gradient norm of {', '.join(f'{norm:.3g}' for norm in self._dropped[-5:])}"

    @abc.abstractmethod
    def _decide(self, step: StepSummary) -> AdaptiveGradClipInfo: ...
