"""The arguments of the experts op."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import torch

from vllm_sm70.ops.gemm.prepare import PreparedWeight
from vllm_sm70.ops.gemm.reference import dequantise
from vllm_sm70.ops.gemm.run import Weights

MOST_EXPERTS = 512
MOST_CHOICES = 16

Stack = list[torch.Tensor]
"""One projection of all the experts on a rank: either a single fp16 [expert, N, K] tensor, or the
three of a `PreparedWeight` with a leading dimension of experts."""


class Experts(NamedTuple):
    x: torch.Tensor
    """fp16 [token, hidden]"""
    choices: torch.Tensor
    """int32 [token, top], contiguous"""
    weights: torch.Tensor
    """fp32 [token, top], contiguous"""
    local: torch.Tensor | None
    """With expert parallelism, int32 [all experts]: each one's place on this rank, or -1."""
    gate_up: Stack
    """Its columns alternate between gate and up."""
    down: Stack


def expert_matrix(tensors: Stack, expert: int) -> torch.Tensor:
    parts = [tensor[expert] for tensor in tensors]
    return parts[0] if len(parts) == 1 else dequantise(*parts)


def kernel_weights(tensors: Stack, gated: bool) -> Weights:
    if len(tensors) == 1:
        return replace(Weights.plain(tensors[0]), gated=gated)
    words, scales, zeros = tensors
    return Weights.quantised(PreparedWeight(words, scales, zeros, gated))
