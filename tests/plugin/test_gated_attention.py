"""Our gated attention layer, called as each release's models call theirs."""

import pytest
import torch

from random_models.configs import MROPE
from tests.plugin.ranks import configure, load, load_rank
from tests.plugin.steps import step
from tests.support.attention import paged_problem
from tests.support.checkpoints import Checkpoint
from tests.support.weights import relative_error
from vllm_sm70.plugin.compat.releases import installed
from vllm_sm70.plugin.layers.gated_attention import SM70GatedAttention

pytestmark = pytest.mark.per_release

TOKENS, PADDING = 7, 3


def attention_of(model):
    return next(layer for name, layer in model.named_modules() if name.endswith(".self_attn"))


def attend(layer, positions, x):
    if installed() != "0.19.1":
        return layer(positions=positions, hidden_states=x)
    output = torch.empty_like(x)
    layer(positions=positions, output=output, hidden_states=x)
    return output


@pytest.mark.parametrize(("family", "axes"), [("hybrid", (3,)), ("qwen3_next", ())])
def test_it_computes_what_the_stock_layer_does(family, axes, tmp_path, monkeypatch):
    folder, results = Checkpoint(tmp_path, family).folder, []
    for fused in (True, False):
        if not fused:
            monkeypatch.setattr("vllm_sm70.plugin.loading.loaders.fuse_attention", lambda _: 0)
        config = configure(folder, language_model_only=True)
        layer = attention_of(load_rank(config, 0))
        assert isinstance(layer, SM70GatedAttention) == fused
        layer.use_fused_output_gate = False  # That is a Triton kernel.
        torch.manual_seed(0)
        heads = (layer.attn.num_heads, layer.attn.num_kv_heads)
        call, _ = paged_problem([(1, 40), (TOKENS - 1, 19)], "cpu", 256, heads)
        # A runner pads the step to a graph's size, and its buffer of positions is longer still.
        positions = torch.randint(999, (*axes, 99))[..., : TOKENS + PADDING]
        x = torch.randn(TOKENS + PADDING, layer.o_proj.output_size).half()
        run = torch.compile(layer, backend="aot_eager", fullgraph=True, disable=not fused)
        with step(config, layer.attn, call, PADDING), torch.inference_mode():
            y = attend(run, positions, x)
        results.append((y[:TOKENS], layer.attn.kv_cache.nan_to_num()))
    for ours, stock in zip(*results, strict=True):
        assert relative_error(ours, stock.double()) < 2e-3


def test_a_rotary_embedding_that_our_kernel_lacks_keeps_the_stock_layer(tmp_path):
    override = {"text_config": {"rope_parameters": MROPE | {"mrope_interleaved": False}}}
    model = load(Checkpoint(tmp_path, "hybrid").folder, hf_overrides=override)
    assert type(attention_of(model)).__name__ == "Qwen3NextAttention"
