"""`make bench-forms`: what the PyTorch forms of vLLM 0.35's compiled ops add to a step."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module

import torch

from benchmarks.report import Report, Row
from benchmarks.shapes import LM_HEAD
from benchmarks.timing import microseconds
from benchmarks.twin import DEVICE
from vllm_sm70.machine.cards import voltas
from vllm_sm70.machine.mode import SWITCH
from vllm_sm70.plugin.compat.releases import installed

ROWS, HIDDEN = LM_HEAD
LAYERS, KV_HEADS, HEAD = 5, 4, 128
"""Of a block drafter at TP=2."""
random = partial(torch.randn, device=DEVICE, dtype=torch.float16)


def forms(tokens: int) -> dict[str, Callable[[], object]]:
    table, out = random(ROWS, HIDDEN), random(tokens, HIDDEN)
    ids = torch.randint(2 * ROWS, (tokens,), device=DEVICE)
    keys, weights = random(LAYERS, tokens, KV_HEADS, HEAD), random(LAYERS, HEAD)
    positions = torch.arange(tokens, device=DEVICE).repeat(LAYERS)
    turns = torch.complex(*torch.randn(2, tokens, HEAD // 2, device=DEVICE)).sgn()
    angles = torch.cat([turns.real, turns.imag], 1).half()
    ops, ranges = torch.ops._C, (0, ROWS, 0, 2 * ROWS, 2 * ROWS)
    return {
        "a rank's embedding": partial(ops.vocab_parallel_embedding, out, ids, table, *ranges),
        "one plain lookup": partial(torch.index_select, table, 0, ids % ROWS, out=out),
        "the keys' norm": partial(ops.rms_norm, torch.empty_like(keys), keys, weights, 1e-6),
        "their rotation": partial(ops.rotary_embedding, positions, keys, None, HEAD, angles, True),
    }


def rows() -> Iterator[Row]:
    for tokens in (1, 16, 1024):
        calls = forms(tokens).items()
        times = {name: microseconds(lambda call: call(), [call] * 100) for name, call in calls}
        yield {"tokens": tokens, **times}


if __name__ == "__main__":
    if installed() == "0.19.1":
        raise SystemExit("vLLM 0.19.1 has its own kernels for these. Add VLLM=0.35.")
    os.environ.setdefault(SWITCH, "" if voltas() else "ptx")
    import_module("vllm._custom_ops")
    Report("forms", torch.cuda.get_device_name(DEVICE)).add("In a CUDA graph, µs", rows())
