"""Of preference data only the chosen answer is learned, and of a chat only the turns that its flags allow."""

import pytest

from framework import UserError
from tests.data.chatml import learned, pair, turn


def chat(*contents, first=0):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(contents, start=first)]


def sharegpt(*values, first=0):
    return [{"from": ("human", "gpt")[n % 2], "value": text} for n, text in enumerate(values, start=first)]


ONE_TURN, AFTER_HISTORY = pair("Q", "good"), turn("user", "H") + turn("assistant", "old") + pair("Q", "good")
GOOD, BAD = chat("good", first=1), chat("bad", first=1)
PREFERENCES = {
    "texts": ({"prompt": "Q", "chosen": "good", "rejected": "bad"}, ONE_TURN),
    "numbers": ({"question": "Q", "chosen": 1, "rejected": 0}, pair("Q", "1")),
    "other names": ({"instruction": "Q", "response_rejected": "bad", "response_chosen": "good"}, ONE_TURN),
    "beside the first answer": ({"input": "Q", "output": "bad", "better": "good", "worse": "bad"}, ONE_TURN),
    "only the rejected is named": ({"messages": chat("Q", "good"), "rejected_response": "bad"}, ONE_TURN),
    "messages": ({"prompt": chat("H", "old", "Q"), "chosen": GOOD, "rejected": BAD}, AFTER_HISTORY),
    "whole chats": ({"chosen": chat("H", "old", "Q", "good"), "rejected": chat("H", "old", "Q", "bad")}, AFTER_HISTORY),
    "a repeated prompt": ({"prompt": "Q", "chosen": chat("Q", "good"), "rejected": chat("Q", "bad")}, ONE_TURN),
    "messages that are the rejected": (
        {"messages": chat("Q", "bad"), "chosen": chat("Q", "good"), "rejected": chat("Q", "bad")},
        ONE_TURN,
    ),
    "sharegpt": (
        {"conversations": sharegpt("H", "old", "Q"), "chosen": sharegpt("good", first=1)[0], "rejected": BAD[0]},
        AFTER_HISTORY,
    ),
    "history": ({"history": [["H", "old"]], "instruction": "Q", "chosen": "good", "rejected": "bad"}, AFTER_HISTORY),
    "openai": (
        {"input": {"messages": chat("H", "old", "Q")}, "preferred_output": GOOD, "non_preferred_output": BAD},
        AFTER_HISTORY,
    ),
    "transcripts": (
        {key: f"\n\nHuman: H\n\nAssistant: old\n\nHuman: Q\n\nAssistant: {key}" for key in ("good", "bad")},
        AFTER_HISTORY,
    ),
    "documents": ({"chosen": "good", "rejected": "bad"}, "g⟦ood<|im_end|>⟧"),
}


@pytest.mark.parametrize("name", PREFERENCES)
def test_of_preference_data_only_the_chosen_answer_is_learned(load, name):
    record, expected = PREFERENCES[name]
    assert load([record]) == [expected]
    assert load.dataset.warnings()[0].startswith("This is preference data.")


def test_a_record_that_lacks_the_files_prompt_is_not_taken_for_a_document(load):
    with pytest.raises(UserError, match=r"line 2 .*'prompt'"):
        load([PREFERENCES["texts"][0], PREFERENCES["documents"][0]])


def test_a_tie_is_dropped(load):
    assert load([PREFERENCES["texts"][0], {"prompt": "Q", "chosen": "bad", "rejected": "bad"}]) == [ONE_TURN]


@pytest.mark.parametrize(
    ("record", "columns"),
    [
        ({"prompt": "Q", "response_a": "bad", "response_b": "good", "winner": "model_b"}, {}),
        ({"prompt": "Q", "response_0": "bad", "response_1": "good", "better_response_id": 1}, {}),
        ({"messages": chat("H", "old", "Q"), "answer1": "bad", "answer2": "good", "chosen": 2}, {}),
        ({"prompt": "Q", "left": "bad", "right": "good", "preference": "right"}, {}),
        ({"prompt": "Q", "completions": ["bad", "good"], "labels": [False, True]}, {}),
        ({"prompt": "Q", "responses": [{"response": "bad", "score": 1}, {"response": "good", "score": 5}]}, {}),
        ({"prompt": "Q", "response": {"chosen": "good", "rejected": "bad"}}, {}),
        ({"instruction": "Q", "output": ["good", "bad"]}, {}),
        ({"q": "Q", "text_a": "bad", "text_b": "good", "label": 1}, {"prompt": "q", "response": "text_a"}),
        (PREFERENCES["whole chats"][0], {"prompt": "chosen", "response": "rejected"}),
        (PREFERENCES["whole chats"][0], {"messages": "rejected"}),
    ],
)
def test_other_comparisons_are_refused_as_such(load, record, columns):
    with pytest.raises(UserError, match="preference data") as refusal:
        load([record], columns=columns)
    assert columns or "data.columns" not in str(refusal.value)


