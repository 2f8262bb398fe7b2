"""Compiles the variants of vLLM's Triton kernels that only a rare batch would reach."""

from __future__ import annotations

import torch
import xgrammar
from vllm.config import VllmConfig
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p
from vllm.v1.spec_decode.utils import eagle_prepare_next_token_padded_kernel
from vllm.v1.worker.mamba_utils import batch_memcpy

from vllm_sm70.plugin.compat.v0_19.sampler import needs_vllms_sampler
from vllm_sm70.runtime.kernel import ceil_div


@torch.inference_mode()
def compile_sampling_kernels(config: VllmConfig, device: torch.device) -> None:
    if config.model_config.runner_type != "generate":
        return
    vocabulary, step = config.model_config.get_vocab_size(), 1 + config.num_speculative_tokens
    # vLLM's top-k and top-p go to Triton from eight rows on.
    rows = min(8, config.scheduler_config.max_num_seqs * step)
    logits = torch.randn(rows, vocabulary, dtype=torch.float32, device=device)
    ones = torch.ones(rows * step, dtype=torch.int32, device=device)
    if needs_vllms_sampler(config):
        k, p = ones[:rows], ones[:rows] / 2
        for limits in ((k, None), (None, p), (k, p)):
            apply_top_k_top_p(logits.clone(), *limits)

    # A request would not do for this one: the first with a grammar picks the library for all.
    allowed = ones.new_ones(rows, ceil_div(vocabulary, 32))
    for some_rows in (None, ones.new_zeros(1)):
        masked = logits.to(config.model_config.dtype, copy=True)
        xgrammar.apply_token_bitmask_inplace(masked, allowed, indices=some_rows)

    # It copies a recurrent state when its request moves on to another page. Here it copies nothing.
    if config.cache_config.mamba_cache_mode == "align":
        batch_memcpy(*ones.new_zeros(2, 1, dtype=torch.int64), ones.new_zeros(1))

    if config.speculative_config and config.speculative_config.use_eagle():
        for width in (1 << power for power in range((step - 1).bit_length() + 1)):
            tensors = (ones, ones.bool(), ones, ones.clone(), ones.clone())
            eagle_prepare_next_token_padded_kernel[(1,)](
                *tensors, vocabulary, 1, 1, 1, BLOCK_SIZE_TOKENS=width
            )
