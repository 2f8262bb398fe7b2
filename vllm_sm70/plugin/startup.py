"""The known-answer checks of the kernels that a loaded model needs."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from vllm_sm70.ops import selfcheck
from vllm_sm70.ops.experts.calls import kernel_weights
from vllm_sm70.ops.gemm.prepare import bits_of
from vllm_sm70.plugin.layers.attention import SM70AttentionImpl
from vllm_sm70.plugin.layers.deltanet import SM70GatedDeltaNet
from vllm_sm70.plugin.layers.experts import SM70Experts
from vllm_sm70.plugin.layers.linear import Part
from vllm_sm70.plugin.log import logger
from vllm_sm70.runtime.cuda import card_for
from vllm_sm70.tiles import DELTANET, Kernel, attention_kernels, expert_kernels, gemm_kernels


def _needs(model: Any) -> Iterator[tuple[tuple[Kernel, ...], Callable[..., None], tuple[Any, ...]]]:
    """For each layer, the kernels that it may launch, and the check of those with its arguments."""
    yield tuple(gemm_kernels("Fp16")), selfcheck.check_gemm, ("Fp16",)
    for layer in model.modules():
        if isinstance(layer, Part) and layer.is_quantised:
            format = f"Int{bits_of(layer.prepared().words)}"
            yield tuple(gemm_kernels(format)), selfcheck.check_gemm, (format,)
        elif isinstance(getattr(layer, "quant_method", None), SM70Experts):
            format = kernel_weights(list(layer.down), gated=False).format
            yield tuple(expert_kernels(format)), selfcheck.check_experts, (format,)
        elif isinstance(impl := getattr(layer, "impl", None), SM70AttentionImpl) and impl.tile:
            yield (
                tuple(attention_kernels(impl.tile)),
                selfcheck.check_attention,
                (impl.cache_dtype, impl.head_size),
            )
        elif isinstance(layer, SM70GatedDeltaNet):
            yield tuple(DELTANET.values()), selfcheck.check_deltanet, ()


def check_kernels(model: torch.nn.Module, device: torch.device) -> None:
    """Loads the model's kernels, ahead of any graph capture, and runs their known-answer checks."""
    needs = dict.fromkeys(_needs(model))
    kernels = {kernel for own, _, _ in needs for kernel in own}
    card_for(device).load(kernels)
    started = time.monotonic()
    for _, check, arguments in needs:
        check(*arguments, device)
    logger.info(
        "%d kernels gave right answers on %s, in %.1f s.",
        len(kernels),
        device,
        time.monotonic() - started,
    )