@pytest.mark.parametrize(
    ("key", "off", "on"),
    [
        *((key, False, True) for key in ("loss", "train", "training", "Trainable", "train_on_turn", "lossMask")),
        *((key, 0.0, 1) for key in ("weight", "loss_weight", "loss_mask", "step_loss_mask")),
        ("loss", "false", "true"),
        ("masked", True, False),
    ],
)
def test_a_turns_loss_flag(load, key, off, on):
    turns = chat("Q", "bad", "Q", "good")
    turns[1][key], turns[3][key] = off, on
    assert load([{"messages": turns}]) == [turn("user", "Q") + turn("assistant", "bad") + pair("Q", "good")]


@pytest.mark.parametrize(
    ("more", "warning"),
    [({"loss_mask": [0, 0]}, "The column 'loss_mask' is not applied.")],
)
def test_a_column_that_might_affect_the_loss_is_pointed_out(load, more, warning):
    assert load([{"messages": chat("Q", "good")} | more]) == [ONE_TURN]
    assert load.dataset.warnings()[0].startswith(warning)


def test_calls_keep_their_own_loss_flag(load):
    call = {"role": "tool_call", "content": {"name": "f"}}
    turns = [*chat("Q"), {"role": "assistant", "content": "bad", "loss": False}, call]
    (shown,) = load([{"messages": turns}], template="chatml")
    assert shown.endswith(
        turn("assistant", "bad") + learned('<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>')
    )


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"mask": 1}, "'mask' in message 2"),
        (
            {"content": [{"type": "text", "text": "A"}, {"type": "text", "text": "B", "train": False}]},
            "parts of message 2",
        ),
    ],
)
def test_a_flag_that_cannot_be_followed_is_refused(load, more, message):
    with pytest.raises(UserError, match=message):
        load([{"messages": [*chat("Q"), GOOD[0] | more]}])


def test_an_answer_that_is_also_the_rejected_one_is_dropped(load):
    assert load([{"q": "Q", "a": text, "rejected": "bad"} for text in ("bad", "good")]) == [ONE_TURN]


@pytest.mark.parametrize(
    ("better", "worse"),
    [("chosenReply", "rejectedReply"), ("chosen_1", "rejected_1"), ("pos", "neg"), ("safe_answer", "unsafe_answer")],
)
def test_other_names_of_a_preference(load, better, worse):
    assert load([{"prompt": "Q", worse: "bad", better: "good"}]) == [ONE_TURN]


def test_a_preference_record_among_others(load):
    later = {"messages": chat("H", "old", "Q"), "chosen": GOOD, "rejected": BAD}
    assert load([{"messages": chat("Q", "good")}, later]) == [ONE_TURN, AFTER_HISTORY]


def test_positive_and_negative_do_not_displace_a_records_own_answer(load):
    assert load([{"q": "Q", "a": "good", "positive": "clean", "negative": "loud"}]) == [ONE_TURN]
    assert load.dataset.warnings()[0].startswith("The column 'positive' is not used")
    assert load([{"q": "Q", "a": "bad", "positive": "good", "negative": "bad"}]) == [ONE_TURN]


def test_ranked_answers_beside_references_are_refused(load):
    ranked = [{"response": "bad", "score": 1}, {"response": "good", "score": 5}]
    with pytest.raises(UserError, match=r"line 1 .*'completions'.*'chosen'"):
        load([{"q": "Q", "completions": ranked, "correct_answers": ["x"], "incorrect_answers": ["y"]}])


def test_rejected_answers_alone_are_not_learned_on_request(load):
    with pytest.raises(UserError, match=r"data.columns.response=rejected"):
        load([{"q": "Q", "rejected": "bad"}], columns={"prompt": "q", "response": "rejected"})
