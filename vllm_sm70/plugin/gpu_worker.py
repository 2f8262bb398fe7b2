"""vLLM's GPU worker, which compiles all its Triton kernels before the first request."""

from __future__ import annotations

from vllm.v1.worker.gpu_worker import Worker

from vllm_sm70.plugin.inductor import keep_rows_in_registers
from vllm_sm70.plugin.patches import one_triton_build_for_all_sizes, skip_unused_graph_estimate
from vllm_sm70.plugin.sampling_kernels import compile_sampling_kernels
from vllm_sm70.plugin.worker import Sm70Worker


class GpuWorker(Sm70Worker, Worker):
    def init_device(self) -> None:
        super().init_device()
        keep_rows_in_registers()
        one_triton_build_for_all_sizes()
        skip_unused_graph_estimate(self.model_runner)

    def compile_or_warm_up_model(self) -> float:
        compile_sampling_kernels(self.vllm_config, self.device)
        return super().compile_or_warm_up_model()
