"""The router in plain PyTorch, which is what runs on a CPU."""

from __future__ import annotations

import torch

from vllm_sm70.ops.router.calls import Route, Scoring

_FLOAT = torch.finfo(torch.float32)


def route(call: Route) -> None:
    logits, (tokens, top_k) = call.logits.float(), call.choices.shape
    scores = logits.softmax(1) if call.scoring == Scoring.SOFTMAX else logits
    scores = scores.sigmoid() if call.scoring == Scoring.SIGMOID else scores
    scores = scores.where(scores >= _FLOAT.smallest_normal, 0)
    keys = scores if call.bias is None else (scores + call.bias).nan_to_num(_FLOAT.min)
    if call.top_groups < call.groups:
        by_group = keys.unflatten(1, (call.groups, -1))
        ranks = by_group.topk(2).values.sum(2).argsort(descending=True, stable=True).argsort()
        keys = by_group.masked_fill(ranks[..., None] >= call.top_groups, -torch.inf).flatten(1)
    choices = keys.argsort(dim=1, descending=True, stable=True)[:, :top_k]
    weights = scores.gather(1, choices)
    if call.renormalize:
        total = weights.sum(1, keepdim=True)
        weights /= total.where(total > 0, 1)
    if call.padding is not None:
        choices = choices.masked_fill(call.padding[:, None], -1)
        weights = weights.masked_fill(call.padding[:, None], 0)
    call.weights.copy_(weights * call.scale)
    call.choices.copy_(choices)
    pairs = torch.arange(tokens * top_k, device=call.sources.device)
    call.sources.copy_(pairs.view(top_k, tokens).T)
