"""Two passes over a loaded model that bring more of it onto our GEMM. No `forward` is patched."""

from __future__ import annotations

from typing import Any

import torch
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod

from vllm_sm70.ops.gemm.op import fp16_linear
from vllm_sm70.ops.gemm.prepare import gated, pair_halves


def fuse_activations(model: Any) -> int:
    """Makes each SiluAndMul the epilogue of the gate_up_proj beside it."""
    count = 0
    for mlp in list(model.modules()):
        layer: Any = getattr(mlp, "gate_up_proj", None)
        parts = getattr(layer, "parts", [])
        if type(getattr(mlp, "act_fn", None)) is not SiluAndMul or len(parts) != 1:
            continue
        if parts[0].is_quantised and not layer.skip_bias_add and not layer.gather_output:
            part = parts[0]
            part.words.data, part.scales.data, part.zeros.data, part.gated = gated(part.prepared())
            if layer.bias is not None:
                layer.bias.data = pair_halves(layer.bias.data, 0)
            mlp.act_fn = torch.nn.Identity()
            count += 1
    return count


class _Fp16:
    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        return fp16_linear(x, layer.weight, bias)


class SM70Fp16Linear(_Fp16, UnquantizedLinearMethod):
    """A linear layer that the model built without the quantisation config."""


class SM70Fp16Head(_Fp16, UnquantizedEmbeddingMethod):
    """A head, or the embedding that a tied head is."""


_REPLACEMENTS = {UnquantizedLinearMethod: SM70Fp16Linear, UnquantizedEmbeddingMethod: SM70Fp16Head}


def take_fp16_layers(model: Any) -> int:
    count = 0
    for layer in model.modules():
        ours = _REPLACEMENTS.get(type(getattr(layer, "quant_method", None)))
        if ours and layer.weight.dtype == torch.float16 and layer.weight.dim() == 2:
            layer.quant_method = ours()
            count += 1
    return count
