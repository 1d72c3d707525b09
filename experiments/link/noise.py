"""Sets what each level of noise hides from the audit's attacks against what it costs in validation loss."""

import contextlib
import io
import json
import tempfile
from pathlib import Path

from experiments.harness import markdown
from experiments.link.workload import Workload
from framework.cli import audit

LEVELS = 0, 0.5, 1
SHORT = "trainer.batch_size=4", "trainer.steps=10"


def main(workload: Workload) -> None:
    rows, picture = [], workload.scratch / "audit.png"
    for level in LEVELS:
        with contextlib.redirect_stdout(io.StringIO()):
            audit.main([*workload.overrides, f"link.noise={level}", "--depths=", "--to", str(picture)])
        (shares,) = json.loads(picture.with_suffix(".png.json").read_text())["cuts"]
        trained = workload.run(*SHORT, f"link.noise={level}", "callbacks=[evaluate,checkpoint]")
        at_home = (
            workload.run(*SHORT, f"trainer.resume={trained.path}", "trainer.skip_train=true") if level else trained
        )
        losses = (run.summary()["final"]["val/loss"] for run in (trained, at_home))
        rows.append([level, *(f"{shares[name]:.1%}" for name in ("probe", "prediction", "gradient"))])
        rows[-1] += [f"{loss:.3f}" for loss in losses]
        print(rows[-1], flush=True)
    attacks = [audit.COLUMNS[name] for name in ("probe", "prediction", "gradient")]
    print(markdown(["`link.noise`", *attacks, "val/loss with the noise", "of the same weights without"], rows))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Workload(__doc__, Path(scratch)))
