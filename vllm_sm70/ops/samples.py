"""Random calls of each op, for the start-up check and the benchmarks."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import accumulate

import torch

from vllm_sm70.ops.attention.calls import Attention, CacheWrite
from vllm_sm70.ops.deltanet.calls import HEAD, TAPS, DeltaNet
from vllm_sm70.ops.experts.calls import Stack
from vllm_sm70.ops.gemm.prepare import random_prepared
from vllm_sm70.ops.requests import BatchMix
from vllm_sm70.tiles import ceil_div

Requests = Sequence[tuple[int, int]]
"""Each one's new tokens and its length with them."""


def _batch(requests: Requests, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    counts, lengths = zip(*requests, strict=True)
    integers = partial(torch.tensor, dtype=torch.int32, device=device)
    return integers([0, *accumulate(counts)]), integers(lengths)


def attention_sample(
    requests: Requests,
    heads: int,
    page_shape: tuple[int, int, int],
    dtype: torch.dtype,
    device: torch.device,
) -> tuple[CacheWrite, Attention]:
    """`page_shape` is slots, KV heads and head size."""
    random = partial(torch.randn, device=device, dtype=torch.float16)
    page, kv_heads, head = page_shape
    most = ceil_div(max(length for _, length in requests), page)
    pages = torch.randperm(len(requests) * most, device=device).view(-1, most)
    cached = (random(pages.numel(), 2, *page_shape).to(dtype), *torch.ones(2, 1, device=device))
    fresh = [torch.arange(length - count, length, device=device) for count, length in requests]
    slots = torch.cat(
        [own[at // page] * page + at % page for own, at in zip(pages, fresh, strict=True)]
    )
    queries, out = (random(len(slots), heads, head) for _ in range(2))
    options = (head**-0.5, 0, *BatchMix.of([count for count, _ in requests]))
    return (
        CacheWrite._make((*cached, *random(2, len(slots), kv_heads, head), slots)),
        Attention._make((*cached, queries, out, pages.int(), *_batch(requests, device), *options)),
    )


def deltanet_sample(
    requests: Requests, key_heads: int, group: int, drafts: int, device: torch.device
) -> DeltaNet:
    """Requests of exactly 1 + `drafts` new tokens carry drafts."""
    random = partial(torch.randn, device=device, dtype=torch.float16)
    starts, lengths = _batch(requests, device)
    counts, heads = [count for count, _ in requests], key_heads * group
    tokens, channels, pages = (
        sum(counts),
        (2 * key_heads + heads) * HEAD,
        len(counts) * (1 + drafts),
    )
    widths = [key_heads * HEAD] * 2 + [heads * HEAD] * 2
    parts = (
        part.unflatten(1, (key_heads, -1)) for part in random(tokens, sum(widths)).split(widths, 1)
    )
    inputs = (*parts, *random(2, tokens, key_heads, group), random(tokens, heads * HEAD))
    weights = (
        random(channels, TAPS) / 2,
        random(heads).float() - 2,
        random(heads),
        random(HEAD),
        1e-6,
    )
    states = (
        random(pages, TAPS - 1 + drafts, channels),
        random(pages, heads, HEAD, HEAD).float() / 10,
    )
    table = torch.arange(pages, dtype=torch.int32, device=device).view(len(counts), -1)
    drafting = (starts.diff() == 1 + drafts).int() * (drafts > 0)
    batch = (table, -1, torch.ones_like(lengths), drafting, starts, lengths, *BatchMix.of(counts))
    return DeltaNet._make((*inputs, *weights, *states, *batch))


def random_stack(format: str, experts: int, n: int, k: int, device: torch.device) -> Stack:
    if format == "Fp16":
        return [torch.randn(experts, n, k, device=device, dtype=torch.float16) * k**-0.5]
    each = [random_prepared(n, k, 32, int(format[3:]), device)[:3] for _ in range(experts)]
    return [torch.stack(parts) for parts in zip(*each, strict=True)]
