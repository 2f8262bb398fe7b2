"""vLLM's GPU worker, with our start-up checks."""

from __future__ import annotations

from vllm.v1.worker.gpu_worker import Worker

from vllm_sm70.plugin.logits import watch_logits


class SM70Worker(Worker):
    def compile_or_warm_up_model(self) -> float:
        seconds: float = super().compile_or_warm_up_model()
        # Not before: the warm-up runs on memory that nothing has written.
        watch_logits(self.get_model(), self.device)
        return seconds
