"""This release's Triton attention, and how it lays out the KV cache."""

from __future__ import annotations

from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.v1.attention.backends.triton_attn import TritonAttentionImpl


class AttentionImplBase(TritonAttentionImpl):
    def further_lacks(self, config: VllmConfig) -> dict[str, object]:
        return {}


def paged_cache(kv_cache: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """[page, key or value, slot, KV head, head size]"""
    return kv_cache.view(dtype)


class GatedAttentionBase(torch.nn.Module):
    def forward(
        self: Any, positions: torch.Tensor, output: torch.Tensor, hidden_states: torch.Tensor
    ) -> None:
        output.copy_(self.attend(positions, hidden_states))


def run_attention(layer: Any, *tensors: torch.Tensor) -> None:
    """Hands a query, key, value and output to the layer's backend, with no cache write before."""
    torch.ops.vllm.unified_attention_with_output(*tensors, layer.layer_name)
