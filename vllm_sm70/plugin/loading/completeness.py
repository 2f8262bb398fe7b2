"""Makes sure that the files filled the whole model. vLLM does not, once it is quantised."""

from __future__ import annotations

import torch
from vllm.model_executor.layers.linear import LinearBase

from vllm_sm70.formats.errors import DOWNLOAD_AGAIN, Refusal
from vllm_sm70.plugin.layers.experts import SM70Experts
from vllm_sm70.plugin.layers.linear import SM70TurboMindLinearKernel


def mark_unfilled(model: torch.nn.Module) -> list[str]:
    """Returns the parameters that vLLM will fill. Those of a linear layer may come in parts, so
    they are made NaN as well."""
    for layer in model.modules():
        if isinstance(layer, LinearBase):
            for parameter in layer.parameters(recurse=False):
                parameter.data.fill_(torch.nan)
    return [name for name, parameter in model.named_parameters() if parameter.numel()]


def require_complete(
    model: torch.nn.Module,
    expected: list[str],
    loaded: set[str] | None,
    fused: dict[str, list[str]],
) -> None:
    """`loaded` is what the model says it filled, and `fused` names each layer's parts."""
    missing = []
    for name, layer in model.named_modules():
        if isinstance(
            method := getattr(layer, "quant_method", None), SM70TurboMindLinearKernel | SM70Experts
        ):
            missing += method.missing(name, fused)
    if loaded is not None:
        missing += [name for name in expected if name not in loaded]
    if missing:
        others = f" and {len(missing) - 5} more" if len(missing) > 5 else ""
        raise Refusal(
            f"The checkpoint has nothing for {', '.join(missing[:5])}{others}. {DOWNLOAD_AGAIN}"
        )
    for name, parameter in model.named_parameters():
        # Unlike isfinite, these need no second tensor of the parameter's size.
        if (
            parameter.numel()
            and not parameter.is_meta
            and not torch.stack(parameter.aminmax()).isfinite().all()
        ):
            raise Refusal(
                f"{name}: a part of it is missing from the checkpoint, NaN or beyond fp16. "
                f"{DOWNLOAD_AGAIN}"
            )
