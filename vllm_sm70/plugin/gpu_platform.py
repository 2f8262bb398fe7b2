"""vLLM's CUDA platform on a V100, and on a newer GPU that stands in for one."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from vllm.platforms.cuda import NvmlCudaPlatform

from vllm_sm70.plugin.cards import visible_gpus
from vllm_sm70.plugin.platform import Sm70
from vllm_sm70.tiles import V100_SMS

if TYPE_CHECKING:
    from vllm.config import VllmConfig


class VoltaPlatform(Sm70, NvmlCudaPlatform):
    @classmethod
    def device_id_to_physical_device_id(cls, device_id: int) -> int:
        # vLLM takes NVML's order for CUDA's, and cannot read a UUID.
        return visible_gpus()[device_id].index

    @classmethod
    def use_custom_allreduce(cls) -> bool:
        # On V100s it is reported to hang over PCIe and to fail over NVLink.
        return False

    @classmethod
    def check_and_update_config(cls, vllm_config: VllmConfig) -> None:
        super().check_and_update_config(vllm_config)
        vllm_config.parallel_config.disable_custom_all_reduce = True


class PtxPlatform(VoltaPlatform):
    @classmethod
    def get_device_total_memory(cls, device_id: int = 0) -> int:
        return min(int(super().get_device_total_memory(device_id)), 32 << 30)

    @classmethod
    def num_compute_units(cls, device_id: int = 0) -> int:
        return V100_SMS

    @classmethod
    def set_device(cls, device: torch.device) -> None:
        super().set_device(device)
        # Volta has only the memory-efficient and the plain SDPA. vLLM turns cuDNN's off itself.
        torch.backends.cuda.enable_flash_sdp(False)
