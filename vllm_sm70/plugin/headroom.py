"""Keeps the KV cache from taking memory that vLLM's budget does not count."""

from __future__ import annotations

from vllm.config import CacheConfig

from vllm_sm70.plugin.log import logger

HEADROOM_BYTES = 768 << 20
"""For CUDA graphs, kernels that are loaded late, and the gaps in torch's allocator."""


def cache_bytes(cache: CacheConfig, budgeted: int, free: int, activations: int) -> int:
    """vLLM leaves a tenth of the card for the context, NCCL and all of the above, which on 16 GB is
    too little. `free` is what the profile run left, and `budgeted` what vLLM would take of it."""
    usual = cache.gpu_memory_utilization == CacheConfig().gpu_memory_utilization
    fits = free - activations - HEADROOM_BYTES
    if not usual or budgeted <= fits:
        return budgeted
    logger.info("Chose --kv-cache-memory-bytes %d: more would leave no room for graphs.", fits)
    return fits
