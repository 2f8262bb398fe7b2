import vllm.v1.worker.cpu.shm  # noqa: F401  # isort: skip  # Streams and events that do nothing.
import json
import os
from contextlib import nullcontext

import torch
from vllm.v1.sample.ops import topk_topp_sampler
from vllm.v1.worker import gpu_worker

from tests.support.as_cuda.graphs import replay_by_calling, replayed
from tests.support.as_cuda.interpreter import builds, model
from tests.support.bypasses import bypasses
from vllm_sm70.plugin.compat.api import GpuWorkerBase
from vllm_sm70.plugin.engine import gpu_worker as ours

for name in ("max_memory_allocated", "memory_allocated", "memory_reserved", "current_device_index"):
    setattr(torch.accelerator, name, lambda *_: 0)
torch.accelerator.reset_peak_memory_stats = torch.cuda.synchronize = lambda *_: None
torch.accelerator.get_memory_info = lambda *_: (0, 0)
torch.cuda.is_current_stream_capturing = lambda: False
torch.cuda.device = nullcontext
torch._C._cuda_clearCublasWorkspaces = lambda: None
# Off a GPU it would launch other builds than those that vLLM has warmed up, and we have noted.
topk_topp_sampler.HAS_TRITON = False
# It needs a card, or the emulator.
ours.check_kernels = lambda *_: None
replay_by_calling()


def _zeroed(make):
    return lambda *arguments, **options: make(*arguments, **options).zero_()


# A kernel that is left out must leave no NaN behind.
torch.empty, torch.empty_like = _zeroed(torch.empty), _zeroed(torch.empty_like)


class _OnTheCpu(GpuWorkerBase):
    def init_device(self):
        self.device = torch.device("cpu")
        os.environ["VLLM_DIST_IDENT"] = str(os.getppid())
        ranks = (self.rank, self.distributed_init_method, self.local_rank)
        gpu_worker.init_worker_distributed_environment(self.vllm_config, *ranks, "gloo")
        gpu_worker.set_random_seed(self.model_config.seed)
        self._init_workspace_and_model_runner()

    def _scoped_allocator_max_split(self, max_split_size_mb):
        return nullcontext()

    def determine_available_memory(self):
        with gpu_worker.set_current_vllm_config(self.vllm_config):
            self.model_runner.profile_run()
        return self.cache_config.kv_cache_memory_bytes


class AsCudaWorker(ours.GpuWorker, _OnTheCpu):
    def triton_builds(self):
        return json.dumps(list(builds.values()))

    def bypasses(self):
        return bypasses()

    def replayed_graphs(self):
        return json.dumps(list(replayed))

    def compute_the_model(self, state):
        model.computes = state == "on"
