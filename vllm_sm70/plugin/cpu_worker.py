"""vLLM's CPU worker on the CUDA wheel."""

from __future__ import annotations

import torch
from vllm.v1.worker.cpu_worker import CPUWorker

from vllm_sm70.plugin.logits import watch_logits
from vllm_sm70.plugin.patches import replace_cpu_kernels


class CpuWorker(CPUWorker):
    def init_device(self) -> None:
        replace_cpu_kernels()
        super().init_device()

    def compile_or_warm_up_model(self) -> float:
        seconds: float = super().compile_or_warm_up_model()
        watch_logits(self.get_model(), torch.device("cpu"))
        return seconds
