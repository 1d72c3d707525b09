import re

import pytest

from framework import UserError

IDS = [256, 5, 6, 7, 257]


def samples(load):
    return [(each.tokens.tolist(), each.mask.astype(int).tolist()) for each in load.dataset.splits["train"]]


@pytest.mark.parametrize(
    "record",
    [
        {"input_ids": IDS, "labels": [-100, -100, 6, 7, 257]},
        {"input_ids": IDS, "labels": [-100, 6, 7, 257, -100]},
        {"input_ids": IDS, "mask": [1, 0, 1, 1, 1], "text": "of no use"},
        {"input_ids": IDS, "assistant_masks": [False, False, True, True, True], "completion_mask": [0, 1, 1, 1, 1]},
        {"input_ids": [0, *IDS, 0], "attention_mask": [0, 1, 1, 1, 1, 1, 0], "labels": [0, 256, -100, 6, 7, 257, 0]},
    ],
    ids=["labels", "shifted labels", "mask", "two masks", "padding"],
)
def test_the_ids_and_their_mask_are_used_as_they_are(load, record):
    load([record])
    assert samples(load) == [(IDS, [0, 0, 1, 1, 1])]


def test_in_a_table_and_over_the_length(load):
    load('input_ids,loss_mask\n[256   5   6   7 257],"[0, 0, 1, 1, 1]"\n', "a.csv", max_length=4)
    assert samples(load) == [(IDS[:4], [0, 0, 1, 1])]
    load([{"input_ids": IDS}], max_length=3)
    assert samples(load) == [(IDS[:3], [0, 1, 1]), (IDS[2:], [0, 1, 1])]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"input_ids": [5, 258]}, "has the token id 258, and this model's tokenizer has 258 tokens"),
        ({"input_ids": [[5, 6]]}, "has [5, 6] in its input_ids, which must be a flat list"),
        ({"input_ids": IDS, "labels": [6, 7]}, "has 5 input_ids, but 2 values in its labels"),
        ({"input_ids": IDS, "labels": [-100, 9, 6, 7, 257]}, "has the label 9 for the token 5 at position 1"),
        ({"input_ids": IDS, "mask": [0, 0, 0.5, 1, 1]}, "has 0.5 in its loss mask"),
        ({"input_ids": IDS, "attention_mask": [1, 1, 2, 2, 2]}, "has 2 in its attention_mask"),
    ],
)
def test_a_record_that_does_not_fit_is_refused(load, record, message):
    with pytest.raises(UserError, match=re.escape(f"line 1 {message}")):
        load([record])


def test_a_mask_is_never_missed_in_silence(load):
    load([{"input_ids": IDS, "response_mask": [0, 0, 1, 1, 1]}])
    assert samples(load) == [(IDS, [0, 0, 1, 1, 1])]
    load([{"input_ids": IDS, "prompt_length": 2}])
    assert load.dataset.warnings()[0].startswith("All tokens are learned")
    with pytest.raises(UserError, match="line 2 lacks 'labels'"):
        load([{"input_ids": IDS, "labels": IDS}, {"input_ids": IDS}])
