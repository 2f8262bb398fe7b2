"""Writes a model with the compressed-tensors library, rounding each weight to nearest."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.utils import calculate_qparams

W4_GROUP_32 = {"num_bits": 4, "strategy": "group", "group_size": 32, "symmetric": False}


@torch.no_grad()
def calibrate(model: Any, config: dict[str, Any]) -> None:
    """Gives each targeted module the scales that span its weights."""
    apply_quantization_config(model, QuantizationConfig.model_validate(config))
    for module in model.modules():
        if weights := getattr(getattr(module, "quantization_scheme", None), "weights", None):
            groups = module.weight.float().unflatten(1, (module.weight_scale.shape[1], -1))
            scales, zeros = calculate_qparams(groups.amin(2), groups.amax(2), weights)
            module.weight_scale.copy_(scales)
            module.weight_zero_point.copy_(zeros)


def write_compressed(model: Any, folder: Path) -> None:
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format="pack-quantized")
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
