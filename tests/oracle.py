"""Plain `transformers` and AdamW. Of Horseshoe it borrows only a tokenizer to save beside the model."""

import functools
import json
import math
from collections import defaultdict
from dataclasses import dataclass

import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from framework.model.hf.tokenizer import byte_tokenizer

LR, WEIGHT_DECAY, MAX_NORM, STEPS, BATCH_SIZE = 3e-3, 0.1, 1.0, 5, 8


def save_llama(folder, tied, max_shard_size="1GB", family="llama", **config):
    torch.manual_seed(1)
    shape = {"vocab_size": 260, "hidden_size": 36, "intermediate_size": 48, "num_hidden_layers": 8}
    heads = {"num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 8}
    config["bos_token_id"], config["eos_token_id"] = 256, 257
    config["pad_token_id"] = byte_tokenizer().eos_token_id if tied else None  # as in SmolLM2
    config = AutoConfig.for_model(family, **shape | heads | config, initializer_range=0.1, tie_word_embeddings=tied)
    model = AutoModelForCausalLM.from_config(config)
    for name, tensor in model.state_dict().items():
        if "router.bias" in name or "e_score" in name:  # Larger ones would choose the same experts for all tokens.
            torch.nn.init.uniform_(tensor, -0.1, 0.1)
        elif name.endswith("A_log"):  # A state must last for many tokens, or it would not matter where it comes from.
            torch.nn.init.uniform_(tensor, -5, -1)
        elif "conv1d" in name:  # With smaller ones, the norm after the delta rule would magnify rounding errors.
            torch.nn.init.uniform_(tensor, -1, 1)
        elif is_vector(name, tensor):
            torch.nn.init.uniform_(tensor, 0.5, 1.5)
            if hasattr(config, "linear_num_key_heads") and "linear_attn" not in name:  # These gains are 1 + weight.
                tensor -= 1
            if (
                family.startswith("gemma4") and "q_norm" in name
            ):  # Its softmax has no scale, and would magnify rounding.
                tensor /= 4
    model.save_pretrained(folder, max_shard_size=max_shard_size)
    byte_tokenizer().save_pretrained(folder)
    return folder


def is_vector(name, tensor):
    return tensor.ndim == 1 or name.endswith("_bias")  # gpt-oss stacks its experts' biases.


def load(folder):
    model, info = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(info.values()), info
    return model


def read_samples(file, model_folder, question="question", answer="answer"):
    tokenizer, samples = AutoTokenizer.from_pretrained(model_folder), []
    for record in map(json.loads, file.read_text().splitlines()):
        asked = [{"role": "user", "content": record[question]}]
        prompt = tokenizer.apply_chat_template(asked, add_generation_prompt=True)["input_ids"]
        tokens = tokenizer.apply_chat_template([*asked, {"role": "assistant", "content": record[answer]}])["input_ids"]
        labels = [-100] * len(prompt) + tokens[len(prompt) : -1] + [-100]  # The last token is the newline.
        samples.append((torch.tensor(tokens), torch.tensor(labels)))
    return samples


def mean_loss(model, samples):
    total = sum(
        torch.nn.functional.cross_entropy(model(tokens[None]).logits[0, :-1], labels[1:], reduction="sum")
        for tokens, labels in samples
    )
    return total / sum(int((labels != -100).sum()) for _, labels in samples)


def flat(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors]).double()


