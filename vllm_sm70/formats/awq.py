"""The AWQ layout, where every checkpoint format meets the kernels."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from vllm_sm70.formats.packing import Packing


def awq_packing(bits: int) -> Packing:
    return Packing(bits, interleaved=True)


@dataclass(frozen=True)
class AwqWeight:
    """A [K, N] matrix of (q - zero) * scale, with integers packed along N by `awq_packing`."""

    qweight: torch.Tensor
    """int32 [K, words of N]"""
    scales: torch.Tensor
    """fp16 [K / group_size, N]"""
    qzeros: torch.Tensor
    """int32 [K / group_size, words of N]"""
    group_size: int
    bits: int = 4
