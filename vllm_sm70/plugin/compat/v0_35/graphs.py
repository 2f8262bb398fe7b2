"""Which steps get a CUDA graph."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vllm_sm70.models.families import family_of
from vllm_sm70.plugin.compat.common.graphs import prompt_sizes

if TYPE_CHECKING:
    from vllm.config import VllmConfig

LONGEST_PROMPT = 1024
"""Beyond it the card takes longer than Python does to launch a step."""


def batch_sizes(most: int) -> list[int]:
    """In requests. With three drafts each, the small ones end where the GEMM's tiles do."""
    return [size for size in (1, 2, 4, 6, 8, 12) if size < most] + [
        size for size in prompt_sizes(most) if size > 12 or size == most
    ]


def has_whole_graphs(config: VllmConfig) -> bool:
    """Whether every layer can replay any batch from one graph, as our hybrids' do."""
    model = config.model_config
    family = family_of(model.hf_config.model_type, model.hf_text_config.model_type)
    backend = config.attention_config.backend
    return (
        family.has_deltanet
        and not model.is_mm_prefix_lm  # Its images' positions are a new tensor in each step.
        and (backend is None or backend.name == "CUSTOM")
        and config.parallel_config.data_parallel_size == 1
    )