def adamw(model):
    groups = [
        {"params": [w for name, w in model.named_parameters() if not is_vector(name, w)], "weight_decay": WEIGHT_DECAY},
        {"params": [w for name, w in model.named_parameters() if is_vector(name, w)], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, lr=LR, betas=(0.9, 0.95), eps=1e-8)


def batch(samples, step):
    return [samples[(step * BATCH_SIZE + i) % len(samples)] for i in range(BATCH_SIZE)]


def assign(samples, microbatches):
    """As the manual says: the longest sample that is left goes to the shortest microbatch."""
    assigned = [[] for _ in range(microbatches)]
    for sample in sorted(samples, key=lambda sample: -len(sample[0])):
        min(assigned, key=lambda microbatch: sum(len(tokens) for tokens, _ in microbatch)).append(sample)
    return assigned


@dataclass
class Outcome:
    metrics: list
    start: torch.Tensor
    end: torch.Tensor


@functools.cache
def fine_tune(model_folder, data_folder, norm_type=2.0, skip=(), loss=mean_loss, val_loss=mean_loss):
    """The steps in `skip` are measured and not applied."""
    model = load(model_folder)
    train, val = (read_samples(data_folder / f"{part}.jsonl", model_folder) for part in ("train", "val"))
    weights = list(model.parameters())
    optimizer = adamw(model)
    start, metrics = flat(weights), [{"val/loss": val_loss(model, val).item()}]
    for step in range(STEPS):
        optimizer.zero_grad()
        (value := loss(model, batch(train, step))).backward()
        gradient = flat(w.grad for w in weights)
        norm = gradient.norm(norm_type).item()
        metrics.append(
            {
                "train/loss": value.item(),
                "clip/max_grad_norm": norm,
                "clip/weight_norm": flat(weights).norm().item(),
                "clip/num_zero_grad": int((gradient == 0).sum()),
            }
        )
        if step + 1 not in skip:
            for weight in weights:
                weight.grad /= max(1.0, norm / MAX_NORM)
            optimizer.step()
    metrics[-1]["val/loss"] = val_loss(model, val).item()
    return Outcome(metrics, start, flat(weights))


def trained_weights(model):
    return [weight for weight in model.parameters() if weight.requires_grad]


def fine_tune_adapters(model, data_folder, tokenizer_folder):
    """Trains those weights of a `peft` model that are not frozen."""
    weights, optimizer = trained_weights(model), adamw(model)
    train, start, metrics = read_samples(data_folder / "train.jsonl", tokenizer_folder), flat(weights), [{}]
    for step in range(STEPS):
        optimizer.zero_grad()
        (loss := mean_loss(model, batch(train, step))).backward()
        norm = torch.nn.utils.clip_grad_norm_(weights, MAX_NORM).item()
        metrics.append({"train/loss": loss.item(), "clip/max_grad_norm": norm})
        optimizer.step()
    return Outcome(metrics, start, flat(weights))


def overrides(model_folder, data_folder):
    """Horseshoe's settings for the same run."""
    return [
        *(
            f"model.path={model_folder or 'null'}",
            f"data.path={data_folder}/train.jsonl",
            f"data.val_path={data_folder}/val.jsonl",
        ),
        *("data.shuffle=false", f"trainer.steps={STEPS}", f"trainer.batch_size={BATCH_SIZE}", f"optimizer.lr={LR}"),
        *(f"optimizer.weight_decay={WEIGHT_DECAY}", "optimizer/lr_schedule=constant", "optimizer/clip=fixed"),
        "callbacks=[evaluate,export]",
    ]


def assert_invariant(run, expected, weights=None):
    """Loss and norm within 1e-4, and the weights within 1e-3 of the distance that they moved."""
    for row, wanted in zip(run.metrics(), expected.metrics, strict=True):
        for name, value in wanted.items():
            # A gradient element can cancel to exactly zero in one order of summation and not in another.
            # A reward is a difference of sums near -100, which TRL holds in fp32, and may be next to zero.
            slack = 2 if name == "clip/num_zero_grad" else 1e-4 * ("reward" in name)
            assert math.isclose(row[name], value, rel_tol=1e-4, abs_tol=slack), (row["step"], name, row[name], value)
    trained = flat(weights or load(run.path / "hf").parameters())
    assert (trained - expected.end).norm() < 1e-3 * (expected.end - expected.start).norm()


def stored_weights(run):
    """By name, from the pieces in the newest checkpoint, put together as its format is documented."""
    pieces = defaultdict(list)
    for file in max((run.path / "checkpoints").glob("step*")).glob("*/rank-*.json"):
        tensors = load_file(file.with_suffix(".safetensors"))
        for name, axes in json.loads(file.read_text())["pieces"].items():
            indices = [
                torch.tensor([i for stretch in axis for i in range(*stretch)], dtype=torch.long) for axis in axes
            ]
            pieces[name] += [(indices, tensors[f"{name}/weight"])] * bool(len(indices[0]))
    weights = {}
    for name, parts in pieces.items():
        weights[name] = torch.empty(
            torch.tensor([[i.max() + 1 for i in indices] for indices, _ in parts]).amax(0).tolist()
        )
        for indices, tensor in parts:
            weights[name][torch.meshgrid(indices, indexing="ij")] = tensor
    return weights
