"""Our attention backend. It extends vLLM's Triton one, which runs the layers that we cannot."""

from __future__ import annotations

from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.platforms import current_platform
from vllm.v1.attention.backend import AttentionCGSupport, AttentionType
from vllm.v1.attention.backends.triton_attn import (
    TritonAttentionBackend,
    TritonAttentionImpl,
    TritonAttentionMetadataBuilder,
)

from vllm_sm70.formats.errors import Refusal
from vllm_sm70.ops.attention.calls import FORMATS, Attention, CacheWrite
from vllm_sm70.ops.attention.op import attend, write_cache
from vllm_sm70.ops.requests import BatchMix
from vllm_sm70.plugin.log import logger
from vllm_sm70.tiles import ATTENTION_TILES

BACKEND = f"{__name__}.SM70AttentionBackend"

_CACHE_DTYPES = {
    "auto": torch.float16,
    "float16": torch.float16,
    "fp8": torch.float8_e4m3fn,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
}


def batch_mix(common: Any) -> BatchMix:
    return BatchMix.of(common.query_start_loc_cpu.diff().tolist())


class SM70AttentionBuilder(TritonAttentionMetadataBuilder):
    # A graph holds the launches for one mix of requests, and lengths are read on the device.
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> Any:
        metadata = super().build(common_prefix_len, common_attn_metadata, fast_build)
        metadata.mix = batch_mix(common_attn_metadata)
        return metadata


class SM70AttentionImpl(TritonAttentionImpl):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        # Triton cannot compile e4m3 for sm_70, and our kernels take fp16 queries.
        self.supports_quant_query_input = False
        if self.kv_cache_dtype not in _CACHE_DTYPES:
            raise Refusal(
                f"--kv-cache-dtype {self.kv_cache_dtype}: use one of {', '.join(_CACHE_DTYPES)}."
            )
        self.cache_dtype = _CACHE_DTYPES[self.kv_cache_dtype]
        self.tile = None
        if not (lack := self._lack(get_current_vllm_config().model_config)):
            self.tile = ATTENTION_TILES[FORMATS[self.cache_dtype], self.head_size]
        elif self.cache_dtype != torch.float16:
            raise Refusal(
                f"This model has {lack}, so it can have no 8-bit KV cache. "
                "Leave out --kv-cache-dtype."
            )
        elif not current_platform.is_cuda():
            raise Refusal(
                f"This model has {lack}, which only vLLM's Triton attention runs. That needs a GPU."
            )
        else:
            logger.warning_once(
                "Attention runs on vLLM's slower Triton kernel: the model has %s.", lack
            )

    def _lack(self, model: Any) -> str | None:
        needs = {
            "ALiBi": self.alibi_slopes is not None,
            "attention sinks": self.sinks is not None,
            "soft-capped scores": self.logits_soft_cap,
            f"heads of size {self.head_size}": ("Fp16", self.head_size) not in ATTENTION_TILES,
            "encoder attention": self.attn_type != AttentionType.DECODER,
            "a prefix that attends both ways": model.is_mm_prefix_lm,
            f"activations in {model.dtype}": model.dtype != torch.float16,
        }
        return next((need for need, found in needs.items() if found), None)

    def _cache(
        self, layer: Any, kv_cache: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        scales = (
            getattr(layer, "k_scale", layer._k_scale),
            getattr(layer, "v_scale", layer._v_scale),
        )
        return kv_cache.view(self.cache_dtype), *scales

    def do_kv_cache_update(
        self,
        layer: Any,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
    ) -> None:
        if self.tile is None:
            super().do_kv_cache_update(layer, key, value, kv_cache, slot_mapping)
        else:
            write_cache(CacheWrite(*self._cache(layer, kv_cache), key, value, slot_mapping))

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
        if self.tile is None or attn_metadata is None:
            return super().forward(
                layer, query, key, value, kv_cache, attn_metadata, output, **options
            )
        batch = (attn_metadata.block_table, attn_metadata.query_start_loc, attn_metadata.seq_lens)
        window = self.sliding_window[0] + 1
        attend(
            Attention(
                *self._cache(layer, kv_cache),
                query,
                output,
                *batch,
                self.scale,
                window,
                *attn_metadata.mix,
            )
        )
        return output


class SM70AttentionBackend(TritonAttentionBackend):
    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type[SM70AttentionImpl]:
        return SM70AttentionImpl

    @staticmethod
    def get_builder_cls() -> type[SM70AttentionBuilder]:
        return SM70AttentionBuilder
