"""Records every byte between the sites, and takes it apart with none of Horseshoe's code."""

import collections
import json
import re
import struct

import numpy as np
import pytest
import safetensors.numpy

import framework
from tests import oracle

FIELDS = {
    "up": {
        "get_rank_info": set(),
        "get_gpu_id": set(),
        "measure_peak_flops": set(),
        "ping": set(),
        "echo": set(),
        "train_step": {"step", "forests", "order", "norm_type", "loss_scale", "with_tensor_norms", "earlier_share"},
        "evaluate": {"step", "forests"},
        "get_log_probs": {"step", "forests", "temperature", "reference"},
        "verify_checkpoint": {"name", "stamp"},
        "read_parameter": {"name"},
        "open_run": {"run_ids", "attempt", "edge"},
        "load_weights": {"step", "initial", "optimizer_state"},
        "save_checkpoint": {"step", "in_background"},
        "get_save_status": set(),
        "check_writable": set(),
        "prune_checkpoints": {"remove", "emergency_to_keep"},
        "get_memory_demand": {"order", "microbatches"},
        "hash_replicated_shards": set(),
        "generate": {"step", "forests", "samples", "prefixes", "new_cache", "sampling"},
        "optimizer_step": {"step", "lr", "divisor", "dropped", "tensor_divisors", "overflowed"},
        "gather_parameter": {"name"},
        "get_trace": set(),
        "shutdown": set(),
    },
    "down": {"reply": {"rows"}, "echo": {"numbers"}},
}
HELLO = {
    "protocol",
    "model",
    "peft",
    "seed",
    "parallelism",
    "optimizer",
    "precision",
    "link",
    "replicas",
    "more",
    "noise",
    "choices",
}
TENSOR_FIELDS = {"step", "replica", "microbatch", "stage"}


