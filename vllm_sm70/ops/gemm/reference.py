"""The GEMM in plain PyTorch, which is what runs on a CPU."""

from __future__ import annotations

import torch
from torch.utils.weak import WeakTensorKeyDictionary

from vllm_sm70.ops.gemm.prepare import bits_of, kernel_packing

LARGEST_HALF = torch.finfo(torch.float16).max

# Expanding on every call would make serving on a CPU fifteen times slower.
_expanded = WeakTensorKeyDictionary()


def dequantise(words: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor) -> torch.Tensor:
    """The fp16 [N, K] matrix that the kernels multiply by, bit for bit."""
    values = kernel_packing(bits_of(words)).unpack(words.permute(2, 0, 1, 3).flatten(1))
    groups: torch.Tensor = values.unflatten(1, (len(scales), -1)).half()
    return ((groups - zeros.T[..., None]) * scales.T[..., None]).flatten(1)


def linear(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, gated: bool = False
) -> torch.Tensor:
    sums = x.float() @ weight.float().T
    if bias is not None:
        sums += bias
    if gated:
        sums.clamp_(-LARGEST_HALF, LARGEST_HALF)
        sums = torch.nn.functional.silu(sums[:, 0::2]) * sums[:, 1::2]
    return sums.clamp_(-LARGEST_HALF, LARGEST_HALF).half()


def fp16_linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    if weight not in _expanded:
        _expanded[weight] = weight.detach().float()
    return linear(x, _expanded[weight], bias)


def quantised_linear(
    x: torch.Tensor,
    words: torch.Tensor,
    scales: torch.Tensor,
    zeros: torch.Tensor,
    gated: bool,
    bias: torch.Tensor | None,
) -> torch.Tensor:
    if words not in _expanded:
        _expanded[words] = dequantise(words, scales, zeros).float()
    return linear(x, _expanded[words], bias, gated)
