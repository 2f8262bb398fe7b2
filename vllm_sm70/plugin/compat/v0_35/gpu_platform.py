"""This release's CUDA platform, kept away from its compiled libraries and from FlashInfer."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from vllm.platforms.cuda import NvmlCudaPlatform
from vllm.platforms.interface import get_assigned_physical_gpu_ids

from vllm_sm70.machine.cards import visible_gpus
from vllm_sm70.plugin.compat.common.graphs import LONGEST_PIECEWISE, prompt_sizes
from vllm_sm70.plugin.compat.v0_35.graphs import LONGEST_PROMPT, batch_sizes, has_whole_graphs
from vllm_sm70.plugin.compat.v0_35.state_pages import RoomForDrafts

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.config.compilation import CUDAGraphCaptureDefaults
    from vllm.config.kernel import IrOpPriorityConfig


class GpuPlatformBase(RoomForDrafts, NvmlCudaPlatform):
    """A physical id is NVML's and a visible one CUDA's. vLLM takes the two orders for the same,
    which beside a display card they are not. A logical id counts the cards of one replica."""

    @classmethod
    def visible_device_id_to_physical_device_id(cls, device_id: int) -> int:
        return visible_gpus()[device_id].index

    @classmethod
    def device_id_to_physical_device_id(cls, device_id: int) -> int:
        if assigned := get_assigned_physical_gpu_ids():
            return int(assigned[device_id])
        return cls.visible_device_id_to_physical_device_id(device_id)

    @classmethod
    def logical_device_id_to_visible_device_id(cls, device_id: int) -> int:
        physical = cls.device_id_to_physical_device_id(device_id)
        return [gpu.index for gpu in visible_gpus()].index(physical)

    @classmethod
    def is_arch_support_pdl(cls) -> bool:
        """vLLM asks torch, which would answer for a newer GPU that stands in for a V100."""
        return False

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: VllmConfig) -> None:
        # Otherwise vLLM imports FlashInfer, which needs CUDA 13, before it asks for the capability.
        os.environ["VLLM_USE_FLASHINFER_SAMPLER"] = "0"
        os.environ["VLLM_USE_FUSED_MOE_GROUPED_TOPK"] = "0"
        # Without torch.compile the default is "all", which calls the compiled ops.
        custom_ops = vllm_config.compilation_config.custom_ops
        if not {"all", "none"} & set(custom_ops):
            custom_ops.append("none")

    def get_cudagraph_capture_defaults(self, vllm_config: VllmConfig) -> CUDAGraphCaptureDefaults:
        from vllm.config.compilation import CUDAGraphCaptureDefaults

        longest = LONGEST_PROMPT if has_whole_graphs(vllm_config) else LONGEST_PIECEWISE
        requests = vllm_config.scheduler_config.max_num_seqs
        return CUDAGraphCaptureDefaults(max_prefill_tokens=longest, max_decode_requests=requests)

    @classmethod
    def get_prefill_cudagraph_capture_grid(
        cls, max_tokens: int, dense_head: bool = False
    ) -> list[int]:
        return prompt_sizes(max_tokens)

    @classmethod
    def get_decode_cudagraph_capture_grid(cls, max_requests: int) -> list[int]:
        return batch_sizes(max_requests)

    @classmethod
    def get_default_ir_op_priority(cls, vllm_config: VllmConfig) -> IrOpPriorityConfig:
        from vllm.config.kernel import IrOpPriorityConfig

        return IrOpPriorityConfig.with_default(["native"])
