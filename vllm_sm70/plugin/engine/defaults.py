"""What we choose where the user gave no flag. docs/memory.md gives the reasons."""

from __future__ import annotations

import json

from vllm_sm70.machine.budget import SMALL_CARD_BYTES
from vllm_sm70.models.family import ModelFamily
from vllm_sm70.plugin.compat.api import EngineArgs, ModelConfig, current_platform
from vllm_sm70.plugin.compat.log import logger

_FITTED = -1


def _choose(
    arguments: EngineArgs, name: str, value: object, why: str, unset: str | None = None
) -> None:
    if getattr(arguments, name) == unset:
        setattr(arguments, name, value)
        flag = f"--{name.replace('_', '-')}" + ("" if value is True else f" {json.dumps(value)}")
        logger.info("Chose %s: %s.", flag, why)


def for_model(arguments: EngineArgs, model: ModelConfig, family: ModelFamily) -> None:
    if arguments.max_model_len is None:
        # Not as the flag, which vLLM takes for the length of a model whose config names none.
        model.original_max_model_len = _FITTED
        logger.info("Chose --max-model-len %d: the longest context that fits.", _FITTED)
    small = current_platform.get_device_total_memory() < SMALL_CARD_BYTES
    _choose(arguments, "max_num_seqs", 16 if small else 64, "every decode batch gets a CUDA graph")
    in_chunks = model.is_chunked_prefill_supported and arguments.enable_chunked_prefill is not False
    if family.has_deltanet:
        _choose(arguments, "mamba_ssm_cache_dtype", "float32", "our kernels need it", unset="auto")
        # A chunk must then hold a whole page, which can be a few thousand tokens.
        if in_chunks and (arguments.max_num_batched_tokens or 4096) >= 4096:
            why = "a chat's next turn starts from its last"
            _choose(arguments, "enable_prefix_caching", True, why)
    if in_chunks:
        chunk = max(4096, arguments.max_num_seqs)
        _choose(arguments, "max_num_batched_tokens", chunk, "the chunk of a long prompt")
    if model.multimodal_config and (pixels := family.pixels_per_token):
        tokens = 2048 if small else 4096
        size = {"shortest_edge": 64 * pixels, "longest_edge": tokens * pixels}
        why = f"an image or a video takes at most {tokens} tokens"
        _choose(arguments, "mm_processor_kwargs", {"size": size}, why)
        model.multimodal_config.mm_processor_kwargs = arguments.mm_processor_kwargs
    if family.mixes_head_sizes and arguments.attention_config.backend is None:
        _choose(arguments, "attention_backend", "CUSTOM", "vLLM would give this model to Triton")
    if arguments.enable_lora:
        why = "so many adapters stay in host memory, and need not be read again"
        _choose(arguments, "max_cpu_loras", max(16, arguments.max_loras), why)
    if flags := family.optional_flags():
        logger.info("Flags that this model can also use: %s", flags)
