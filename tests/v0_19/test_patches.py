"""Stock vLLM still has the fault that each patch fixes. These fail once a patch can go."""

import inspect
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch
from vllm import _custom_ops, envs
from vllm.platforms.interface import Platform
from vllm.utils import cpu_triton_utils
from vllm.v1.kv_cache_interface import FullAttentionSpec
from vllm.v1.sample.sampler import Sampler
from vllm.v1.spec_decode.eagle import EagleProposer
from vllm.v1.worker import mamba_utils
from vllm.v1.worker.gpu_model_runner import ExecuteModelState, GPUModelRunner

from tests.plugin.ranks import configure
from tests.support.checkpoints import Checkpoint
from vllm_sm70.plugin.compat.v0_19.patches import runner

pytestmark = pytest.mark.usefixtures("in_this_process")


def test_no_platform_hook_sees_the_engines_arguments():
    hooks = [hook for _, hook in inspect.getmembers(Platform, inspect.ismethod)]
    assert not any("EngineArgs" in str(inspect.signature(hook)) for hook in hooks)


def test_the_cpu_worker_still_calls_kernels_that_need_a_gpu():
    one = torch.ones(1, dtype=torch.int32)
    constants = {"TOTAL_CP_WORLD_SIZE": 1, "TOTAL_CP_RANK": 0, "CP_KV_CACHE_INTERLEAVE_SIZE": 1}
    with pytest.raises((AttributeError, NotImplementedError), match="compute_slot_mapping"):
        cpu_triton_utils.compute_slot_mapping_kernel[1](
            1, 1, one, one, one, 1, 16, one, **constants, PAD_ID=-1, BLOCK_SIZE=1
        )
    for router in ("topk_softmax", "topk_sigmoid"):
        with pytest.raises((AttributeError, NotImplementedError), match=router):
            getattr(_custom_ops, router)(one, one, one, one)
    with pytest.raises((TypeError, RuntimeError), match=r"not subscriptable|driver"):
        mamba_utils.batch_memcpy(one, one, one)


def prompt_logprobs(compute):
    """The rows of each batch of logits, and the logprobs of a prompt of 200 tokens."""
    torch.manual_seed(0)
    rows, hidden = [], torch.randn(200, 50)
    request = SimpleNamespace(
        prompt_token_ids=torch.randint(50, (200,)).tolist(), num_computed_tokens=0
    )
    stand_in = SimpleNamespace(
        num_prompt_logprobs={"a": 1},
        requests={"a": request},
        input_batch=SimpleNamespace(in_progress_prompt_logprobs_cpu={}, req_id_to_index={"a": 0}),
        query_start_loc=SimpleNamespace(np=torch.zeros(1, dtype=torch.int32)),
        model=SimpleNamespace(compute_logits=lambda x: rows.append(len(x)) or x),
        sampler=Sampler,
        device="cpu",
        _sync_device=lambda: None,
    )
    logprobs = compute(stand_in, hidden, {"a": 200})["a"].logprobs
    return rows, logprobs


def test_prompt_logprobs_still_take_a_whole_chunks_logits():
    stock = inspect.unwrap(GPUModelRunner._get_prompt_logprobs_dict)
    rows, logprobs = prompt_logprobs(stock)
    in_pieces, the_same = prompt_logprobs(runner.prompt_logprobs_in_pieces.replace(stock))
    assert (rows, in_pieces) == ([199], [64, 64, 64, 7]) and torch.equal(logprobs, the_same)


class Scored(Exception):
    """Holds the hidden states that a prompt's logprobs would be computed from."""


def scored_after_drafts(sample):
    """The model gives ones, in a graph's memory, where the drafter then leaves NaN."""
    stand_in, pool = MagicMock(num_spec_tokens=3, use_async_scheduling=False), torch.ones(4, 8)
    state = ExecuteModelState._make(MagicMock(max_seq_len=4) for _ in ExecuteModelState._fields)
    stand_in.execute_model_state = state._replace(hidden_states=pool)
    stand_in.effective_drafter_max_model_len = 100
    stand_in.speculative_config.disable_padded_drafter_batch = False
    stand_in.drafter = MagicMock(spec=EagleProposer)
    stand_in.propose_draft_token_ids = lambda *_: pool.fill_(torch.nan)

    def score(step, sampled, logits, hidden, *_):
        raise Scored(hidden)

    stand_in._bookkeeping_sync = score
    with pytest.raises(Scored) as scored:
        sample(stand_in, None)
    return scored.value.args[0]


def test_the_drafter_still_runs_before_a_prompt_is_scored():
    stock = inspect.unwrap(GPUModelRunner.sample_tokens)
    assert scored_after_drafts(stock).isnan().all()
    assert scored_after_drafts(runner.keep_prompts_from_the_drafter.replace(stock)).eq(1).all()


def test_the_graph_estimate_is_still_unused_and_still_takes_a_page_a_token(tmp_path):
    assert not envs.VLLM_MEMORY_PROFILER_ESTIMATE_CUDAGRAPHS
    config, caches = configure(Checkpoint(tmp_path, "llama").folder), []
    spec = FullAttentionSpec(block_size=16, num_kv_heads=1, head_size=64, dtype=torch.float16)
    stand_in = SimpleNamespace(
        vllm_config=config,
        cache_config=config.cache_config,
        compilation_config=SimpleNamespace(max_cudagraph_capture_size=512),
        get_kv_cache_spec=lambda: {"layer": spec},
        initialize_kv_cache=caches.append,
    )
    GPUModelRunner._init_minimal_kv_cache_for_profiling(stand_in)
    assert [cache.num_blocks for cache in caches] == [512]
    assert runner.skip_unused_graph_estimate.replace(None)(stand_in) == 0
