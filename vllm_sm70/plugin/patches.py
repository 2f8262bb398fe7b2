"""Every change that we make to vLLM where it has no registry. tests/plugin/test_patches.py fails
once stock vLLM no longer needs one."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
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
