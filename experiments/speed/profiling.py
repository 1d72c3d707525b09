"""A callback that profiles the leader's last steps, on a CPU or a GPU."""

from collections import Counter
from dataclasses import dataclass

from torch.autograd import DeviceType
from torch.profiler import profile

import framework
from experiments.harness import markdown

KINDS = {
    "Attention": ("attention", "flash", "fmha"),
    "Matrix products": ("aten::mm", "aten::addmm", "gemm", "nvjet", "cutlass"),
    "AdamW": ("adam",),
    "Compiled kernels": ("triton_",),
}
"""Words in the names of a CPU's operators and of a GPU's kernels. The first kind that fits counts."""


@dataclass
class Profile(framework.Callback):
    """Writes profile.md to the run folder."""

    after: int
    """The last step that runs undisturbed."""

    def after_step(self, trainer: framework.Trainer) -> None:
        if trainer.step == self.after:
            trainer.training_step.engine.synchronize()
            self._profiler = profile()
            self._profiler.start()

    def after_training(self, trainer: framework.Trainer) -> None:
        trainer.training_step.engine.synchronize()
        self._profiler.stop()
        events = [event for event in self._profiler.events() if not event.is_user_annotation]
        kernels = [event for event in events if event.device_type == DeviceType.CUDA]
        microseconds, calls, kinds = Counter(), Counter(), Counter()
        for event in kernels or events:
            spent = event.device_time_total if kernels else event.self_cpu_time_total
            microseconds[event.name] += spent
            calls[event.name] += 1
            kinds[_kind(event.name)] += spent
        busy = microseconds.total()
        span = max(event.time_range.end for event in events) - min(event.time_range.start for event in events)
        by_kind = [[kind, f"{spent / busy:.1%}"] for kind, spent in kinds.most_common()]
        by_name = [
            [f"`{name:.100}`", calls[name], f"{spent / busy:.1%}"] for name, spent in microseconds.most_common(20)
        ]
        (trainer.folder / "profile.md").write_text(
            f"{calls.total():,} calls keep the device busy for {busy / span:.0%} of {span / 1e6:.2f} s.\n\n"
            f"{markdown(['Kind', 'Share'], by_kind)}\n\n{markdown(['Name', 'Calls', 'Share'], by_name)}\n"
        )


def _kind(name: str) -> str:
    return next((kind for kind, words in KINDS.items() if any(word in name.lower() for word in words)), "All else")
