"""Our backend, called as this release's block drafters call it."""

import pytest
import torch
from vllm.config import set_current_vllm_config

from tests.plugin.ranks import configure
from tests.plugin.steps import step
from tests.support.attention import expected, paged_problem
from tests.support.checkpoints import Checkpoint
from tests.support.weights import relative_error
from vllm_sm70.plugin.compat.api import Attention

pytestmark = pytest.mark.usefixtures("in_this_process")


@pytest.mark.parametrize("window", [0, 9])
def test_a_block_of_drafts_attends_both_ways(window, tmp_path):
    config = configure(Checkpoint(tmp_path, "qwen3").folder, attention_config={"use_non_causal": 1})
    with set_current_vllm_config(config), torch.inference_mode():
        torch.set_default_dtype(torch.float16)
        layer = Attention(4, 128, 0.1, 2, per_layer_sliding_window=window or None, prefix="drafts")
        torch.set_default_dtype(torch.float32)
        requests = [(16, 50), (16, 21)]
        options = {"window": window, "scale": 0.1, "causal": False}
        call, contexts = paged_problem(requests, "cpu", 128, (4, 2), **options)
        keys, values = torch.randn(2, 32, 2, 128).half()
        for context, fresh in zip(contexts, torch.stack((keys, values), 1).chunk(2), strict=True):
            context[-16:] = fresh
        with step(config, layer, call):
            result = layer(call.queries.flatten(1), keys, values)
    assert not layer.impl.fallback
    assert relative_error(result, expected(call, contexts).flatten(1)) < 2e-3
