"""Each of these fails once stock vLLM no longer needs the patch."""

import inspect

from vllm import _custom_ops
from vllm.platforms.interface import Platform
from vllm.utils import cpu_triton_utils
from vllm.v1.worker import mamba_utils


def test_no_platform_hook_sees_the_engines_arguments():
    hooks = [hook for _, hook in inspect.getmembers(Platform, inspect.ismethod)]
    assert not any("EngineArgs" in str(inspect.signature(hook)) for hook in hooks)


def test_the_cpu_worker_still_calls_kernels_that_need_a_gpu_build():
    assert "torch.ops._C" in inspect.getsource(cpu_triton_utils.compute_slot_mapping_kernel.func)
    assert (
        "is_cuda" not in (source := inspect.getsource(_custom_ops.topk_softmax))
        and "_moe_C" in source
    )
    assert "batch_memcpy_kernel[grid]" in inspect.getsource(mamba_utils.batch_memcpy)
