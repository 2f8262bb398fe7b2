"""How much of a small card the KV cache leaves free."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from vllm_sm70.machine.budget import HEADROOM_BYTES, SMALL_CARD_BYTES
from vllm_sm70.plugin.compat.patch import Patch, Stage


def _narrow_margin(measure: Callable[..., int]) -> Callable[..., int]:
    from vllm.platforms import current_platform

    is_small = current_platform.get_device_total_memory() < SMALL_CARD_BYTES
    return partial(measure, margin_floor_bytes=HEADROOM_BYTES) if is_small else measure


PATCHES = (
    Patch(
        "vllm.v1.worker.extensible_kv_cache:measure_kv_cache_bytes",
        "c7f48a034a31",
        Stage.GPU_WORKER,
        reason="Beside the activations it leaves 1 GiB free, whatever the card. On two cards of "
        "16 GB, the 27B with drafts then has no room for a prompt of 32K.",
        until="The margin follows the size of the card.",
        replace=_narrow_margin,
    ),
)
