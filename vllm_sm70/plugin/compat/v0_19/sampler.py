"""Draws tokens and checks drafts on our kernels. vLLM would sort the vocabulary for both."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from vllm import envs
from vllm.config import VllmConfig
from vllm.v1.outputs import SamplerOutput
from vllm.v1.sample import rejection_sampler
from vllm.v1.sample.metadata import SamplingMetadata
from vllm.v1.spec_decode.metadata import SpecDecodeMetadata

from vllm_sm70.ops.sampler.draw import draw, draw_by_request
from vllm_sm70.plugin.compat.log import logger


class SM70TopKTopP(torch.nn.Module):
    def forward(
        self,
        logits: torch.Tensor,
        generators: dict[int, torch.Generator],
        k: torch.Tensor | None,
        p: torch.Tensor | None,
    ) -> tuple[torch.Tensor, None]:
        return draw(logits, generators, k, p), None


def _accepted(drafts: SpecDecodeMetadata, picked: torch.Tensor, last: torch.Tensor) -> torch.Tensor:
    """vLLM's kernel for greedy requests keeps the tokens up to the first that is not its draft."""
    most, ends = drafts.max_spec_len, drafts.cu_num_draft_tokens
    tokens = last.new_full((len(last), most + 1), rejection_sampler.PLACEHOLDER_TOKEN_ID)
    compare = rejection_sampler.rejection_greedy_sample_kernel[(len(last),)]
    compare(tokens, ends, drafts.draft_token_ids, picked, last, None, most)
    return tokens


class SM70RejectionSampler(rejection_sampler.RejectionSampler):
    """A draft is accepted if it equals the token that was sampled in its place."""

    def _pick(
        self, drafts: SpecDecodeMetadata, logits: torch.Tensor, sampling: SamplingMetadata
    ) -> torch.Tensor:
        # The generator of a request without drafts stays put, as a prompt's chunks rely on.
        seeded = {i: own for i, own in sampling.generators.items() if drafts.num_draft_tokens[i]}
        rows = logits[drafts.target_logits_indices].float()
        return draw_by_request(
            self.apply_logits_processors(rows, sampling, drafts),
            drafts.cu_num_draft_tokens,
            sampling.temperature,
            seeded,
            sampling.top_k,
            sampling.top_p,
        )

    def forward(
        self,
        drafts: SpecDecodeMetadata,
        draft_probs: torch.Tensor | None,
        logits: torch.Tensor,
        sampling: SamplingMetadata,
    ) -> SamplerOutput:
        if sampling.all_greedy or draft_probs is not None:
            return super().forward(drafts, draft_probs, logits, sampling)
        last_rows, silent = drafts.bonus_logits_indices, replace(sampling, max_num_logprobs=None)
        last = self.sampler(logits[last_rows], silent, predict_bonus_token=True).sampled_token_ids
        tokens = _accepted(drafts, self._pick(drafts, logits, sampling), last)
        if (count := sampling.max_num_logprobs) is None:
            return SamplerOutput(tokens, None)
        raw = logits[drafts.target_logits_indices], logits[last_rows]
        logprobs = self._get_logprobs_tensors(count, drafts, logits, *raw, tokens)
        return SamplerOutput(tokens, logprobs)


def needs_vllms_sampler(config: VllmConfig) -> str | None:
    """The setting that ours cannot serve. Our kernels never write the filtered logits."""
    if (mode := config.model_config.logprobs_mode).startswith("processed"):
        return f"--logprobs-mode {mode}"
    return "VLLM_USE_V2_MODEL_RUNNER" if envs.VLLM_USE_V2_MODEL_RUNNER else None


def take_samplers(runner: Any) -> None:
    """vLLM has no hook for a platform's sampler, and binds its own as it builds the runner."""
    if setting := needs_vllms_sampler(runner.vllm_config):
        logger.warning("Sampling is left to vLLM's slower kernels, for %s.", setting)
        return
    runner.sampler.topk_topp_sampler = SM70TopKTopP()
    # Only the last pipeline stage of a server with drafts has one.
    if hasattr(runner, "rejection_sampler"):
        runner.rejection_sampler = SM70RejectionSampler(runner.sampler)
