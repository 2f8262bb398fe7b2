"""This release's Triton attention, and how it lays out the KV cache."""

from __future__ import annotations

from inspect import signature
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.utils.torch_utils import _encode_layer_name
from vllm.v1.attention.backends.triton_attn import TritonAttentionImpl


class AttentionImplBase(TritonAttentionImpl):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        """vLLM refuses an 8-bit cache below sm_89, where Triton cannot read one. Our kernels do."""
        named = signature(super().__init__).bind(*arguments, **options).arguments
        super().__init__(**named | {"kv_cache_dtype": "auto"})
        self.kv_cache_dtype = named["kv_cache_dtype"]

    def further_lacks(self, config: VllmConfig) -> dict[str, object]:
        """What only this release's layers can have, and our kernels lack."""
        model = config.model_config
        return {
            "a window that keeps the prompt in view": model.rswa_window is not None,
            "attention in chunks": self.chunk_lookback >= 0,
            "diffusion steps": model.is_diffusion,
        }


def paged_cache(kv_cache: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """[page, key or value, slot, KV head, head size], from [page, KV head, slot, 2 * head size]."""
    return torch.unflatten(kv_cache.view(dtype), 3, (2, -1)).permute(0, 3, 2, 1, 4)


class GatedAttentionBase(torch.nn.Module):
    def forward(self: Any, positions: torch.Tensor, hidden_states: torch.Tensor) -> Any:
        return self.attend(positions, hidden_states)


def run_attention(layer: Any, *tensors: torch.Tensor) -> None:
    """Hands a query, key, value and output to the layer's backend, with no cache write before."""
    torch.ops.vllm.unified_attention_with_output(*tensors, _encode_layer_name(layer.layer_name))
