"""The attention layer of Qwen3.5 and Qwen3-Next, in three launches between its projections."""

from __future__ import annotations

from typing import Any

import torch

from vllm_sm70.ops.attention.calls import RotatedWrite
from vllm_sm70.ops.attention.op import write_rotated
from vllm_sm70.ops.attention.tiles import ROTARY_SIZES, ROTATED_HEADS
from vllm_sm70.plugin.compat.api import (
    GatedAttentionBase,
    gated_attention_layers,
    get_forward_context,
    run_attention,
)
from vllm_sm70.plugin.layers.attention import SM70AttentionImpl


class SM70GatedAttentionImpl(SM70AttentionImpl):
    """It does the norms, the rotary embedding, the cache write and the gate inside vLLM's attention
    op, where vLLM already splits its graphs."""

    def __init__(self, stock: Any) -> None:
        self.__dict__.update(vars(stock.attn.impl))
        self.query_norm, self.key_norm, self.rotary = stock.q_norm, stock.k_norm, stock.rotary_emb
        self.height_pairs, self.width_pairs = (_sections(self.rotary) or (0, 0, 0))[1:]

    def forward(
        self,
        layer: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: Any,
        output: torch.Tensor,
        **options: Any,
    ) -> Any:
        """Here `query` is the whole projection, and `key` is the positions."""
        if attn_metadata is None:
            return output.zero_()
        sizes = (2 * self.num_heads, self.num_kv_heads, self.num_kv_heads)
        gated, keys, values = query.view(len(query), -1, self.head_size).split(sizes, dim=1)
        cache = self.cache_of(layer, kv_cache)
        call = RotatedWrite(
            *cache,
            keys=keys,
            values=values,
            slots=get_forward_context().slot_mapping[layer.layer_name],
            queries=gated[:, ::2],
            rotated=torch.empty_like(output),
            query_weights=self.query_norm.weight,
            key_weights=self.key_norm.weight,
            epsilon=self.query_norm.variance_epsilon,
            table=self.rotary.cos_sin_cache,
            positions=key,
            height_pairs=self.height_pairs,
            width_pairs=self.width_pairs,
        )
        write_rotated(call)
        self.attend(layer, cache, call.rotated, attn_metadata, output, gate=gated[:, 1::2])
        return output


class SM70GatedAttention(GatedAttentionBase):
    """It takes over the stock layer's modules, under the same names."""

    qkv_proj: Any
    attn: Any
    o_proj: Any

    def __init__(self, stock: Any) -> None:
        super().__init__()
        for name, module in stock.named_children():
            self.add_module(name, module)
        self.attn.impl = SM70GatedAttentionImpl(stock)

    def attend(self, positions: torch.Tensor, hidden_states: torch.Tensor) -> torch.Tensor:
        projected = self.qkv_proj(hidden_states)[0]
        out = projected.new_empty(projected.shape[0], self.attn.num_heads, self.attn.head_size)
        run_attention(self.attn, projected, positions, positions, out)
        y: torch.Tensor = self.o_proj(out.flatten(1))[0]
        return y


def _sections(rotary: Any) -> list[int] | None:
    return getattr(rotary, "mrope_section", None)


def _can_fuse(stock: Any) -> bool:
    impl, rotary = stock.attn.impl, stock.rotary_emb
    return (
        type(impl) is SM70AttentionImpl
        and not impl.fallback
        and not impl.is_encoder
        and impl.head_size in ROTATED_HEADS
        and stock.attn_output_gate
        and rotary.is_neox_style
        and rotary.rotary_dim in ROTARY_SIZES
        and (not _sections(rotary) or (rotary.mrope_interleaved and len(rotary.mrope_section) == 3))
    )


def fuse_attention(model: torch.nn.Module) -> int:
    """Returns how many layers were fused."""
    fusable = {name: each for name, each in gated_attention_layers(model) if _can_fuse(each)}
    for name, stock in fusable.items():
        model.set_submodule(name, SM70GatedAttention(stock))
    return len(fusable)
