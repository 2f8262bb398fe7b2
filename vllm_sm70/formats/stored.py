"""One quantised module as each format stores it, checked, behind one interface."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from vllm_sm70.formats.awq import awq_packing
from vllm_sm70.formats.errors import DOWNLOAD_AGAIN, SUPPORTED, Refusal
from vllm_sm70.formats.modules import Tensors
from vllm_sm70.formats.packing import Packing
from vllm_sm70.formats.schemes import Quantisation, Scheme
from vllm_sm70.tiles import ceil_div


@dataclass(frozen=True)
class Grid:
    """A matrix with a row for each output, whichever way the file has it turned and packed."""

    tensor: torch.Tensor
    packing: Packing | None = None
    packed_rows: bool = False

    def rows(self, wanted: torch.Tensor, device: torch.device) -> torch.Tensor:
        """Reads only the span of the file that holds them."""
        per_word = self.packing.per_word if self.packing and self.packed_rows else 1
        first, last = int(wanted.min()) // per_word, int(wanted.max()) // per_word
        span = self.tensor[first : last + 1].to(device)
        if self.packing:
            span = self.packing.unpack(span.T).T if self.packed_rows else self.packing.unpack(span)
        return span[(wanted - first * per_word).to(device)]


@dataclass(frozen=True)
class StoredWeight:
    """An [N, K] matrix of (value - zero) * scale."""

    name: str
    scheme: Scheme
    n: int
    k: int
    values: Grid
    scales: Grid
    zeros: Grid | None
    """Without them each zero point is the middle of the range."""
    index: torch.Tensor | None

    def groups(self) -> torch.Tensor:
        """The group of each input."""
        # compressed-tensors fills an index that it never used with -1.
        if self.index is None or self.index.is_meta or bool((self.index == -1).all()):
            return torch.arange(self.k, device="cpu") // (self.scheme.group_size or self.k)
        if self.index.min() < 0 or self.index.max() >= self.scales.tensor.shape[1]:
            raise Refusal(f"{self.name}: g_idx names a group that has no scale. {DOWNLOAD_AGAIN}")
        return self.index.long().cpu()


class _Reader:
    """Hands out a module's tensors, and refuses those that are missing, odd or left over."""

    def __init__(self, name: str, tensors: Tensors, scheme: Scheme) -> None:
        self.name, self.left, self.scheme = name, dict(tensors), scheme

    def peek(self, suffix: str, why: str = "") -> torch.Tensor:
        if suffix not in self.left:
            raise Refusal(f"{self.name}: {suffix} is missing{why}. {DOWNLOAD_AGAIN}")
        return self.left[suffix]

    def matrix(self, suffix: str) -> torch.Size:
        shape = self.peek(suffix).shape
        if len(shape) > 2:
            raise Refusal(
                f"{self.name}: {suffix} is {list(shape)}, a stack of matrices. "
                "Use a checkpoint that stores its quantised experts one by one."
            )
        if len(shape) < 2 or 0 in shape:
            raise Refusal(f"{self.name}: {suffix} is {list(shape)}, no matrix. {DOWNLOAD_AGAIN}")
        return shape

    def take(self, suffix: str, *shape: int, why: str = "", floating: bool = False) -> torch.Tensor:
        tensor = self.peek(suffix, why)
        fits = tensor.is_floating_point() if floating else tensor.dtype == torch.int32
        if tensor.shape != shape or not fits:
            raise Refusal(
                f"{self.name}: {suffix} is {tensor.dtype} {list(tensor.shape)}, but the config's "
                f"{self.scheme.bits} bits and groups of {self.scheme.group_size or 'a channel'} "
                f"need {'floats' if floating else 'int32'} {list(shape)}. "
                "Check the config against the files."
            )
        return self.left.pop(suffix)

    def index(self, suffix: str, k: int) -> torch.Tensor | None:
        if suffix not in self.left and not self.scheme.indexed:
            return None
        why = ", but the config says that activations are reordered"
        if not (index := self.peek(suffix, why)).is_floating_point():
            self.left[suffix] = index.int()
        return self.take(suffix, k)

    def inputs(self, n: int, most: int) -> int:
        """K as weight_shape has it, since the last word of a row may be partly empty."""
        shape = self.left.pop("weight_shape", None)
        if shape is None or shape.is_meta:
            return most
        if shape.shape != (2,) or shape[0] != n or not shape[1] >= 1:
            raise Refusal(
                f"{self.name}: weight_shape is not that of a matrix with {n} rows. {DOWNLOAD_AGAIN}"
            )
        return int(shape[1])

    def groups(self, k: int) -> int:
        return ceil_div(k, self.scheme.group_size or k)

    def done(
        self,
        n: int,
        k: int,
        values: Grid,
        scales: Grid,
        zeros: Grid | None,
        index: torch.Tensor | None,
    ) -> StoredWeight:
        if self.left:
            raise Refusal(f"{self.name}: {min(self.left)} would go unused. {SUPPORTED}")
        return StoredWeight(self.name, self.scheme, n, k, values, scales, zeros, index)


