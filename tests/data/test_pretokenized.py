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
        ({"input_ids": [5, 258]}, "id 258"),
        ({"input_ids": [[5, 6]]}, r"\[5, 6\].*input_ids"),
        ({"input_ids": IDS, "labels": [6, 7]}, "5 input_ids.* 2 .*labels"),
        ({"input_ids": IDS, "labels": [-100, 9, 6, 7, 257]}, "label 9 .*token 5 .*position 1"),
        ({"input_ids": IDS, "mask": [0, 0, 0.5, 1, 1]}, "0.5 .*mask"),
        ({"input_ids": IDS, "attention_mask": [1, 1, 2, 2, 2]}, "2 .*attention_mask"),
    ],
)
def test_a_record_that_does_not_fit_is_refused(load, record, message):
    with pytest.raises(UserError, match=f"line 1 .*{message}"):
        load([record])


def test_a_mask_is_never_missed_in_silence(load):
    load([{"input_ids": IDS, "response_mask": [0, 0, 1, 1, 1]}])
    assert samples(load) == [(IDS, [0, 0, 1, 1, 1])]
    load([{"input_ids": IDS, "prompt_length": 2}])
    assert load.dataset.warnings()[0].startswith("All tokens are learned")
    with pytest.raises(UserError, match=r"line 2 .*'labels'"):
        load([{"input_ids": IDS, "labels": IDS}, {"input_ids": IDS}])
