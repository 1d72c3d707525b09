"""FlashAttention's variable-length operators, a sample at a time. Tensors are tokens x heads x head size."""

import itertools

import torch


def _check(query, key, value, cu_seqlens_q, dropout, is_causal):
    torch._check(query.dtype == key.dtype == value.dtype, lambda: "query, key and value must have the same dtype")
    torch._check(query.itemsize == 2, lambda: "FlashAttention only support fp16 and bf16 data type")
    size = query.shape[2]
    torch._check(size == key.shape[2] == value.shape[2], lambda: "query, key and value must have one head size")
    torch._check(size <= 256 and size % 8 == 0, lambda: "head_size must be a multiple of 8, and at most 256")
    torch._check(query.stride(2) == key.stride(2) == value.stride(2) == 1, lambda: "The last axis must be contiguous")
    torch._check(cu_seqlens_q.dtype == torch.int32, lambda: "cu_seqlens_q must have dtype int32")
    torch._check(int(cu_seqlens_q[-1]) == len(query), lambda: "cu_seqlens_q would leave rows unwritten")
    torch._check(is_causal and not dropout, lambda: "Only causal attention without dropout is simulated")


def _samples(cu_seqlens_q, cu_seqlens_k, max_q, max_k, seqused_k=None):
    """Yields the rows of each sample's queries, and those of its keys."""
    key_counts = cu_seqlens_k.diff() if seqused_k is None else seqused_k
    torch._check(key_counts.dtype == torch.int32, lambda: "cu_seqlens_k and seqused_k must have dtype int32")
    torch._check(len(cu_seqlens_k) == len(cu_seqlens_q), lambda: "cu_seqlens_k must have batch_size + 1 entries")
    keys = zip(cu_seqlens_k[:-1].tolist(), key_counts.tolist(), strict=True)
    for (start, stop), (key_start, count) in zip(itertools.pairwise(cu_seqlens_q.tolist()), keys, strict=True):
        torch._check(stop - start <= max_q and count <= max_k, lambda: "A sample is longer than max_q or max_k")
        yield slice(start, stop), slice(key_start, key_start + count)


def _by_head(rows, heads):
    """As heads x tokens x head size, in fp32, with each grouped head repeated."""
    return rows.float().repeat_interleave(heads // rows.shape[1], dim=1).transpose(0, 1)


def _scores(query, key, scale, window_size_left):
    """The queries are those of the last tokens."""
    earlier = key.shape[1] - query.shape[1]
    sees = torch.ones(query.shape[1], key.shape[1], dtype=torch.bool).tril(earlier)
    if window_size_left is not None:
        sees = sees.triu(earlier - window_size_left)
    return (query @ key.mT).mul_(scale).masked_fill_(~sees, -torch.inf)


def forward(query, key, value, cu_q, cu_k, max_q, max_k, dropout, is_causal, debug, *, scale, **options):
    _check(query, key, value, cu_q, dropout, is_causal)
    heads = query.shape[1]
    output, logsumexp = torch.empty(query.shape, dtype=query.dtype), torch.empty(heads, len(query))
    for own, seen in _samples(cu_q, cu_k, max_q, max_k, options.get("seqused_k")):
        q, k, v = (_by_head(rows, heads) for rows in (query[own], key[seen], value[seen]))
        scores = _scores(q, k, scale, options.get("window_size_left"))
        logsumexp[:, own] = scores.logsumexp(dim=2)
        output[own] = (scores.softmax(dim=2) @ v).transpose(0, 1)
    return output, logsumexp, torch.zeros(2, dtype=torch.uint64), torch.zeros((), dtype=torch.uint64), torch.empty(0)


def backward(gradient, query, key, value, output, logsumexp, cu_q, cu_k, max_q, max_k, *_, scale, **options):
    heads = query.shape[1]
    for_query, for_key, for_value = (torch.empty(each.shape, dtype=each.dtype) for each in (query, key, value))
    for own, seen in _samples(cu_q, cu_k, max_q, max_k):
        g, o, q, k, v = (_by_head(x, heads) for x in (gradient[own], output[own], query[own], key[seen], value[seen]))
        weights = _scores(q, k, scale, options.get("window_size_left")).sub_(logsumexp[:, own, None]).exp_()
        for_scores = (g @ v.mT).sub_((g * o).sum(dim=2, keepdim=True)).mul_(weights).mul_(scale)
        for_query[own] = (for_scores @ k).transpose(0, 1)
        for total, by_head in (for_key, for_scores.mT @ q), (for_value, weights.mT @ g):
            total[seen] = by_head.unflatten(0, (key.shape[1], -1)).sum(dim=1).transpose(0, 1)
    return for_query, for_key, for_value


KERNELS = {"_flash_attention_forward": forward, "_flash_attention_backward": backward}
