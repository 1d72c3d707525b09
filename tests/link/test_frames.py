"""Whatever bytes come in, the outcome is a frame or a `LinkError`."""

import contextlib
import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from framework.errors import LinkError
from framework.launch.config import compose, read_settings, resolve
from framework.link.frames import Frame, decode
from framework.link.wire import HEADER, Wire

SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=300)
SOUND = Frame("hidden", {"step": 1}, {"values": torch.ones(3, 2), "scales": torch.ones(2).bfloat16()}).encode(
    sequence=0
)
LINK = read_settings(resolve(compose())).link
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["kind", "fields", "x"]), inner),
    max_leaves=8,
)


def safetensors_file(header, data=b""):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def assert_decodes_or_is_refused(data):
    with contextlib.suppress(LinkError):
        frame, envelope = decode(data)
        assert (type(frame.kind), type(frame.fields)) == (str, dict)
        assert all(type(number) is int for number in envelope.values())
        assert sum(tensor.nbytes for tensor in frame.tensors.values()) <= len(data)


@SEEDED
@given(st.dictionaries(st.text(max_size=5), JSON, max_size=3), st.lists(st.integers(0, 3), max_size=3))
def test_a_frame_comes_back_as_it_was_sent(fields, shape):
    tensors = {"a": torch.randn(shape), "transposed": torch.randn(3, 2).T}
    frame, envelope = decode(Frame("kind", fields, tensors).encode(sequence=7))
    assert (frame.kind, frame.fields, envelope) == ("kind", fields, {"sequence": 7})
    torch.testing.assert_close(frame.tensors, tensors, rtol=0, atol=0)


@SEEDED
@given(
    st.lists(st.tuples(st.integers(0, len(SOUND)), st.integers(0, 4), st.binary(max_size=4)), min_size=1, max_size=3)
)
def test_damaged_bytes(edits):
    data = bytearray(SOUND)
    for start, length, replacement in edits:
        data[start : start + length] = replacement
    assert_decodes_or_is_refused(bytes(data))


@SEEDED
@given(
    st.sampled_from(["F32", "BOOL", "U8", "F4", "F8_E8M0", "C64", "U64", "nonsense"]),
    st.lists(st.sampled_from([0, 1, 2, 4, -1, 1 << 31, 1 << 62, 1 << 63]), max_size=3),
    st.sampled_from([0, 4, 8, 1 << 40]),
    JSON,
)
def test_headers_that_lie(dtype, shape, end, envelope):
    tensor = {"dtype": dtype, "shape": shape, "data_offsets": [0, end]}
    for text in json.dumps(envelope), '{"kind":"x","fields":{}}':
        assert_decodes_or_is_refused(
            safetensors_file({"__metadata__": {"frame": text}, "a": tensor}, bytes(min(end, 8)))
        )


@pytest.mark.parametrize(
    "data",
    [b"", b"\x80\x04K\x01.", b"\xff" * 64, SOUND[:-1], safetensors_file({"__metadata__": {"frame": "[" * 100_000}})],
    ids=["empty", "a pickle", "a huge header", "cut short", "deeply nested"],
)
def test_a_malformed_frame_is_an_error(data):
    with pytest.raises(LinkError, match="malformed"):
        decode(data)


@SEEDED
@given(
    st.lists(
        st.binary(max_size=30)
        | st.builds(
            lambda *fields, payload: HEADER.pack(*fields) + payload,
            *(st.integers(0, 3), st.integers(0, 3), st.integers(0, 1), st.sampled_from([0, 3, 8, 65, 1 << 63])),
            payload=st.binary(max_size=70),
        ),
        max_size=3,
    )
)
def test_fragments_never_take_more_memory_than_the_frame_limit(messages):
    wire = Wire(LINK, 1, frame_bytes=64)
    connection = wire.connect()
    for message in messages:
        wire._frames.queue.clear()
        wire.arrive(connection, message)
        assert len(wire._partial) <= 64 or isinstance(wire.failure, LinkError)
        assert all(len(item) <= 64 for item in wire._frames.queue if isinstance(item, bytes))
