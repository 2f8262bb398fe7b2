"""The longest request that a cache of some size can hold to its end."""

from __future__ import annotations

from vllm.config import VllmConfig
from vllm.v1.core.kv_cache_utils import get_kv_cache_config_from_groups, get_kv_cache_groups
from vllm.v1.kv_cache_interface import KVCacheConfig

from vllm_sm70.machine.budget import GIB
from vllm_sm70.plugin.compat.common.context import longest_in
from vllm_sm70.runtime.kernel import ceil_div

WORKING_BYTES = int(1.5 * GIB)
"""An estimate's room for activations, workspaces and NCCL's buffers."""


def longest_context(config: VllmConfig, cache: KVCacheConfig) -> int:
    specs = [group.kv_cache_spec for group in cache.kv_cache_groups]

    def needed(trial: VllmConfig) -> int:
        return sum(ceil_div(s.max_memory_usage_bytes(trial), s.page_size_bytes) for s in specs)

    return longest_in(config, cache.num_blocks, needed)


def context_for_cache_bytes(config: VllmConfig, cache_bytes: int) -> int:
    """For the model that has just been built with this config."""
    layers = config.compilation_config.static_forward_context
    specs = {
        name: spec
        for name, layer in layers.items()
        if hasattr(layer, "get_kv_cache_spec") and (spec := layer.get_kv_cache_spec(config))
    }
    if not specs:
        return int(config.model_config.max_model_len)
    groups = get_kv_cache_groups(config, specs)
    return longest_context(config, get_kv_cache_config_from_groups(config, groups, cache_bytes))