def grpc_messages(stream):
    """From HTTP/2's DATA frames. The rest of the stream is headers and flow control, and must be small."""
    stream, payload, overhead = stream.removeprefix(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"), bytearray(), 0
    position = 0
    while position < len(stream):
        length, kind = int.from_bytes(stream[position : position + 3]), stream[position + 3]
        if kind == 0:
            payload += stream[position + 9 : position + 9 + length]
        elif kind in (1, 9):
            overhead += length
        position += 9 + length
    assert overhead < 600
    while payload:
        end = 5 + int.from_bytes(payload[1:5])
        yield bytes(payload[5:end])
        del payload[:end]


def frames(stream):
    message = b""
    for piece in grpc_messages(stream):
        kind, _, _, size = struct.unpack_from("<BQQQ", piece)
        assert kind == 1 or len(piece) == 25  # Receipts and the end carry nothing.
        if kind != 1 or len(message := message + piece[25:]) < size:
            continue
        metadata = json.loads(message[8 : 8 + int.from_bytes(message[:8], "little")])["__metadata__"]
        assert list(metadata) == ["frame"]
        header = json.loads(metadata["frame"])
        assert header.keys() == {"kind", "fields", "sequence", "sender", "receiver", "sent"}
        yield header["kind"], header["fields"], safetensors.numpy.load(message), len(message)
        message = b""


@pytest.mark.parametrize("objective", ["objective.label_smoothing=0.1 objective.average=sample", "objective=dpo"])
def test_only_what_the_design_allows_crosses_the_link(train, models, uneven, pairs, objective):
    """The first step is the best, so that its weights come from a checkpoint under DPO, and else from the ranks."""
    is_dpo = "dpo" in objective
    data, only_dpo = pairs if is_dpo else uneven, {"get_log_probs", "verify_checkpoint", "read_parameter"}
    sent = {"up": FIELDS["up"].keys() - ({"gather_parameter"} if is_dpo else only_dpo), "down": FIELDS["down"].keys()}
    run = train(
        *oracle.overrides(models["tied"], data)[:-1],
        *objective.split(),
        *(f"callbacks.export.best={is_dpo}", "callbacks.checkpoint.monitor=step", "callbacks.checkpoint.mode=min"),
        *(
            "parallelism=ldt",
            "parallelism.pp=3",
            "parallelism.layers=[1,2,3,2]",
            "callbacks=[evaluate,checkpoint,export,timeline,parity,samples,score]",
            "trainer.peak_tflops=null",
            "callbacks.samples.max_tokens=2",
            "callbacks.score.max_tokens=2",
            "callbacks.evaluate.every=null",
        ),
        "+callbacks.tap._target_=tests.link.tap.Tap",
    )
    streams = {direction: (run.path / direction).read_bytes() for direction in FIELDS}
    lengths, exported, tensor_bytes = [], [], dict.fromkeys(range(oracle.STEPS + 1), 0)

    counts = collections.Counter()
    for direction, stream in streams.items():
        kinds = collections.Counter()
        for kind, fields, tensors, size in frames(stream):
            kinds[kind] += 1
            if kind in ("hidden", "gradient"):
                assert fields.keys() == TENSOR_FIELDS
                (values,) = tensors.values()
                assert (values.dtype, values.shape[1:]) == (np.float32, (36,))
                tensor_bytes[fields["step"]] += size
            elif kind == "hello":
                assert {key.split(".")[0] for key in fields} == HELLO
                assert not tensors
            else:
                assert fields.keys() == FIELDS[direction][kind]
                if kind == "reply":
                    exported += tensors
                    statistics = [row for row in fields["rows"] if isinstance(row, list) and len(row) == 8]
                    assert not any(objective_sums for objective_sums, *_ in statistics)
                elif kind == "ping":
                    assert not tensors["padding"].any()
                else:
                    assert not tensors
                if kind == "train_step":
                    lengths.append(sorted(length for microbatch, _ in fields["forests"] for length in microbatch))
                    assert all(re.fullmatch(r"([FBIW]\d+\.\d+ ?)+", line) for line in fields["order"])
        assert kinds.keys() == {*sent[direction], "hello", "hidden", "gradient"}
        counts += kinds
    # A step is one command, one reply and one clipping decision, and an echo that nothing waits for.
    assert counts["train_step"] == counts["optimizer_step"] == counts["echo"] / 2 == oracle.STEPS
    assert counts["reply"] == sum(
        counts[kind] for kind in FIELDS["up"].keys() - {"optimizer_step", "save_checkpoint", "shutdown", "echo"}
    )

    samples = oracle.read_samples(uneven / "train.jsonl", models["tied"])
    rejected = oracle.read_samples(pairs / "train.jsonl", models["tied"], "prompt", "rejected") * is_dpo
    assert lengths[0] == sorted(len(ids) for side in (samples, rejected) for ids, _ in side[: oracle.BATCH_SIZE])
    assert {name.split(".")[2] for name in exported} == set("12345")  # the cloud's layers, towards the edge

    everything = b"".join(streams.values())
    secrets = ["zwölf".encode(), rb"zw\u00f6lf", str(data).encode(), b"train.jsonl", b"reward", b"smoothing"]
    for log_prob in safetensors.numpy.load_file(run.path / "reference.safetensors")["log_probs"] if is_dpo else ():
        secrets += [log_prob.tobytes(), f"{log_prob:.7f}"[:-1].encode()]
    for tokens, _ in samples + rejected:
        secrets += [tokens[8:16].numpy().astype(dtype).tobytes() for dtype in (np.int64, np.int32, np.float32)]
        secrets.append(",".join(map(str, tokens[8:16].tolist())).encode())
    for name, weight in oracle.load(run.path / "hf").named_parameters():
        if not re.search(r"layers\.[1-5]\.", name):
            secrets.append(weight.detach().flatten()[:8].numpy().tobytes())
    assert not [secret for secret in secrets if secret in everything]

    for row in run.metrics()[1:-1]:  # The last step's number is shared with an evaluation.
        assert 0 < row["link/bytes"] - tensor_bytes[row["step"]] < 3000


def test_no_field_of_a_sample_crosses_the_link(tmp_path):
    settings = "model=tiny parallelism=ldt trainer.device=cpu callbacks=[] objective=grpo objective.beta=0.125"
    config = framework.compose([*settings.split(), "+callbacks.tap._target_=tests.link.tap.Tap"])
    numbers = np.array([0.123456789, -1.987654321, -2.192837465])
    with framework.TrainingClient(config, tmp_path) as client:
        fields = {"advantage": numbers[0], "ref_log_probs": [0, *numbers[1:]]}
        client.forward_backward([framework.Sample([1, 2, 3], [0, 1, 1], fields)])
        client.optim_step()
    everything = b"".join((tmp_path / direction).read_bytes() for direction in FIELDS)
    secrets = [b"advantage", b"ref_log_probs", *(str(number)[:8].encode() for number in numbers)]
    secrets += [number.astype(dtype).tobytes() for number in numbers for dtype in (np.float64, np.float32)]
    assert b"train_step" in everything and not [secret for secret in secrets if secret in everything]


def test_an_activation_crosses_once_however_many_ranks_share_it(train):
    def link_bytes(*sizes):
        no_tensor_norms = "optimizer/clip=fixed"  # Each rank would send those of its own shards.
        return train("parallelism=ldt", "trainer.steps=1", no_tensor_norms, *sizes).metrics()[0]["link/bytes"]

    sizes = "parallelism.tp=2", "parallelism.edge_tp=2", "parallelism.sequence_parallel=true"
    assert link_bytes(*sizes) == pytest.approx(link_bytes(), rel=1e-3)
