"""Every change that we make to vLLM where it has no registry. tests/plugin/test_patches.py fails
once stock vLLM no longer needs one."""

from __future__ import annotations

import ctypes
from collections.abc import Awaitable, Callable, Iterator
from functools import cache
from importlib import import_module
from typing import Any

import torch
from vllm import envs
from vllm.config import ModelConfig
from vllm.engine.arg_utils import EngineArgs

from vllm_sm70.plugin.cards import require_one_kind


def around_model_config(
    before: Callable[[EngineArgs], None], after: Callable[[EngineArgs, ModelConfig], None]
) -> None:
    """A platform sees the config only once vLLM's defaults stand in it, and can no longer tell
    them from the user's own flags."""
    create = EngineArgs.create_model_config

    def create_model_config(arguments: EngineArgs) -> ModelConfig:
        before(arguments)
        model = create(arguments)
        after(arguments, model)
        return model

    EngineArgs.create_model_config = create_model_config


def local_ranks(arguments: EngineArgs) -> int:
    ranks = arguments.tensor_parallel_size * arguments.pipeline_parallel_size
    return int(
        ranks
        * (arguments.data_parallel_size_local or arguments.data_parallel_size)
        // arguments.nnodes
    )


@cache
def refuse_mixed_cards() -> None:
    around_model_config(lambda arguments: require_one_kind(local_ranks(arguments)), lambda *_: None)


@cache
def before_ready(server: Callable[[Any], Awaitable[None]], offline: Callable[[Any], None]) -> None:
    """No hook runs in the front end once its engine is up. Both kinds ask for the tasks then."""
    from vllm.v1.engine.async_llm import AsyncLLM
    from vllm.v1.engine.llm_engine import LLMEngine

    ask_server, ask_offline = AsyncLLM.get_supported_tasks, LLMEngine.get_supported_tasks

    async def server_tasks(engine: Any) -> Any:
        is_first = not hasattr(engine, "_supported_tasks")
        tasks = await ask_server(engine)
        if is_first:
            await server(engine)
        return tasks

    def offline_tasks(engine: Any) -> Any:
        if not hasattr(engine, "_supported_tasks"):
            offline(engine)
        return ask_offline(engine)

    AsyncLLM.get_supported_tasks, LLMEngine.get_supported_tasks = server_tasks, offline_tasks


def size_specialised_arguments() -> Iterator[Any]:
    """The arguments of vLLM's small Triton kernels that change with the batch."""
    from triton import JITFunction
    from vllm.v1.sample.ops.topk_topp_triton import _topk_topp_kernel

    # This kernel reads whole vocabularies, and gains from knowing that they are aligned.
    yield from (each for each in _topk_topp_kernel.params if each.name == "BATCH_SIZE")
    for module in (
        "vllm.v1.sample.rejection_sampler",
        "vllm.v1.spec_decode.utils",
        "vllm.v1.worker.block_table",
        "vllm.v1.worker.mamba_utils",
        "vllm.v1.worker.utils",
        "vllm.vllm_flash_attn.ops.triton.rotary",
        "xgrammar.kernels.apply_token_bitmask_inplace_triton",
    ):
        for kernel in vars(import_module(module)).values():
            if isinstance(kernel, JITFunction):
                yield from (each for each in kernel.params if not each.is_constexpr)


def one_triton_build_for_all_sizes() -> None:
    """Triton compiles again, in mid-request, for a size of 1 and for a multiple of 16."""
    for argument in size_specialised_arguments():
        argument.do_not_specialize = argument.do_not_specialize_on_alignment = True


def skip_unused_graph_estimate(runner: Any) -> None:
    """To log what graphs will take, vLLM allocates a page for each token of the largest. A hybrid's
    pages are so large that with drafts this alone would overflow a V100."""
    if not envs.VLLM_MEMORY_PROFILER_ESTIMATE_CUDAGRAPHS:
        runner.profile_cudagraph_memory = lambda: 0


@cache
def prompt_logprobs_in_pieces(rows: int = 64) -> None:
    """vLLM holds the logits of a whole chunk several times over, outside its memory budget. With
    Qwen3.6's vocabulary a prompt of some hundred tokens would end the engine."""
    from vllm.v1.worker.gpu_model_runner import GPUModelRunner

    at_once = GPUModelRunner._get_prompt_logprobs_dict

    def in_pieces(runner: Any, hidden: torch.Tensor, scheduled: dict[str, int]) -> dict[str, Any]:
        finished = {}
        for name in [name for name in runner.num_prompt_logprobs if name in scheduled]:
            request, tokens = runner.requests[name], scheduled[name]
            # To vLLM each piece looks like a step of its own.
            for first in range(0, tokens, rows):
                request.num_computed_tokens += first
                finished.update(at_once(runner, hidden[first:], {name: min(rows, tokens - first)}))
                request.num_computed_tokens -= first
        return finished

    GPUModelRunner._get_prompt_logprobs_dict = in_pieces


def replace_cpu_kernels() -> None:
    """The CPU worker calls three kernels that the CUDA wheel has only for a GPU."""
    from vllm import _custom_ops
    from vllm.utils import cpu_triton_utils
    from vllm.v1.worker import mamba_utils

    cpu_triton_utils.compute_slot_mapping_kernel.func = _slot_mapping
    _custom_ops.topk_softmax = topk_softmax
    mamba_utils.batch_memcpy = _copy_states


def _copy_states(sources: torch.Tensor, targets: torch.Tensor, sizes: torch.Tensor) -> None:
    for source, target, size in zip(
        sources.tolist(), targets.tolist(), sizes.tolist(), strict=True
    ):
        ctypes.memmove(target, source, size)


def _slot_mapping(
    tokens: int,
    most_tokens: int,
    starts: torch.Tensor,
    positions: torch.Tensor,
    pages: torch.Tensor,
    pages_stride: int,
    page_slots: int,
    slots: torch.Tensor,
    **constants: Any,
) -> None:
    requests, at = torch.repeat_interleave(starts.diff().long()), positions[:tokens]
    slots[:tokens] = pages[requests, at // page_slots].long() * page_slots + at % page_slots
    slots[tokens:most_tokens] = constants["PAD_ID"]


def topk_softmax(
    weights: torch.Tensor,
    choices: torch.Tensor,
    sources: torch.Tensor,
    logits: torch.Tensor,
    renormalize: bool = False,
    bias: torch.Tensor | None = None,
) -> None:
    chances = logits.float().softmax(dim=-1)
    # Of two experts with the same chance, vLLM's kernel takes the first.
    ranked = (chances if bias is None else chances + bias).argsort(descending=True, stable=True)
    best = ranked[:, : choices.shape[1]]
    choices.copy_(best)
    weights.copy_(chances.gather(1, best))
    if renormalize:
        weights /= weights.sum(dim=-1, keepdim=True)
