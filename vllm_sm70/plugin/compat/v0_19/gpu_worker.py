"""This release's GPU worker, made to fit a small card and to compile all before "ready"."""

from __future__ import annotations

from functools import partial

import torch
from vllm.config import CacheConfig
from vllm.v1.worker.gpu_worker import Worker

from vllm_sm70.machine.budget import HEADROOM_BYTES
from vllm_sm70.ops.checks import Check
from vllm_sm70.ops.sampler.check import sampler_check
from vllm_sm70.plugin.compat.log import logger
from vllm_sm70.plugin.compat.v0_19.sampler import take_samplers
from vllm_sm70.plugin.compat.v0_19.sampling_kernels import compile_sampling_kernels


class GpuWorkerBase(Worker):
    def load_model(self, **options: bool) -> None:
        super().load_model(**options)
        take_samplers(self.model_runner)

    def _budgeted(self) -> int:
        """vLLM would measure a step without adapters, which needs less memory than one with."""
        runner, adapters = self.model_runner, getattr(self.lora_config, "max_loras", 0)
        runner._dummy_run = partial(runner._dummy_run, num_active_loras=adapters)
        try:
            return int(super().determine_available_memory())
        finally:
            del runner._dummy_run

    def determine_available_memory(self) -> int:
        """vLLM leaves a tenth of the card for the context, NCCL and the headroom, which on 16 GB
        is too little."""
        budgeted, cache = self._budgeted(), self.cache_config
        usual = cache.gpu_memory_utilization == CacheConfig().gpu_memory_utilization
        if cache.kv_cache_memory_bytes or not usual:
            return budgeted
        free, _ = torch.cuda.mem_get_info(self.device)
        # The cache also goes into torch's gaps. A draft model leaves one as large as its embedding.
        free += torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        fits: int = free - self.peak_activation_memory - HEADROOM_BYTES
        if budgeted <= fits:
            return budgeted
        logger.info("Chose --kv-cache-memory-bytes %d: more would leave no room for graphs.", fits)
        self.available_kv_cache_memory_bytes = fits
        return fits

    def sampler_checks(self) -> list[Check]:
        return [sampler_check()] if self.model_config.runner_type == "generate" else []

    def compile_or_warm_up_model(self) -> float:
        compile_sampling_kernels(self.vllm_config, self.device)
        return float(super().compile_or_warm_up_model())
