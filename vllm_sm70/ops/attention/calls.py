"""The arguments of the attention ops."""

from __future__ import annotations

from typing import NamedTuple

import torch

FORMATS = {torch.float16: "Fp16", torch.float8_e4m3fn: "E4m3", torch.float8_e5m2: "E5m2"}


class CacheWrite(NamedTuple):
    cache: torch.Tensor
    """[page, key or value, slot, KV head, head size], in one of FORMATS"""
    key_scales: torch.Tensor
    """fp32, one in all or one a KV head. The cache holds key / scale."""
    value_scales: torch.Tensor
    keys: torch.Tensor
    """fp16 [token, KV head, head size]"""
    values: torch.Tensor
    slots: torch.Tensor
    """int64 [token], counted through all pages. A negative one is skipped."""


class Attention(NamedTuple):
    cache: torch.Tensor
    key_scales: torch.Tensor
    value_scales: torch.Tensor
    queries: torch.Tensor
    """fp16 [token, head, head size]"""
    out: torch.Tensor
    pages: torch.Tensor
    """int32 [request, page of its context]"""
    starts: torch.Tensor
    """int32 [request + 1]: each one's first token"""
    lengths: torch.Tensor
    """int32 [request]: its context, the new tokens included"""
    scale: float
    window: int
    """The keys that a token sees, its own included, or 0 for all."""
    decode_tokens: int
    """With `prefills`, the batch's `BatchMix`."""
    prefills: bool
