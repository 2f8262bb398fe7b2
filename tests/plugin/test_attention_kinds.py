"""Each kind of attention reaches our op, from vLLM's own layer and metadata."""

import pytest
import torch
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.attention import Attention, EncoderOnlyAttention

from tests.plugin.ranks import configure
from tests.plugin.steps import in_the_releases_layout, metadata_of
from tests.support.attention import expected, paged_problem
from tests.support.checkpoints import Checkpoint
from tests.support.weights import relative_error

pytestmark = [pytest.mark.per_release, pytest.mark.usefixtures("in_this_process")]

KINDS = {
    **{f"heads of {head}": {"head": head} for head in (32, 80, 96, 512)},
    "soft-capping": {"soft_cap": 2.0},
    "sinks": {"sinks": True, "window": 9},
    "images": {"images": [[(3, 20)], [(0, 0)]]},
    "an encoder": {"causal": False, "head": 32},
    "an encoder with a window": {"causal": False, "window": 9},
}


def test_no_kind_falls_back_to_triton(tmp_path, logged):
    config = configure(Checkpoint(tmp_path, "qwen3").folder)
    for kind, options in KINDS.items():
        call, contexts = paged_problem([(30, 30), (5, 5)], "cpu", heads=(4, 2), **options)
        with set_current_vllm_config(config):
            torch.set_default_dtype(torch.float16)
            layer = (Attention if call.causal else EncoderOnlyAttention)(
                4,
                call.queries.shape[2],
                call.scale,
                num_kv_heads=2,
                prefix=kind,
                logits_soft_cap=call.soft_cap or None,
                per_layer_sliding_window=call.window or None,
                sinks=call.sinks,
            )
            torch.set_default_dtype(torch.float32)
        keys, values = torch.cat(contexts).half().unbind(1)
        cache = in_the_releases_layout(call.cache)
        layer.impl.forward(layer, call.queries, keys, values, cache, metadata_of(call), call.out)
        assert layer.impl.kernel_checks(), kind
        assert relative_error(call.out, expected(call, contexts)) < 2e-3, kind
    assert "Triton kernel" not in logged.text
