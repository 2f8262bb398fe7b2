"""How much of a card this release's KV cache leaves free."""

import inspect

import pytest
from vllm.v1.worker.extensible_kv_cache import measure_kv_cache_bytes

from vllm_sm70.plugin.compat.api import as_card_of
from vllm_sm70.plugin.compat.v0_35.patches.memory import PATCHES

MIB = 1 << 20
FREE, ACTIVATIONS = 3760, 640


def cache_mib(measure, gib):
    cache = measure(
        init_free_memory=14_800 * MIB,
        requested_memory=gib << 30,
        free_memory=FREE * MIB,
        committed_bytes=0,
        transient_peak_bytes=ACTIVATIONS * MIB,
        torch_reserve_growth_bytes=0,
    )
    return cache / MIB


@pytest.mark.parametrize(("gib", "margin"), [(16, 768), (32, 1024)])
def test_only_a_small_card_gets_a_narrower_margin_than_vllms(gib, margin):
    (patch,), stock = PATCHES, inspect.unwrap(measure_kv_cache_bytes)
    with as_card_of(gib << 30):
        assert cache_mib(patch.replace(stock), gib) == FREE - ACTIVATIONS - margin
    assert cache_mib(stock, gib) == FREE - ACTIVATIONS - 1024
