"""vLLM's model loaders, with what our layers need before and after the weights come."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from vllm.config import ModelConfig, VllmConfig
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.model_loader import BaseModelLoader, DefaultModelLoader, DummyModelLoader

from vllm_sm70.formats.configs import parse
from vllm_sm70.formats.errors import Refusal
from vllm_sm70.formats.files import read_headers
from vllm_sm70.formats.modules import Tensors, quantised_modules
from vllm_sm70.plugin.layers.experts import SM70Experts
from vllm_sm70.plugin.layers.linear import SM70TurboMindLinearKernel, accept_quantised_head
from vllm_sm70.plugin.layers.passes import fuse_activations, take_fp16_layers
from vllm_sm70.plugin.loading.cache_scales import make_room_for_cache_scales
from vllm_sm70.plugin.loading.completeness import mark_unfilled, require_complete
from vllm_sm70.plugin.loading.stream import Stream
from vllm_sm70.plugin.log import logger


def load_quantised(
    model: torch.nn.Module,
    model_config: ModelConfig,
    cache_dtype: str,
    tensors: Iterable[tuple[str, torch.Tensor]],
    names: Iterable[str],
) -> None:
    """`names` are all those that `tensors` will bring."""
    quantisation = parse(model_config.model_arch_config.quantization_config)
    wants_cache_scales = quantisation.has_cache_scales and cache_dtype.startswith("fp8")
    if wants_cache_scales:
        make_room_for_cache_scales(model)
    elif quantisation.has_cache_scales:
        logger.info_once(
            "The checkpoint has scales for --kv-cache-dtype fp8. Without it they go unused."
        )
    for layer in model.modules():
        if (
            isinstance(layer, ParallelLMHead)
            and not model_config.hf_text_config.tie_word_embeddings
        ):
            accept_quantised_head(layer)
    expected = mark_unfilled(model)
    stream = Stream(tensors, names, quantisation, wants_cache_scales)
    try:
        loaded = model.load_weights(iter(stream))  # type: ignore[operator]
    except Exception as error:
        raise stream.explain(error) from None
    require_complete(model, expected, loaded, getattr(model, "packed_modules_mapping", {}))


class _Finishing(BaseModelLoader):
    def load_model(
        self, vllm_config: VllmConfig, model_config: ModelConfig, prefix: str = ""
    ) -> torch.nn.Module:
        # This registers our DeltaNet layer. vLLM's starts CUDA on import, so it waits until now.
        from vllm_sm70.plugin.startup import check_kernels

        self.cache_dtype = vllm_config.cache_config.cache_dtype
        model: torch.nn.Module = super().load_model(vllm_config, model_config, prefix)
        fused, plain = fuse_activations(model), take_fp16_layers(model)
        logger.info("vllm-sm70 runs %d fp16 layers, and SiLU inside %d GEMMs.", plain, fused)
        if (device := next(model.parameters()).device).type == "cuda":
            check_kernels(model, device)
        return model


class SM70ModelLoader(_Finishing, DefaultModelLoader):
    def headers(self, model_config: ModelConfig) -> Tensors:
        """Nothing for a checkpoint in pickles."""
        if "[" in model_config.model:
            raise Refusal(
                f"{model_config.model}: vLLM takes the brackets in this path for a pattern. "
                "Rename the folder, or name a link to it."
            )
        _, files, are_safetensors = self._prepare_weights(
            model_config.model, None, model_config.revision, True, None
        )
        return read_headers(files) if are_safetensors else {}

    def load_weights(self, model: torch.nn.Module, model_config: ModelConfig) -> None:
        names = list(self.headers(model_config))
        if model_config.quantization is None:
            if module := min(quantised_modules(names), default=None):
                raise Refusal(
                    f"{module} is quantised, but config.json has no quantization_config. "
                    "Download the checkpoint's config files again."
                )
            super().load_weights(model, model_config)
        elif names:
            tensors = self.get_all_weights(model_config, model)
            load_quantised(model, model_config, self.cache_dtype, tensors, names)
        else:
            raise Refusal(f"{model_config.model} is in pickles. Use a checkpoint in safetensors.")


class SM70DummyLoader(_Finishing, DummyModelLoader):
    def load_weights(self, model: torch.nn.Module, model_config: ModelConfig) -> None:
        if not next(model.parameters()).is_meta:
            super().load_weights(model, model_config)
        for layer in list(model.modules()):
            method = getattr(layer, "quant_method", None)
            if isinstance(method, SM70TurboMindLinearKernel | SM70Experts):
                method.fill_at_random(layer)


LOADERS = {
    **dict.fromkeys(("auto", "hf", "safetensors"), SM70ModelLoader),
    "dummy": SM70DummyLoader,
}
