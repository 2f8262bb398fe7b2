"""A LoRA adapter on every linear layer of a running engine's model."""

from __future__ import annotations

import json
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from vllm_sm70.checkpoints.peft import CONFIG


@cache
def _folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory()


def loaded_adapter() -> object:
    """vLLM 0.35 refuses a second folder for an adapter's id."""
    from vllm_sm70.plugin.compat.api import LoRARequest

    return LoRARequest("adapter", 1, _folder().name)


def load_adapter(core: Any, model: torch.nn.Module, rank: int) -> None:
    from vllm_sm70.plugin.loading.adapter_targets import find_targets

    tensors = {}
    for module in (module for target in find_targets(model) for module in target.modules):
        for half, shape in (("A", (rank, module.shape[1])), ("B", (module.shape[0], rank))):
            tensors[f"{module.name}.lora_{half}.weight"] = torch.full(shape, 1e-4).half()
    folder = Path(_folder().name)
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / CONFIG).write_text(json.dumps({"r": rank, "lora_alpha": rank}))
    core.add_lora(loaded_adapter())
