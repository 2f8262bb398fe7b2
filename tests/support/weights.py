"""Random quantised weights, packed without the product's help."""

from dataclasses import dataclass

import torch

from tests.support.floats import Floats
from vllm_sm70.ops.gemm.activation import Activation
from vllm_sm70.weights.awq import AwqWeight
from vllm_sm70.weights.floating import FloatFormat
from vllm_sm70.weights.formats import FORMATS
from vllm_sm70.weights.fp16 import FP16
from vllm_sm70.weights.integer import INT4, INT8

AWQ_ORDER = {4: (0, 2, 4, 6, 1, 3, 5, 7), 8: (0, 2, 1, 3)}


def pack_words(values, bits, order=None):
    """Packs the last dimension. `order` lists the values of a word from its low bits up."""
    order = order or range(32 // bits)
    values = torch.nn.functional.pad(values.int(), (0, -values.shape[-1] % len(order)))
    words = torch.zeros_like(values[..., :: len(order)])
    for place, index in enumerate(order):
        words |= values[..., index :: len(order)] << bits * place
    return words


@dataclass
class Quantised:
    values: torch.Tensor  # [K, N]
    zeros: torch.Tensor  # [groups, N]
    scales: torch.Tensor  # [groups, N]
    bits: int

    @staticmethod
    def random(n, k, group=32, bits=4, device="cpu"):
        def integers(rows):
            return torch.randint(1 << bits, (rows, n), dtype=torch.uint8, device=device)

        scales = (torch.rand(k // group, n, device=device) + 0.5) / (k**0.5 * 2 ** (bits - 1))
        return Quantised(integers(k), integers(k // group), scales.half(), bits)

    @property
    def group(self):
        return len(self.values) // len(self.scales)

    def awq(self):
        order = AWQ_ORDER[self.bits]
        qweight, qzeros = (pack_words(t, self.bits, order) for t in (self.values, self.zeros))
        return AwqWeight(qweight, self.scales, qzeros)

    def prepared(self):
        return {4: INT4, 8: INT8}[self.bits].from_awq(self.awq())

    def matrix(self):
        """float64 [K, N]"""
        groups = self.values.double().unflatten(0, (-1, self.group))
        return ((groups - self.zeros[:, None]) * self.scales[:, None]).flatten(0, 1)


def random_weights(format, n, k, group, device):
    """The weights of the format of this name as a kernel takes them, and as float64 [K, N]."""
    if format == "Fp16":
        weight = (torch.randn(n, k, device=device) / k**0.5).half()
        return FP16.of(weight), weight.double().T
    if isinstance(FORMATS[format], FloatFormat):
        file = Floats.random(FORMATS[format], n, k, group)
        return file.prepared(device), file.matrix(device).T
    weight = Quantised.random(n, k, group, FORMATS[format].bits, device)
    return weight.prepared(), weight.matrix()


def gated(activation, sums):
    """The activation of float64 [gate | up] columns."""
    gate, up = sums.chunk(2, dim=-1)
    if activation is Activation.CLAMPED_SWIGLU:
        gate = gate.clamp(max=7)
        return gate / (1 + torch.exp(-1.702 * gate)) * (up.clamp(-7, 7) + 1)
    if activation is Activation.GELU_AND_MUL:
        return torch.nn.functional.gelu(gate, approximate="tanh") * up
    return torch.nn.functional.silu(gate) * up


def relative_error(result, expected):
    assert result.shape == expected.shape
    return ((result.double() - expected).norm() / expected.norm()).item()
