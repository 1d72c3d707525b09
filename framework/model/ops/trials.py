"""Test cases for the kernel check: each runs one operation on random inputs, forward and backward."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from framework.model.ops.attention import AttentionOptions, SampleBounds
from framework.model.ops.cached_attention import CacheBounds, LayerCache
from framework.model.ops.delta_rule import Chunks, Tokens
from framework.model.ops.padding import aligned
from framework.model.ops.qkv import HeadNorms
from framework.model.ops.rotation import Angles
from framework.model.ops.trial_inputs import NormCase, TrialInputs
from framework.model.spec.blocks.base import Heads
from framework.model.spec.forest import Forest

Trial = Callable[[Any], Sequence[Tensor]]
"""Takes an implementation and returns its results and gradients. It leaves its inputs as they were."""

_LOGIT_ROWS = 1021
_ATTENTION_OPTIONS = AttentionOptions(), AttentionOptions(scale=0.1, window=19)


def _autograd_trial(call: Callable[..., Any], leaves: Sequence[Tensor], gradients: Sequence[Tensor]) -> Trial:
    """A trial of the outputs of `call(implementation, *leaves)`, and of the leaves' gradients given the outputs'."""

    @torch.enable_grad()
    def trial(implementation: Any) -> list[Tensor]:
        fresh = [leaf.detach().requires_grad_() for leaf in leaves]
        outputs = call(implementation, *fresh)
        outputs = [outputs] if isinstance(outputs, Tensor) else outputs
        return [*(output.detach() for output in outputs), *torch.autograd.grad(outputs, fresh, gradients)]

    return trial


def _attention_inputs(inputs: TrialInputs, heads: Heads, tokens: int) -> list[Tensor]:
    """The queries, keys and values, and any sinks."""
    model = inputs.model
    value_size = model.v_head_dim if model.multi_latent_attention else heads.size
    shapes = (heads.queries, heads.size), (heads.groups, heads.size), (heads.groups, value_size)
    sinks = [inputs.normal(heads.queries, dtype=inputs.param_dtype)] if model.attention_sinks else []
    return [*(inputs.normal(tokens, *shape) for shape in shapes), *sinks]


def attention(inputs: TrialInputs) -> Iterator[Trial]:
    tokens = inputs.tokens
    cuts = sorted({0, 1, *range(38, tokens // 2, 211), tokens})  # one token, short samples and a long one
    rows = [stop - start for start, stop in itertools.pairwise(cuts)]
    shared = [0, *((count + 1) // 2 for count in rows[:-1])]
    forests = Forest.of_separate(rows), Forest([sum(pair) for pair in zip(rows, shared, strict=True)], shared)

    def call(forest: Forest, options: AttentionOptions, attend: Any, *tensors: Tensor) -> Tensor:
        query, key, value, *sinks = tensors
        bounds = SampleBounds(forest, inputs.device)
        return attend(query, key, value, bounds, replace(options, sinks=sinks[0] if sinks else None))

    for heads, forest, options in itertools.product(inputs.heads, forests, _ATTENTION_OPTIONS):
        leaves = _attention_inputs(inputs, heads, tokens)
        gradient = inputs.normal(tokens, heads.queries, leaves[2].shape[2])
        yield _autograd_trial(functools.partial(call, forest, options), leaves, [gradient])


def cached_attention(inputs: TrialInputs) -> Iterator[Trial]:
    """Three prompts, a pass in which a new one takes the place of the first, and one with a token for each."""
    passes = [
        CacheBounds([0, 1, 3], [range(23), range(1), range(150)], 160, inputs.device),
        CacheBounds([1, 3, 0], [range(1, 2), range(150, 151), range(5)], 160, inputs.device),
        CacheBounds([1, 3, 0], [range(2, 3), range(151, 152), range(5, 6)], 160, inputs.device),
    ]

    def trial(options: AttentionOptions, tensors: list[list[Tensor]], attend: Any) -> list[Tensor]:
        cache = LayerCache(slots=4)
        return [
            attend(q, k, v, cache, bounds, replace(options, sinks=sinks[0] if sinks else None))
            for bounds, (q, k, v, *sinks) in zip(passes, tensors, strict=True)
        ]

    for heads, options in itertools.product(inputs.heads, _ATTENTION_OPTIONS):
        tensors = [_attention_inputs(inputs, heads, sum(map(len, bounds.positions))) for bounds in passes]
        yield functools.partial(trial, options, tensors)


def delta_rule(inputs: TrialInputs) -> Iterator[Trial]:
    """In training, from states of zero, and in generation from given ones."""
    sizes = inputs.model.linear_attention
    assert sizes is not None
    chunks = Chunks([1, 70, inputs.tokens - 71], inputs.device)
    shape = inputs.tokens, sizes.num_value_heads // inputs.tp
    heads = [inputs.normal(*shape, size) for size in (sizes.key_head_dim, sizes.key_head_dim, sizes.value_head_dim)]
    leaves = [*heads, -inputs.normal(*shape, dtype=torch.float32).square() / 8, inputs.normal(*shape).sigmoid()]
    states = inputs.normal(3, shape[1], sizes.key_head_dim, sizes.value_head_dim, dtype=torch.float32)
    yield _autograd_trial(lambda rule, *each: rule(Tokens(*each), chunks, None)[0], leaves, [heads[2].flip(0)])
    yield lambda rule: rule(Tokens(*leaves), chunks, states)


def linear(inputs: TrialInputs) -> Iterator[Trial]:
    for shape in inputs.linears:
        yield _linear(inputs, inputs.tokens, *shape)
    for shape in inputs.linears[:1]:  # For a few tokens, as in generation, a GPU takes other kernels.
        yield _linear(inputs, 3, *shape)


def _linear(inputs: TrialInputs, tokens: int, outputs: int, width: int) -> Trial:
    rows = inputs.normal(tokens, width)
    gradient = inputs.normal(tokens, outputs)
    weight = inputs.normal(outputs, width, dtype=inputs.param_dtype) * width**-0.5
    bias = inputs.normal(outputs)

    def trial(kernel: Any) -> list[Tensor]:
        prepared = kernel.prepare(weight, inputs.dtype)
        total = torch.full_like(weight, torch.nan, dtype=torch.float32)
        for accumulate in False, True:
            kernel.weight_gradient(gradient, rows, total, accumulate)
        return [kernel.forward(rows, prepared, bias), kernel.input_gradient(gradient, prepared), total]

    return trial


def grouped_linear(inputs: TrialInputs) -> Iterator[Trial]:
    tokens = inputs.tokens
    ends = torch.tensor([1, 1, tokens // 3, tokens - 5, tokens], dtype=torch.int32, device=inputs.device)  # one is idle
    rows = inputs.normal(tokens, inputs.model.hidden_size)
    gradient = inputs.normal(tokens, inputs.mlp_width)
    weights = inputs.normal(len(ends), inputs.mlp_width, inputs.model.hidden_size)

    def trial(kernel: Any) -> list[Tensor]:
        total = torch.ones_like(weights, dtype=torch.float32)
        kernel.add_weight_gradient(gradient, rows, ends, total)
        return [kernel.matmul(rows, weights.mT, ends), kernel.matmul(gradient, weights, ends), total]

    yield trial


def rms_norm(inputs: TrialInputs) -> Iterator[Trial]:
    def call(case: NormCase, norm: Any, rows: Tensor, gain: Tensor) -> Tensor:
        return norm(rows, gain, case.eps, case.output_dtype)

    for case, gain_learns in itertools.product(inputs.norms, inputs.gains_learn):
        rows = inputs.normal(inputs.tokens, *case.shape, dtype=case.input_dtype) * 3
        gain = inputs.gain(case.shape[-1])
        gradient = inputs.normal(*rows.shape, dtype=case.output_dtype)
        if gain_learns:
            yield _autograd_trial(functools.partial(call, case), [rows, gain], [gradient])
        else:
            yield _autograd_trial(functools.partial(call, case, gain=gain), [rows], [gradient])


def _angles(inputs: TrialInputs, heads: Heads) -> Angles:
    radians = inputs.normal(inputs.tokens, heads.rotary_size // 2, dtype=torch.float32)
    return Angles.of(radians, heads.size, inputs.model.rotary_interleaved)


def split_qkv(inputs: TrialInputs) -> Iterator[Trial]:
    for heads, gains_learn in itertools.product(
        inputs.heads, inputs.gains_learn if inputs.model.qk_layernorm else [False]
    ):
        yield _split_qkv(inputs, heads, gains_learn)


def _split_qkv(inputs: TrialInputs, heads: Heads, gains_learn: bool) -> Trial:
    model = inputs.model
    angles = _angles(inputs, heads)
    gains = [inputs.gain(heads.size) for _ in range(2)]

    def call(split: Any, qkv: Tensor, query_gain: Tensor = gains[0], key_gain: Tensor = gains[1]) -> Any:
        norms = HeadNorms(query_gain, key_gain, model.layernorm_epsilon) if model.qk_layernorm else None
        return split(qkv, norms, angles)

    qkv = inputs.normal(inputs.tokens, heads.groups, heads.queries // heads.groups + 2, heads.size) * 3
    gradients = [inputs.normal(inputs.tokens, n, heads.size) for n in (heads.queries, heads.groups, heads.groups)]
    return _autograd_trial(call, [qkv, *gains] if gains_learn else [qkv], gradients)


def rotation(inputs: TrialInputs) -> Iterator[Trial]:
    def call(angles: Angles, rotate: Any, rows: Tensor) -> Tensor:
        return rotate(rows, angles)

    for heads in inputs.heads:
        for count in sorted({heads.queries, heads.groups}):
            rows, gradient = inputs.normal(2, inputs.tokens, count, heads.size)
            yield _autograd_trial(functools.partial(call, _angles(inputs, heads)), [rows], [gradient])


def swiglu(inputs: TrialInputs) -> Iterator[Trial]:
    for (*axes, width), dtype in inputs.swiglus:
        gate_up = inputs.normal(inputs.tokens, *axes, width, dtype=dtype) * 2
        gradient = inputs.normal(inputs.tokens, *axes, width // 2, dtype=dtype)
        yield _autograd_trial(lambda activate, rows: activate(rows), [gate_up], [gradient])


def cross_entropy(inputs: TrialInputs) -> Iterator[Trial]:
    columns = aligned(max(1, inputs.vocab_shard))
    logits = inputs.normal(min(inputs.tokens, _LOGIT_ROWS), columns) * 4
    targets = torch.randint(columns, (len(logits), 1), generator=inputs.generator, device=inputs.device)
    scales = inputs.normal(len(logits), 1, dtype=torch.float32)

    def trial(function: Any) -> list[Tensor]:
        gradient = logits.clone()
        return [function(gradient, targets, scales, lambda tensor, operation: tensor), gradient]

    yield trial


def _weights(inputs: TrialInputs) -> list[Tensor]:
    shapes = [(inputs.mlp_width, inputs.model.hidden_size), (inputs.model.hidden_size,)] * 4
    return [inputs.normal(*shape, dtype=torch.float32) for shape in shapes]


def statistics(inputs: TrialInputs) -> Iterator[Trial]:
    weights = _weights(inputs)
    gradients = [weight.relu() for weight in weights]
    yield lambda function: function(weights, gradients, 2.0, inputs.device).unbind()


def optimizer_step(inputs: TrialInputs) -> Iterator[Trial]:
    gradients = _weights(inputs)

    def trial(step: Any) -> list[Tensor]:
        weights = [torch.zeros_like(gradient) for gradient in gradients]
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.grad = gradient.clone()
        step(torch.optim.AdamW(weights, eps=1.0, fused=True), 3.0)  # With a small eps, the divisor would cancel out.
        return weights

    yield trial


TRIALS: dict[str, Callable[[TrialInputs], Iterator[Trial]]] = {
    "attention": attention,
    "cached_attention": cached_attention,
    "delta_rule": delta_rule,
    "linear": linear,
    "fp8_linear": linear,
    "grouped_linear": grouped_linear,
    "rms_norm": rms_norm,
    "split_qkv": split_qkv,
    "rotation": rotation,
    "swiglu": swiglu,
    "cross_entropy": cross_entropy,
    "statistics": statistics,
    "optimizer_step": optimizer_step,
}
