"""Whether a model will load and what fits beside it, from its config and its tensors' headers.

It runs the real loader on the meta device, on the CPU platform, in a process of its own.
"""

from __future__ import annotations

import shlex
from collections import Counter
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch

from vllm_sm70.checkpoints.files import Contents
from vllm_sm70.checkpoints.hub import survey_hub
from vllm_sm70.errors import Refusal, refusal_in
from vllm_sm70.machine.budget import GIB, USABLE
from vllm_sm70.models.draft_cost import DraftCost
from vllm_sm70.models.plan import Plan
from vllm_sm70.plugin.compat.api import (
    WORKING_BYTES,
    EngineArgs,
    ModelConfig,
    VllmConfig,
    as_card_of,
    as_rank,
    context_for_cache_bytes,
)
from vllm_sm70.plugin.engine.startup import fallbacks
from vllm_sm70.plugin.layers.linear import only_part
from vllm_sm70.plugin.layers.registry import register_layers
from vllm_sm70.plugin.layers.shards import WeightModule
from vllm_sm70.plugin.loading.config import model_family
from vllm_sm70.plugin.loading.loaders import SM70ModelLoader
from vllm_sm70.plugin.loading.stock import stock_format
from vllm_sm70.weights.stored import QuantisedFormat

_WITHOUT_WEIGHTS = ("ngram", "ngram_gpu", "suffix")
_survey_hub = cache(survey_hub)


class Sizes(NamedTuple):
    quantisation: str | None
    weights_gib: float
    quantised_bytes: dict[str, int]
    """The part of a rank's weights that is in each format."""
    cache_gib: float
    longest_context: int
    counts_drafter: bool
    fallbacks: list[str]


class HeaderLoader(SM70ModelLoader):
    def find_files(self, model: ModelConfig) -> tuple[Path, Contents]:
        self._is_local = Path(model.model).is_dir()
        folder, contents = (
            super().find_files(model) if self._is_local else (Path(), _survey_hub(model.model))
        )
        return folder, replace(contents, duplicates={})

    def read_files(self, model: ModelConfig) -> Iterator[tuple[str, torch.Tensor]]:
        """To compare a tied head with its embedding, which the hub's headers do not allow."""
        yield from super().read_files(model) if self._is_local else self._contents.tensors.items()

    def get_all_weights(
        self, model_config: ModelConfig, model: torch.nn.Module
    ) -> Iterator[tuple[str, torch.Tensor]]:
        pickles = ((name, tensor.to("meta")) for name, tensor in self.read_files(model_config))
        yield from self._contents.tensors.items() or pickles


def _bytes_of(model: torch.nn.Module) -> int:
    """A plain layer's weight is also that of its part, and the meta device has no addresses."""
    twice = (layer.get_parameter("weight") for layer in model.modules() if only_part(layer))
    every = (*model.parameters(), *model.buffers())
    return sum(tensor.nbytes for tensor in every) - sum(tensor.nbytes for tensor in twice)


def _quantised_bytes(model: torch.nn.Module) -> dict[str, int]:
    sizes: Counter[str] = Counter()
    for module in model.modules():
        if isinstance(module, WeightModule) and isinstance(module.format, QuantisedFormat):
            sizes[module.format.name.upper()] += module.prepared().nbytes
    return dict(sizes.most_common())


def _configure(model: str, plan: Plan, gpu_gib: float) -> VllmConfig:
    with as_card_of(int(gpu_gib * GIB)):
        # vLLM adds to the speculative config that it is given.
        arguments = EngineArgs(model=model, skip_tokenizer_init=True, **deepcopy(plan._asdict()))
        config = arguments.create_engine_config()
    config.load_config.device, config.device_config.device = "meta", torch.device("meta")
    return config


def _drafter_cost(config: VllmConfig, loader: HeaderLoader) -> tuple[int, float] | None:
    """Its bytes on a rank, and by what it multiplies a page's, if we know them."""
    drafts, model = config.speculative_config, config.model_config
    if drafts is None or drafts.method in _WITHOUT_WEIGHTS:
        return 0, 1
    if drafts.method != "mtp" or not model_family(model).suggested_drafts:
        return None
    tensors, ranks = (
        loader.find_files(model)[1].tensors,
        config.parallel_config.tensor_parallel_size,
    )
    if cost := DraftCost.of(model.hf_text_config.to_dict(), tensors, ranks, cache_value_bytes=2):
        return cost.drafter_bytes, cost.growth
    raise Refusal("--speculative-config", "the checkpoint holds no MTP head", "Drop the flag.")


def _sizes(config: VllmConfig, gpu_gib: float) -> Sizes:
    register_layers()
    with as_rank(config, 0):
        loader = HeaderLoader(config.load_config)
        built = loader.load_model(config, config.model_config)
        drafter = _drafter_cost(config, loader)
        drafter_bytes, growth = drafter or (0, 1)
        weights = _bytes_of(built) + drafter_bytes
        cache_bytes = max(0, int(USABLE * gpu_gib * GIB) - weights - WORKING_BYTES)
        room = int(cache_bytes / growth)
        return Sizes(
            quantisation=config.model_config.quantization,
            weights_gib=round(weights / GIB, 3),
            quantised_bytes=_quantised_bytes(built),
            cache_gib=round(cache_bytes / GIB, 2),
            longest_context=context_for_cache_bytes(config, room) if room else 0,
            counts_drafter=drafter is not None,
            fallbacks=fallbacks(built),
        )


def report(model: str, plan: Plan, gpu_gib: float) -> dict[str, Any]:
    """Raises what `vllm serve` would, but for faults that only the tensors' values show."""
    config = _configure(model, plan, gpu_gib)
    parsers = model_family(config.model_config).optional_flags()
    if name := stock_format(config.model_config):
        return {"left_to_vllm": name, "parsers": parsers}
    sizes, remedies = _sizes(config, gpu_gib), {}
    is_short = sizes.longest_context < config.model_config.max_model_len
    for other in plan.remedies(config.model_config.is_multimodal_model) if is_short else ():
        try:
            context = _sizes(_configure(model, other, gpu_gib), gpu_gib).longest_context
        except ValueError as error:
            if refusal_in(error):
                continue  # Such as more ranks than the heads allow.
            raise
        if context > sizes.longest_context:
            remedies[shlex.join(other.flags(plan))] = context
    return sizes._asdict() | {"remedies": remedies, "parsers": parsers}
