import itertools
import json

import pytest

from framework.schedules import DualPipeV
from framework.schedules.actions import format_order


def recorded(run, step):
    events = json.loads((run.path / "timeline.json").read_text())["traceEvents"]
    names = {event["pid"]: event["args"]["name"] for event in events if event["ph"] == "M"}
    spans = [event for event in events if event["ph"] == "X" and event["args"]["step"] == step]
    return {name: [span for span in spans if span["pid"] == pid] for pid, name in names.items()}


def test_it_records_the_order_that_was_really_played(train):
    run = train("parallelism=dualpipev", "callbacks=[timeline]", "trainer.steps=3", "callbacks.timeline.every=2")
    for step in 2, 3:
        timed_actions = [
            " ".join(s["name"] for s in spans if "stage" in s["args"]) for spans in recorded(run, step).values()
        ]
        assert timed_actions == format_order(DualPipeV(2).order(4, None))
    assert (run.path / "timeline.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("order", ["fixed", "planned"])
def test_it_covers_both_sites_on_one_clock(train, order):
    run = train(
        "parallelism=ldt", "parallelism.pp=3", f"parallelism.order={order}", "link.delay_ms=100", "callbacks=[timeline]"
    )
    ranks = recorded(run, 2)
    assert list(ranks) == ["rank 0 (edge)", "rank 1 (cloud)", "rank 2 (cloud)"]
    for spans in ranks.values():
        assert {"wait", "norm", "update"} <= {span["name"] for span in spans}
        assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in itertools.pairwise(spans))
    passes = {span["name"]: span for spans in ranks.values() for span in spans}
    for stage in range(3):
        assert passes[f"F{stage}.0"]["ts"] + passes[f"F{stage}.0"]["dur"] <= passes[f"F{stage + 1}.0"]["ts"]


def test_the_planner_answers_a_slow_link_by_sending_more_ahead(train):
    def sent_ahead(*overrides):
        run = train(
            "parallelism=ldt",
            "parallelism.microbatches=8",
            "callbacks=[timeline]",
            "link.delay_ms=150",
            "model.architecture.num_layers=4",
            *overrides,
        )
        names = [span["name"] for span in recorded(run, 2)["rank 0 (edge)"]]
        return sum(name.startswith("F0.") for name in names[: names.index("F2.0")])

    assert (sent_ahead(), sent_ahead("parallelism.max_in_flight=4"), sent_ahead("parallelism.order=fixed")) == (8, 4, 3)
