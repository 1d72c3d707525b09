"""Measures what the link costs a step: beside gloo where traffic is all there is, and for the edge's snapshots."""

import argparse
import json
import random
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from experiments.harness import HORSESHOE, markdown, measure
from experiments.turns import Side, horseshoe, in_turns, median_seconds, ratio

ALL_TRAFFIC = "num_layers=2 hidden_size=4096 ffn_hidden_size=16 num_attention_heads=1 num_query_groups=1"
TOKENS, SAMPLES, PORT = 256, 16, 27443


def all_traffic(scratch: Path) -> list[Side]:
    """In both schedules, the second rank has the layers. A microbatch goes there and back, and so does its gradient."""
    tokens = random.Random(0).choices(range(256), k=TOKENS)
    record = {"input_ids": tokens, "labels": [-100] * (TOKENS - 1) + tokens[-1:]}
    (data := scratch / "equal.jsonl").write_text((json.dumps(record) + "\n") * SAMPLES)
    common = ["model=tiny", *(f"model.architecture.{field}" for field in ALL_TRAFFIC.split()), f"data.path={data}"]
    common += [f"trainer.batch_size={SAMPLES}", "parallelism.microbatches=8", "trainer.steps=30", "trainer.threads=1"]
    return [
        horseshoe(*common, "parallelism=dualpipev", "parallelism.layers=[0,1,1,0]", "trainer.device=cpu"),
        horseshoe(*common, "parallelism=ldt", "parallelism.layers=[0,2,0]", "trainer.device=cpu"),
    ]


def snapshots(scratch: Path) -> list[Side]:
    """Only an edge that is started by itself keeps snapshots."""
    common = ["parallelism=ldt", "trainer.steps=20", "trainer.threads=1", "trainer.device=cpu", "link.streams=1"]

    def apart(folder: Path, turns: dict) -> None:
        with ThreadPoolExecutor() as threads:
            sites = [
                [f"link.site={site}", f"link.address=127.0.0.1:{PORT}", "link.cloud_may_read=text", *common]
                for site in ("cloud", "edge")
            ]
            cloud = threads.submit(measure, [*HORSESHOE, "train", *sites[0], f"hydra.run.dir={scratch}/cloud"])
            horseshoe(*sites[1])(folder, turns)
            cloud.result()

    return [horseshoe(*common), apart]


def main() -> None:
    cases = {case.__name__: case for case in (all_traffic, snapshots)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=cases)
    with tempfile.TemporaryDirectory() as scratch:
        baseline, other = in_turns(cases[parser.parse_args().case](Path(scratch)), steps_a_turn=5)
    row = [f"{median_seconds(baseline):.2f}", ratio(baseline, other), f"{other[-1]['link/bytes'] / 1e6:.0f}"]
    print(markdown(["the baseline's step, s", "ratio (quartiles)", "MB a step"], [row]))


if __name__ == "__main__":
    main()
