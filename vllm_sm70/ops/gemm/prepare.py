"""From the AWQ layout to the one that csrc/turbomind/formats.cuh reads."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import torch

from vllm_sm70.formats.awq import AwqWeight, awq_packing
from vllm_sm70.formats.packing import Packing, slices
from vllm_sm70.runtime.cuda import card_for
from vllm_sm70.tiles import CHUNK, GROUP_SIZES, gemm_kernels


class PreparedWeight(NamedTuple):
    """What `awq_gemm_sm70` multiplies by. Its fields are private and may change in any release."""

    words: torch.Tensor
    """int32 [K / 32, bits / 4, N, 4]"""
    scales: torch.Tensor
    """fp16 [groups, N]"""
    zeros: torch.Tensor
    """uint8 [groups, N]"""
    gated: bool = False
    """Columns alternate between gate and up, and the result is silu(gate) * up."""


def bits_of(words: torch.Tensor) -> int:
    return 4 * words.shape[-3]


def kernel_packing(bits: int) -> Packing:
    return Packing(bits, interleaved=bits == 4)


def awq_sm70_prepare(
    qweight: torch.Tensor, scales: torch.Tensor, qzeros: torch.Tensor, group_size: int
) -> PreparedWeight:
    """Prepares a 4-bit [K, N] weight in the AWQ layout, on its own device.

    `qweight` is int32 [K, ceil(N / 8)], `scales` fp16 [K / group_size, N] and `qzeros` int32
    [K / group_size, ceil(N / 8)]. The result shares no memory with them.
    """
    return prepare(AwqWeight(qweight, scales, qzeros, group_size))


def prepare(weight: AwqWeight) -> PreparedWeight:
    _check(weight)
    source, target = awq_packing(weight.bits), kernel_packing(weight.bits)
    chunks, columns = len(weight.qweight) // CHUNK, weight.scales.shape[1]
    by_chunk = weight.qweight.unflatten(0, (chunks, CHUNK))
    words = by_chunk.new_empty(chunks, weight.bits // 4, columns, 4)
    for part in slices(chunks, CHUNK * columns):
        packed = target.pack(source.unpack(by_chunk[part], columns).transpose(1, 2))
        words[part] = packed.unflatten(2, (-1, 4)).transpose(1, 2)
    if words.is_cuda:
        card_for(words.device).load(gemm_kernels(f"Int{weight.bits}"))
    return PreparedWeight(
        words,
        weight.scales.detach().clone(memory_format=torch.contiguous_format),
        source.unpack(weight.qzeros, columns).clone(memory_format=torch.contiguous_format),
    )


def random_prepared(
    n: int, k: int, group_size: int, bits: int, device: torch.device
) -> PreparedWeight:
    """A weight that keeps activations near their size."""
    integers = partial(torch.randint, dtype=torch.uint8, device=device)
    scales = torch.rand(k // group_size, n, dtype=torch.float16, device=device)
    return PreparedWeight(
        integers(256, (k // CHUNK, bits // 4, n, 16)).view(torch.int32),
        scales.add_(0.5).div_(k**0.5 * 2 ** (bits - 1)),
        integers(1 << bits, scales.shape),
    )


def pair_halves(tensor: torch.Tensor, dim: int) -> torch.Tensor:
    """Puts each column of the first half along `dim` next to its partner in the second."""
    return torch.stack(tensor.chunk(2, dim), dim + 1).flatten(dim, dim + 1)


def gated(prepared: PreparedWeight) -> PreparedWeight:
    """The same [gate | up] weight with SiLU-and-multiply as its epilogue."""
    words, scales, zeros, _ = prepared
    return PreparedWeight(
        pair_halves(words, 2), pair_halves(scales, 1), pair_halves(zeros, 1), True
    )


def require_dtype(name: str, tensor: object, dtype: torch.dtype) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}.")
    if tensor.dtype != dtype:
        raise TypeError(f"{name} must be {dtype}, not {tensor.dtype}.")


def _check(weight: AwqWeight) -> None:
    group_size = weight.group_size
    if group_size not in GROUP_SIZES:
        raise ValueError(f"group_size must be one of {GROUP_SIZES}, not {group_size!r}.")
    dtypes = {"qweight": torch.int32, "scales": torch.float16, "qzeros": torch.int32}
    for name, dtype in dtypes.items():
        tensor = getattr(weight, name)
        require_dtype(name, tensor, dtype)
        if tensor.dim() != 2 or tensor.numel() == 0:
            raise ValueError(f"{name} must be a matrix with elements, not {list(tensor.shape)}.")
        if tensor.device != (device := weight.qweight.device):
            raise ValueError(f"{name} is on {tensor.device}, but qweight is on {device}.")
    k, n = len(weight.qweight), weight.scales.shape[1]
    if k % group_size:
        raise ValueError(f"qweight has K = {k} rows, which is no multiple of {group_size}.")
    groups, words = k // group_size, awq_packing(weight.bits).words(n)
    shapes = {"qweight": [k, words], "scales": [groups, n], "qzeros": [groups, words]}
    for name, shape in shapes.items():
        if (found := list(getattr(weight, name).shape)) != shape:
            raise ValueError(
                f"{name} must be {shape} for K = {k}, N = {n} and groups of {group_size}, "
                f"not {found}."
            )
