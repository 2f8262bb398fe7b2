"""Builds one rank's model in this process, with no other rank and no communication."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from types import SimpleNamespace

from vllm.config import VllmConfig, set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.model_executor.layers import rotary_embedding
from vllm.model_executor.models import utils as model_utils
from vllm.platforms import current_platform


@contextmanager
def _replaced(holder: object, **attributes: object) -> Iterator[None]:
    own = vars(holder)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del own[name]
        own.update(before)


def _group(rank: int = 0, size: int = 1) -> SimpleNamespace:
    ranks = SimpleNamespace(rank=lambda: rank, size=lambda: size)
    return SimpleNamespace(
        rank=rank,
        rank_in_group=rank,
        local_rank=rank,
        world_size=size,
        is_first_rank=rank == 0,
        is_last_rank=rank == size - 1,
        device_group=ranks,
        cpu_group=ranks,
    )


def as_card_of(memory_bytes: int) -> AbstractContextManager[None]:
    """For making a config that has what a GPU's runner offers and the CPU's lacks, like drafts."""
    return _replaced(
        current_platform,
        get_device_total_memory=lambda *_: memory_bytes,
        uses_standalone_cpu_model_runner=lambda: False,
    )


@contextmanager
def as_rank(config: VllmConfig, rank: int, stage: int = 0) -> Iterator[None]:
    parallel = config.parallel_config
    tensor = _group(rank, parallel.tensor_parallel_size)
    alone = _group()
    pipeline = _group(stage, parallel.pipeline_parallel_size)
    device = config.load_config.device or config.device_config.device
    with (
        _replaced(
            parallel_state, _TP=tensor, _EP=tensor, _PP=pipeline, _DP=alone, _PCP=alone, _DCP=alone
        ),
        _replaced(current_platform, current_device=lambda: device),
        # vLLM keeps rotary tables for the next model, though these may be on the meta device.
        _replaced(rotary_embedding, _ROPE_DICT={}),
        # And each model's absent layers under its id, which a later model may get.
        _replaced(model_utils, _model_to_pp_missing_layer_names={}),
        set_current_vllm_config(config),
    ):
        try:
            yield
        finally:
            # Layers register here by name, which would clash with the next rank's.
            config.compilation_config.static_forward_context.clear()
