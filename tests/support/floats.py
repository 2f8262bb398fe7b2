"""FP8, NVFP4 and MXFP4 matrices as files hold them, decoded without the product's help."""

from dataclasses import dataclass

import torch

from vllm_sm70.weights.floating import FP8, MXFP4, NVFP4, FloatFormat
from vllm_sm70.weights.packing import Packing
from vllm_sm70.weights.stored import InputOrder, Slice, StoredMatrix, StoredWeight

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


@dataclass
class Floats:
    format: FloatFormat
    codes: torch.Tensor  # uint8 [N, K]
    scales: torch.Tensor  # [N / block_rows, groups], in the file's dtype
    group: int
    block_rows: int = 1
    global_scale: float | None = None

    @staticmethod
    def random(format, n, k, group=None, block_rows=1):
        """`group` is for FP8, which without it has a scale a channel."""
        group = {NVFP4: 16, MXFP4: 32}.get(format, group or k)
        shape = -(-n // block_rows), -(-k // group)
        if format == FP8:
            codes = (torch.randn(n, k) * 64).to(torch.float8_e4m3fn).view(torch.uint8)
            return Floats(FP8, codes, (torch.rand(shape) + 0.5) / 64 / k**0.5, group, block_rows)
        codes = torch.randint(16, (n, k), dtype=torch.uint8)
        if format == MXFP4:
            exponents = torch.randint(4, shape) + 124 - k.bit_length() // 2
            return Floats(MXFP4, codes, exponents.to(torch.uint8), group)
        scales = (torch.rand(shape) * 400 + 8).to(torch.float8_e4m3fn)
        return Floats(NVFP4, codes, scales, group, 1, float(torch.rand(()) + 0.5) / 512 / k**0.5)

    def stored(self):
        (n, k), codes = self.codes.shape, self.codes
        values = StoredMatrix(codes.view(torch.float8_e4m3fn))
        if self.format != FP8:
            values = StoredMatrix(codes[:, 0::2] | codes[:, 1::2] << 4, Packing(4))
        scales, overall = StoredMatrix(self.scales, repeat=self.block_rows), None
        if self.global_scale is not None:
            overall = StoredMatrix(torch.tensor([[self.global_scale]]), repeat=n)
        return StoredWeight(
            "layer", self.format, n, k, self.group, values, scales, global_scales=overall
        )

    def order(self, inputs=slice(None)):
        return InputOrder.of(self.stored().groups()[inputs], self.format.group_sizes)

    def prepared(self, device="cpu", outputs=slice(None), inputs=slice(None)):
        part = Slice(torch.arange(len(self.codes))[outputs], inputs.start or 0, self.order(inputs))
        return self.format.prepare(self.stored(), part, torch.device(device))

    def matrix(self, device="cpu"):
        """float64 [N, K]"""
        n, k = self.codes.shape
        codes, is_fp8 = self.codes.to(device), self.format == FP8
        values = codes.view(torch.float8_e4m3fn) if is_fp8 else E2M1.to(device)[codes.long()]
        scales = self.scales.to(device).double()
        if self.format == MXFP4:
            scales = 2 ** (scales - 127)
        scales = scales.repeat_interleave(self.block_rows, 0).repeat_interleave(self.group, 1)
        return values.double() * scales[:n, :k] * torch.tensor(self.global_scale or 1.0).double()
