"""The longest request that a cache of some size can hold to its end."""

from __future__ import annotations

from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.utils import get_current_attn_backends
from vllm.platforms import current_platform
from vllm.v1.attention.backends.utils import get_supported_kv_cache_layouts, resolve_kv_cache_layout
from vllm.v1.core.kv_cache_planning import _pool_bytes_per_block, get_global_kv_cache_groups
from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheGroup
from vllm.v1.worker.gpu.attn_utils import get_kv_cache_layer_configs

from vllm_sm70.machine.budget import GIB
from vllm_sm70.plugin.compat.common.context import longest_in

WORKING_BYTES = int(2.4 * GIB)
"""An estimate's room for activations, graphs, NCCL's buffers and vLLM's margin."""


def _longest(config: VllmConfig, groups: list[KVCacheGroup], pages: int) -> int:
    return longest_in(
        config, pages, lambda trial: sum(g.max_allocated_blocks_per_request(trial) for g in groups)
    )


def longest_context(config: VllmConfig, cache: KVCacheConfig) -> int:
    """An extensible cache has its final size only after the warm-up, and only in the config."""
    return _longest(config, cache.kv_cache_groups, config.cache_config.num_gpu_blocks)


def context_for_cache_bytes(config: VllmConfig, cache_bytes: int) -> int:
    """For the model that has just been built with this config."""
    current_platform.update_block_size_for_backend(config)
    if not (layers := get_kv_cache_layer_configs(config)):
        return int(config.model_config.max_model_len)
    layouts = get_supported_kv_cache_layouts(get_current_attn_backends(config))
    resolve_kv_cache_layout(config, [[each.name for each in layouts]], list(layers.values()))
    groups = get_global_kv_cache_groups(config, [layers])
    return _longest(config, groups, cache_bytes // _pool_bytes_per_block(config, groups))
