"""Each of these fails once stock vLLM no longer needs the patch."""

import inspect

from vllm import _custom_ops, envs
from vllm.platforms.interface import Platform
from vllm.utils import cpu_triton_utils
from vllm.v1.engine import core_client
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.llm_engine import LLMEngine
from vllm.v1.sample.ops import topk_topp_triton
from vllm.v1.worker import block_table, mamba_utils
from vllm.v1.worker.gpu_model_runner import GPUModelRunner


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


def test_the_front_end_is_still_not_told_of_the_fitted_context():
    assert "max_model_len" not in inspect.getsource(core_client)


def test_both_front_ends_still_ask_for_their_tasks_once():
    for engine in (AsyncLLM, LLMEngine):
        assert 'hasattr(self, "_supported_tasks")' in inspect.getsource(engine)


def test_stock_triton_kernels_still_specialise_on_the_size_of_a_batch():
    assert "do_not_specialize" not in inspect.getsource(topk_topp_triton)
    assert "do_not_specialize" not in inspect.getsource(block_table)


def test_prompt_logprobs_still_take_a_whole_chunks_logits():
    source = inspect.getsource(inspect.getmodule(GPUModelRunner))
    assert "prompt_hidden_states = hidden_states[offset : offset + num_logits]" in source


def test_the_graph_estimate_is_still_unused_and_still_takes_a_page_a_token():
    assert not envs.VLLM_MEMORY_PROFILER_ESTIMATE_CUDAGRAPHS
    source = inspect.getsource(GPUModelRunner._init_minimal_kv_cache_for_profiling)
    assert "max_cudagraph_capture_size" in source
