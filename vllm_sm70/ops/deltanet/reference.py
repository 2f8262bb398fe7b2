"""The DeltaNet core in plain PyTorch, token by token, which is what runs on a CPU."""

from __future__ import annotations

import torch
from torch.nn.functional import silu, softplus

from vllm_sm70.ops.deltanet.calls import HEAD, TAPS, DeltaNet


def deltanet(call: DeltaNet) -> None:
    call.out.zero_()
    starts = call.starts.tolist()
    for request, length in enumerate(call.lengths.tolist()):
        mine = slice(starts[request], starts[request + 1])
        if length and mine.stop > mine.start and call.pages[request, 0] != call.padding_page:
            _advance(call, request, mine, has_past=length > mine.stop - mine.start)


def _unit(vectors: torch.Tensor, group: int) -> torch.Tensor:
    scaled = vectors * (vectors.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
    return scaled.repeat_interleave(group, dim=1)


def _advance(call: DeltaNet, request: int, mine: slice, has_past: bool) -> None:
    _, key_heads, group = call.b.shape
    pages, drafting = call.pages[request].tolist(), bool(call.drafting[request])
    resumed = int(call.accepted[request]) - 1
    history = call.history[pages[0], resumed : resumed + TAPS - 1]
    state = call.matrices[pages[resumed]]
    if not has_past:
        history, state = torch.zeros_like(history), torch.zeros_like(state)

    fresh = torch.cat([part[mine].flatten(1) for part in (call.q, call.k, call.v)], dim=1)
    inputs = torch.cat((history, fresh))
    kept = inputs[1:] if drafting else inputs[1 - TAPS :]
    call.history[pages[0], : len(kept)] = kept
    mixed = silu((inputs.float().unfold(0, TAPS, 1) * call.taps).sum(-1)).unflatten(1, (-1, HEAD))
    q, k, v = mixed.split([key_heads, key_heads, key_heads * group], dim=1)
    q, k = _unit(q, group), _unit(k, group)
    betas = call.b[mine].flatten(1).float().sigmoid()
    decays = (-call.a_log.exp() * softplus(call.a[mine].flatten(1).float() + call.dt_bias)).exp()

    results = torch.empty_like(v)
    for token in range(len(v)):
        state = state * decays[token, :, None, None]
        update = betas[token, :, None, None] * (v[token, ..., None] - state @ k[token, ..., None])
        state += update * k[token, :, None]
        results[token] = (state @ q[token, ..., None])[..., 0] * HEAD**-0.5
        if drafting or token == len(v) - 1:
            call.matrices[pages[token if drafting else 0]] = state

    results *= (results.square().mean(-1, keepdim=True) + call.epsilon).rsqrt() * call.norm_weights
    call.out[mine] = results.flatten(1) * silu(call.z[mine].flatten(1).float())
