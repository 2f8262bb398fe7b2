"""Turns a checkpoint's MTP head on where it costs no context and no stream: docs/drafts.md."""

from __future__ import annotations

import json
import shlex

from vllm_sm70.machine.budget import USABLE
from vllm_sm70.models.draft_cost import DraftCost
from vllm_sm70.models.draft_schedule import speculative_config
from vllm_sm70.models.family import ModelFamily
from vllm_sm70.plugin.compat.api import (
    WORKING_BYTES,
    EngineArgs,
    ModelConfig,
    against_drafts,
    current_platform,
)
from vllm_sm70.plugin.compat.log import logger
from vllm_sm70.plugin.loading.loaders import LOADERS, SM70ModelLoader

_BUFFER_BYTES = 256 << 20
"""What a loaded model holds beyond its files, such as the rotary embedding's table."""


def _is_decided(arguments: EngineArgs) -> bool:
    flags = ("speculative_config", "spec_method", "spec_model", "spec_tokens")
    return any(getattr(arguments, flag, None) is not None for flag in flags)


def _memory_cost(arguments: EngineArgs, model: ModelConfig, cost: DraftCost) -> str | None:
    """What the cache would no longer hold, if anything."""
    if (without := arguments.kv_cache_memory_bytes) is None:
        part = min(USABLE, arguments.gpu_memory_utilization or USABLE)
        budget = int(part * current_platform.get_device_total_memory())
        without = budget - cost.model_bytes - _BUFFER_BYTES - WORKING_BYTES
        with_drafts = without - cost.drafter_bytes
    else:
        with_drafts = without
    if arguments.num_gpu_blocks_override:
        return "the cache has a fixed number of pages"
    for what, fitting, wanted in (
        ("tokens of context", cost.context, model.max_model_len),
        ("streams", cost.streams, arguments.max_num_seqs),
    ):
        if (after := fitting(with_drafts, drafts=True)) < wanted:
            before = min(wanted, fitting(without, drafts=False))
            return f"by an estimate they leave room for {after} {what}, in place of {before}"
    return None


def choose_drafts(arguments: EngineArgs, model: ModelConfig, family: ModelFamily) -> None:
    if _is_decided(arguments) or not family.suggested_drafts or model.runner_type != "generate":
        arguments.speculative_config = arguments.speculative_config or None
        return
    config = speculative_config(family.suggested_drafts, arguments.max_num_seqs)
    flag = f"--speculative-config {shlex.quote(json.dumps(config))}"
    if not (reason := against_drafts(arguments)):
        if LOADERS.get(arguments.load_format) is not SM70ModelLoader:
            return
        _, contents = SM70ModelLoader(arguments.create_load_config()).find_files(model)
        cost = DraftCost.of(
            model.hf_text_config.to_dict(),
            contents.tensors,
            arguments.tensor_parallel_size,
            cache_value_bytes=1 if arguments.kv_cache_dtype.startswith("fp8") else 2,
        )
        if cost is None:
            return
        reason = _memory_cost(arguments, model, cost)
    if reason:
        logger.info("MTP drafts stay off: %s. To turn them on: %s", reason, flag)
    else:
        arguments.speculative_config = config
        undo = "--speculative-config '{}'"
        logger.info("Chose %s: they cost no context. To turn drafts off: %s", flag, undo)
