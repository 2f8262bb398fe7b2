"""Where the model runner takes more memory than a V100 has, or reads what it has overwritten."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch

from vllm_sm70.plugin.compat.common.limits import LOGIT_ROWS
from vllm_sm70.plugin.compat.patch import Stage, patch

if TYPE_CHECKING:
    from vllm.v1.worker.gpu_model_runner import GPUModelRunner

    PromptLogprobs = Callable[[GPUModelRunner, torch.Tensor, dict[str, int]], dict[str, object]]
    Sample = Callable[[GPUModelRunner, object], object]

_RUNNER = "vllm.v1.worker.gpu_model_runner:GPUModelRunner"


@patch(
    f"{_RUNNER}._get_prompt_logprobs_dict",
    "9adbc6788b5b",
    Stage.WORKER,
    reason="vLLM holds the logits of a whole chunk several times over, outside its memory budget. "
    "With Qwen3.6's vocabulary a prompt of some hundred tokens would end the engine.",
    until="vLLM computes a prompt's logprobs in pieces",
)
def prompt_logprobs_in_pieces(at_once: PromptLogprobs) -> PromptLogprobs:
    def in_pieces(
        runner: GPUModelRunner, hidden: torch.Tensor, scheduled: dict[str, int]
    ) -> dict[str, object]:
        finished = {}
        for name in [name for name in runner.num_prompt_logprobs if name in scheduled]:
            request, tokens = runner.requests[name], scheduled[name]
            # To vLLM each piece looks like a step of its own.
            for first in range(0, tokens, LOGIT_ROWS):
                request.num_computed_tokens += first
                piece = {name: min(LOGIT_ROWS, tokens - first)}
                finished.update(at_once(runner, hidden[first:], piece))
                request.num_computed_tokens -= first
        return finished

    return in_pieces


@patch(
    f"{_RUNNER}.sample_tokens",
    "d529e65008d8",
    Stage.GPU_WORKER,
    reason="A drafter's CUDA graphs share their memory with the model's, and run before a prompt's "
    "logprobs are computed from the model's output. Those are then wrong, or NaN.",
    until="vLLM computes them before it drafts",
)
def keep_prompts_from_the_drafter(sample: Sample) -> Sample:
    def sample_with_a_copy(runner: GPUModelRunner, grammar_output: object) -> object:
        state = runner.execute_model_state
        if state is not None and runner.speculative_config and runner.num_prompt_logprobs:
            runner.execute_model_state = state._replace(hidden_states=state.hidden_states.clone())
        return sample(runner, grammar_output)

    return sample_with_a_copy


@patch(
    f"{_RUNNER}.profile_cudagraph_memory",
    "71ff5d8bd613",
    Stage.GPU_WORKER,
    reason="To log what graphs will take, vLLM allocates a page for each token of the largest. A "
    "hybrid's pages are so large that with drafts this alone would overflow a V100.",
    until="vLLM uses the estimate by default, or takes a page a request for it",
)
def skip_unused_graph_estimate(
    estimate: Callable[[GPUModelRunner], int],
) -> Callable[[GPUModelRunner], int]:
    from vllm import envs

    return estimate if envs.VLLM_MEMORY_PROFILER_ESTIMATE_CUDAGRAPHS else lambda runner: 0


PATCHES = (prompt_logprobs_in_pieces, keep_prompts_from_the_drafter, skip_unused_graph_estimate)
