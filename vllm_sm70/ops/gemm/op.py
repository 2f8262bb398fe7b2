"""The GEMM as torch ops. They choose the regime inside, where torch.compile cannot freeze it."""

from __future__ import annotations

from typing import Any

import torch

from vllm_sm70.ops.gemm import reference
from vllm_sm70.ops.gemm.plan import DECODE_ROWS, plan_gemm, plan_pair
from vllm_sm70.ops.gemm.prepare import PreparedWeight, require_dtype
from vllm_sm70.ops.gemm.run import Weights, fp32_sums, has_aligned_rows, run_gemm, run_pair
from vllm_sm70.ops.library import define
from vllm_sm70.runtime.cuda import card_for
from vllm_sm70.tiles import CHUNK


def awq_gemm_sm70(
    x: torch.Tensor, prepared: PreparedWeight, bias: torch.Tensor | None = None
) -> torch.Tensor:
    """Returns x @ weight + bias for fp16 `x` of shape [..., K] and fp16 `bias` of shape [N].

    Sums are in fp32 and in a fixed order. A result beyond fp16's range becomes +-65504.
    """
    if not isinstance(prepared, PreparedWeight):
        raise TypeError(f"prepared must come from awq_sm70_prepare, not be {type(prepared)}.")
    chunks, _, n, _ = prepared.words.shape
    _check(x, bias, n, chunks * CHUNK, prepared.words.device)
    y: torch.Tensor = torch.ops.sm70.quantised_linear(x.reshape(-1, x.shape[-1]), *prepared, bias)
    return y.view(*x.shape[:-1], y.shape[1])


def fp16_linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """`torch.nn.functional.linear` with the same sums and saturation as the quantised GEMM."""
    n, k = weight.shape
    _check(x, bias, n, k, weight.device)
    y: torch.Tensor = torch.ops.sm70.fp16_linear(x.reshape(-1, k), weight, bias)
    return y.view(*x.shape[:-1], n)


def paired_linear(
    x: torch.Tensor, wide: PreparedWeight, narrow: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """The products of an [M, K] `x` with a quantised and an fp16 layer, at best in one launch."""
    _check(x, None, len(narrow), narrow.shape[1], narrow.device)
    first, second = torch.ops.sm70.paired_linear(x, narrow, *wide)
    return first, second


def _check(x: torch.Tensor, bias: torch.Tensor | None, n: int, k: int, on: torch.device) -> None:
    for name, tensor in [("x", x)] if bias is None else [("x", x), ("bias", bias)]:
        require_dtype(name, tensor, torch.float16)
        if tensor.device != on:
            raise ValueError(f"{name} is on {tensor.device}, but the weight is on {on}.")
    if x.shape[-1:] != (k,):
        raise ValueError(f"x must be [..., {k}] for this weight, not {list(x.shape)}.")
    if bias is not None and bias.shape != (n,):
        raise ValueError(f"bias must be [{n}] for this weight, not {list(bias.shape)}.")


def _planned(x: torch.Tensor, weights: Weights, bias: torch.Tensor | None) -> torch.Tensor:
    card = card_for(x.device)
    plan = plan_gemm(weights.format, len(x), weights.n, weights.k, card.sm_count)
    return run_gemm(card, plan, x, weights, bias)


def quantised_on_card(
    x: torch.Tensor,
    words: torch.Tensor,
    scales: torch.Tensor,
    zeros: torch.Tensor,
    gated: bool,
    bias: torch.Tensor | None,
) -> torch.Tensor:
    if not len(x):
        return _quantised_result(x, words, scales, zeros, gated, bias)
    return _planned(x, Weights.quantised(PreparedWeight(words, scales, zeros, gated)), bias)


def fp16_on_card(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    if 0 < len(x) <= DECODE_ROWS and weight.shape[1] % CHUNK == 0 and has_aligned_rows(weight):
        return _planned(x, Weights.plain(weight), bias)
    with fp32_sums():
        y = torch.nn.functional.linear(x, weight, bias)
    return y.clamp_(-reference.LARGEST_HALF, reference.LARGEST_HALF)


def paired_on_card(
    x: torch.Tensor, narrow: torch.Tensor, *wide: Any
) -> tuple[torch.Tensor, torch.Tensor]:
    card, w = card_for(x.device), Weights.quantised(PreparedWeight(*wide))
    plan = plan_pair(w.format, len(x), w.n, len(narrow), w.k, card.sm_count)
    if plan and has_aligned_rows(narrow):
        return run_pair(card, plan, x, w, Weights.plain(narrow))
    return _apart(x, narrow, *wide)


def _apart(x: torch.Tensor, narrow: torch.Tensor, *wide: Any) -> tuple[torch.Tensor, torch.Tensor]:
    ops = torch.ops.sm70
    return ops.quantised_linear(x, *wide, None), ops.fp16_linear(x, narrow, None)


def _quantised_result(
    x: torch.Tensor,
    words: torch.Tensor,
    scales: torch.Tensor,
    zeros: torch.Tensor,
    gated: bool,
    bias: torch.Tensor | None,
) -> torch.Tensor:
    return x.new_empty(x.shape[0], scales.shape[1] // (2 if gated else 1))


define(
    "quantised_linear(Tensor x, Tensor words, Tensor scales, Tensor zeros, bool gated,"
    " Tensor? bias) -> Tensor",
    cuda=quantised_on_card,
    cpu=reference.quantised_linear,
    fake=_quantised_result,
)
define(
    "fp16_linear(Tensor x, Tensor weight, Tensor? bias) -> Tensor",
    cuda=fp16_on_card,
    cpu=reference.fp16_linear,
    fake=lambda x, weight, bias: x.new_empty(x.shape[0], weight.shape[0]),
)
define(
    "paired_linear(Tensor x, Tensor narrow, Tensor words, Tensor scales, Tensor zeros, bool gated)"
    " -> (Tensor, Tensor)",
    cuda=paired_on_card,
    cpu=_apart,
    fake=_apart,
)