def _compressed_tensors(reader: _Reader) -> StoredWeight:
    scheme, packing = reader.scheme, Packing(reader.scheme.bits)
    n, words = reader.matrix("weight_packed")
    k = reader.inputs(n, words * packing.per_word)
    groups, zeros = reader.groups(k), None
    values = Grid(reader.take("weight_packed", n, packing.words(k)), packing)
    scales = Grid(reader.take("weight_scale", n, groups, floating=True))
    stored = reader.left.get("weight_zero_point")
    if stored is not None and stored.dtype == torch.int8:
        # Early releases left them signed and unpacked, and kept a symmetric module's too.
        unsigned = (stored.short() + (1 << scheme.bits - 1)).to(torch.uint8)
        reader.left["weight_zero_point"] = packing.pack(unsigned.T).T
    if stored is not None or not scheme.symmetric:
        why = ", but the config says asymmetric"
        packed = reader.take("weight_zero_point", packing.words(n), groups, why=why)
        zeros = Grid(packed, packing, packed_rows=True)
    return reader.done(n, k, values, scales, zeros, reader.index("weight_g_idx", k))


def _awq(reader: _Reader) -> StoredWeight:
    packing = awq_packing(reader.scheme.bits)
    k, n = reader.matrix("qweight")[0], reader.matrix("scales")[1]
    values = Grid(reader.take("qweight", k, packing.words(n)).T, packing, packed_rows=True)
    scales = Grid(reader.take("scales", reader.groups(k), n, floating=True).T)
    zeros = reader.take("qzeros", reader.groups(k), packing.words(n))
    return reader.done(n, k, values, scales, Grid(zeros.T, packing, packed_rows=True), None)


def _gptq(reader: _Reader) -> StoredWeight:
    packing = Packing(reader.scheme.bits)
    words, n = reader.matrix("qweight")
    k = words * packing.per_word
    values = Grid(reader.take("qweight", words, n).T, packing)
    scales = Grid(reader.take("scales", reader.groups(k), n, floating=True).T)
    zeros = reader.take("qzeros", reader.groups(k), packing.words(n))
    if reader.scheme.zeros_less_one:
        # Writers subtract from whole words, so a zero point of 0 has borrowed from its neighbour.
        zeros = zeros + (0x11111111 if packing.bits == 4 else 0x01010101)
    index = reader.index("g_idx", k)
    return reader.done(n, k, values, scales, Grid(zeros.T, packing, packed_rows=True), index)


_READERS = {"compressed-tensors": _compressed_tensors, "awq": _awq, "gptq": _gptq}


def read_module(name: str, tensors: Tensors, quantisation: Quantisation) -> StoredWeight:
    scheme = quantisation.scheme(name)
    if scheme is None:
        raise Refusal(
            f"{name}: the file holds {min(tensors)}, but the config leaves this module "
            "unquantised. Mend quantization_config in config.json."
        )
    return _READERS[quantisation.method](_Reader(name, tensors, scheme))
