"""Whatever bytes come in, the outcome is a frame or a `LinkError`."""

import contextlib
import json

import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from framework.config.composition import compose, read_settings, resolve
from framework.errors import LinkError
from framework.link.frames import Frame, as_tensor, decode
from framework.link.wire import HEADER, WINDOW, Wire

SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=300)
SOUND = b"".join(
    Frame("hidden", {"step": 1}, {"values": torch.ones(3, 2), "scales": torch.ones(2).bfloat16()}).encode()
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
        frame, envelope = decode(as_tensor(data))
        assert (type(frame.kind), type(frame.fields)) == (str, dict)
        assert all(type(number) is int for number in envelope.values())
        assert sum(tensor.nbytes for tensor in frame.tensors.values()) <= len(data)


@SEEDED
@given(st.dictionaries(st.text(max_size=5), JSON, max_size=3), st.lists(st.integers(0, 3), max_size=3))
def test_a_frame_comes_back_as_it_was_sent(fields, shape):
    tensors = {"a": torch.randn(shape), "transposed": torch.randn(3, 2).T}
    frame, envelope = decode(as_tensor(b"".join(Frame("kind", fields, tensors).encode(sequence=7))))
    assert (frame.kind, frame.fields, envelope) == ("kind", fields, {"sequence": 7})
    torch.testing.assert_close(frame.tensors, tensors, rtol=0, atol=0)


def test_a_frame_is_a_safetensors_file_and_copies_no_tensor():
    dtypes = torch.uint8, torch.bfloat16, torch.bool, torch.float8_e4m3fn, torch.float64, torch.int16, torch.float32
    tensors = {str(dtype): torch.arange(5).to(dtype) for dtype in dtypes} | {"scalar": torch.tensor(2.0)}
    tensors["empty"] = torch.ones(0, 3).double()
    pieces, metadata = Frame("x", {}, tensors).encode(), {"frame": '{"kind":"x","fields":{}}'}
    theirs = as_tensor(safetensors.torch.save(tensors, metadata))
    for read in safetensors.torch.load(b"".join(pieces)), (ours := decode(theirs)[0].tensors):
        assert {name: (x.dtype, x.tolist()) for name, x in read.items()} == {
            name: (x.dtype, x.tolist()) for name, x in tensors.items()
        }
    assert ours["scalar"].untyped_storage().data_ptr() == theirs.data_ptr()
    tensors["scalar"] += 1
    assert safetensors.torch.load(b"".join(pieces))["scalar"] == 3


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
        decode(as_tensor(data))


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
        assert wire._partial is None or len(wire._partial) <= 64
        assert all(len(item) <= 64 for item in wire._frames.queue if isinstance(item, torch.Tensor))


def test_fragments_that_come_early_wait_within_a_window():
    wire = Wire(LINK, 1, frame_bytes=64)
    connection = wire.connect()
    for number, content in (2, b"c"), (0, b"a"), (2, b"c"), (1, b"b"), (0, b"a"), (3 + WINDOW, b"d"):
        wire.arrive(connection, HEADER.pack(1, number, 0, 3) + content)
    frames = iter(wire)
    assert bytes(next(frames).numpy()) == b"abc"
    with pytest.raises(LinkError, match="out of order"):
        next(frames)
