"""Has `horseshoe plan` draw the simulated pictures of docs/schedules.md."""

from framework.cli.plan import main

FOUR_RANKS = ["parallelism.pp=4", "parallelism.microbatches=8"]
SLOW_LINK = ["parallelism=ldt", "parallelism.layers=[4,8,8,8,2]", "link.delay_ms=120"]
PICTURES = {
    **{name: [f"parallelism={name}"] for name in ("pp", "vpp", "dualpipev")},
    **{f"ldt_{order}": [*SLOW_LINK, f"parallelism.order={order}"] for order in ("fixed", "planned")},
}

if __name__ == "__main__":
    on_paper = ["--tflops", "0.5", "--memory-gb-per-s", "100", "--sample-tokens", "256", "--supervised-share", "0.25"]
    for name, overrides in PICTURES.items():
        main([*overrides, *FOUR_RANKS, *on_paper, "--to", f"docs/pictures/{name}.png"])
