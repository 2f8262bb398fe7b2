"""This release's CUDA platform."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vllm.platforms.cuda import NvmlCudaPlatform

from vllm_sm70.machine.cards import visible_gpus
from vllm_sm70.plugin.compat.common.graphs import LONGEST_PIECEWISE, prompt_sizes
from vllm_sm70.plugin.compat.v0_19.state_pages import RoomForDrafts

if TYPE_CHECKING:
    from vllm.config import VllmConfig


def _add_graphs_for_prompts(config: VllmConfig) -> None:
    """vLLM's graphs end at twice the largest decode step. A longer prompt is launched from Python,
    which for a short one takes several times as long as the card does."""
    compilation, scheduler = config.compilation_config, config.scheduler_config
    own = compilation.cudagraph_capture_sizes, compilation.max_cudagraph_capture_size
    if own != (None, None) or config.performance_mode == "interactivity":
        return
    usual = 2 * scheduler.max_num_seqs * (1 + config.num_speculative_tokens)
    longest = min(LONGEST_PIECEWISE, scheduler.max_num_batched_tokens)
    if usual < longest:
        steps = (size for size in (1, 2, 4, *range(8, usual + 1, 8)) if size <= longest)
        compilation.cudagraph_capture_sizes = sorted({*steps, *prompt_sizes(longest)})


class GpuPlatformBase(RoomForDrafts, NvmlCudaPlatform):
    @classmethod
    def device_id_to_physical_device_id(cls, device_id: int) -> int:
        # vLLM takes NVML's order for CUDA's, and cannot read a UUID.
        return visible_gpus()[device_id].index

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: VllmConfig) -> None:
        super().apply_config_platform_defaults(vllm_config)
        if vllm_config.model_config and vllm_config.model_config.runner_type == "generate":
            _add_graphs_for_prompts(vllm_config)
