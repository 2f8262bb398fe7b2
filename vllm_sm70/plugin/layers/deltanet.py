"""vLLM's Gated DeltaNet layer, with everything between its projections on our kernels."""

from __future__ import annotations

from typing import Any

import torch
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.gdn_linear_attn import GatedDeltaNetAttention

from vllm_sm70.formats.errors import Refusal
from vllm_sm70.ops.deltanet.calls import HEAD, TAPS, DeltaNet
from vllm_sm70.ops.deltanet.op import deltanet, workspace
from vllm_sm70.plugin.layers.deltanet_batch import SM70DeltaNetBackend
from vllm_sm70.plugin.layers.linear import apply_both


@GatedDeltaNetAttention.register_oot
class SM70GatedDeltaNet(GatedDeltaNetAttention):
    def __init__(self, config: Any, vllm_config: Any, *arguments: Any, **options: Any) -> None:
        super().__init__(config, vllm_config, *arguments, **options)
        self._most_requests = vllm_config.scheduler_config.max_num_seqs
        found = (self.head_k_dim, self.head_v_dim, self.conv_kernel_size, self.activation)
        if found != (HEAD, HEAD, TAPS, "silu"):
            raise Refusal(
                f"{self.prefix}: its key size, value size, convolution and activation are {found}. "
                f"vllm-sm70 runs {(HEAD, HEAD, TAPS, 'silu')}, as in Qwen3.6 and Qwen3-Next."
            )

    def get_attn_backend(self) -> type[SM70DeltaNetBackend]:
        return SM70DeltaNetBackend

    def forward(self, hidden_states: torch.Tensor, output: torch.Tensor) -> None:
        qkvz, ba = apply_both(self.in_proj_qkvz, self.in_proj_ba, hidden_states)
        core = qkvz.new_empty(hidden_states.shape[0], self.value_dim // self.tp_size)
        # This op only calls `_forward_core`, and vLLM already splits its graphs there.
        torch.ops.vllm.gdn_attention_core(qkvz, ba, ba, core, self.prefix)
        output[: hidden_states.shape[0]], _ = self.out_proj(core)

    def _parts(self, projection: torch.Tensor, widths: list[int]) -> list[torch.Tensor]:
        """Views by key head. Qwen3-Next orders by head and then by part, Qwen3.5 the other way."""
        heads = self.num_k_heads // self.tp_size
        if self.gqa_interleaved_layout:
            return list(projection.unflatten(1, (heads, -1)).split(widths, dim=2))
        parts = projection.split([heads * width for width in widths], dim=1)
        return [part.unflatten(1, (heads, -1)) for part in parts]

    def _forward_core(
        self, mixed_qkv: torch.Tensor, b: torch.Tensor, a: torch.Tensor, core_attn_out: torch.Tensor
    ) -> None:
        batches = get_forward_context().attn_metadata
        if batches is None:
            # vLLM is measuring memory or warming up, with no requests.
            channels = self.conv_dim // self.tp_size
            workspace(core_attn_out.zero_(), self._most_requests, channels, prefills=True)
            return
        group = self.num_v_heads // self.num_k_heads
        inputs = (
            *self._parts(mixed_qkv, [HEAD, HEAD, group * HEAD, group * HEAD]),
            *self._parts(b, [group, group]),
        )
        weights = (
            self.conv1d.weight[:, 0],
            self.A_log,
            self.dt_bias,
            self.norm.weight,
            self.layer_norm_epsilon,
        )
        deltanet(
            DeltaNet._make(
                (*inputs, core_attn_out, *weights, *self.kv_cache, *batches[self.prefix])
            )
        )
