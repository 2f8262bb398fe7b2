"""Which of a model's layers are the gated attention of Qwen3-Next and Qwen3.5."""

from __future__ import annotations

from typing import Any

import torch

_GATED_ATTENTION = "vllm.model_executor.models.qwen3_next.Qwen3NextAttention"
_TABLE_ROTARIES = ("RotaryEmbedding", "YaRNScalingRotaryEmbedding", "SM70MRotaryEmbedding")


def gated_attention_layers(model: torch.nn.Module) -> list[tuple[str, Any]]:
    """Those whose `forward` is that of Qwen3-Next, with a rotary embedding that only reads its
    table."""
    return [
        (name, layer)
        for name, layer in model.named_modules()
        if f"{type(layer).__module__}.{type(layer).__name__}" == _GATED_ATTENTION
        and type(layer.rotary_emb).__name__ in _TABLE_ROTARIES
    ]
