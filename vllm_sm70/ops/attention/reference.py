"""Attention in plain PyTorch, which is what runs on a CPU."""

from __future__ import annotations

import torch

from vllm_sm70.ops.attention.calls import Attention, CacheWrite


def write_cache(call: CacheWrite) -> None:
    real = (call.slots >= 0).nonzero()[:, 0]
    slots, page_slots = call.slots[real], call.cache.shape[2]
    largest = torch.finfo(call.cache.dtype).max
    parts = ((call.keys, call.key_scales), (call.values, call.value_scales))
    for part, (fresh, scales) in enumerate(parts):
        scaled = (fresh[real].float() * (1 / scales.view(-1, 1))).clamp(-largest, largest)
        call.cache[slots // page_slots, part, slots % page_slots] = scaled.to(call.cache.dtype)


def attend(call: Attention) -> None:
    page_slots, kv_heads = call.cache.shape[2:4]
    starts = call.starts.tolist()
    for request, length in enumerate(call.lengths.tolist()):
        mine = slice(starts[request], starts[request + 1])
        tokens = mine.stop - mine.start
        if not tokens or not length:
            continue
        window = call.window or length
        seen = torch.arange(max(0, length - tokens + 1 - window), length, device=call.out.device)
        cached = call.cache[call.pages[request, seen // page_slots], :, seen % page_slots].float()
        keys = cached[:, 0] * call.key_scales.view(-1, 1)
        values = cached[:, 1] * call.value_scales.view(-1, 1)
        queries = call.queries[mine].float().unflatten(1, (kv_heads, -1))
        scores = torch.einsum("thgd,khd->hgtk", queries, keys) * call.scale
        back = seen[-tokens:, None] - seen
        weights = scores.masked_fill((back < 0) | (back >= window), -torch.inf).softmax(dim=-1)
        call.out[mine] = torch.einsum("hgtk,khd->thgd", weights, values).flatten(1, 2)
