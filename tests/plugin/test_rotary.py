"""Rotary tables: YaRN as a model card asks for it, against transformers, and their cache."""

import pytest
import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.rotary_embedding import MRotaryEmbedding, get_rope

from random_models.configs import MROPE, model_config
from tests.plugin.ranks import configure, load
from tests.support.checkpoints import Checkpoint
from vllm_sm70.plugin.compat.api import as_rank

pytestmark = pytest.mark.per_release

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096}
POSITIONS = torch.arange(0, 4 * 4096, 37)


def distance(layer, family, rope):
    config = model_config(family, rope_parameters=rope).get_text_config()
    frequencies, magnitude = ROPE_INIT_FUNCTIONS["yarn"](config)
    angles = torch.outer(POSITIONS.float(), frequencies)
    wanted = magnitude * torch.cat((angles.cos(), angles.sin()), dim=1)
    return (layer.cos_sin_cache[POSITIONS] - wanted).abs().max()


@pytest.mark.parametrize(
    ("family", "more"),
    [
        ("hybrid", {}),
        ("text_hybrid", {}),
        ("hybrid", {"attention_factor": 1.5}),
        ("qwen3", {"attention_factor": 1.5}),
        ("qwen3", {"mscale": 1.0, "mscale_all_dim": 1.0}),
    ],
)
def test_the_table_is_that_of_transformers(family, more, tmp_path):
    rope = (MROPE if "hybrid" in family else {"rope_theta": 1e6}) | YARN | more
    override = {"rope_parameters": dict(rope)}
    override = {"text_config": override} if family == "hybrid" else override
    model = load(Checkpoint(tmp_path, family).folder, hf_overrides=override)
    layer = next(module for module in model.modules() if hasattr(module, "cos_sin_cache"))
    assert distance(layer, family, rope) < 2e-3


def test_stock_vllm_still_hands_yarn_another_length(tmp_path):
    class Stock(MRotaryEmbedding):
        """By its name it escapes the registry of replaced layers."""

    with set_current_vllm_config(configure(Checkpoint(tmp_path, "hybrid").folder)):
        layer = Stock(256, 64, 4096, 1e7, True, torch.float32, scaling_factor=4.0)
    assert distance(layer, "hybrid", MROPE | YARN) > 0.1


def test_a_dry_run_on_the_meta_device_leaves_no_table_for_the_next_model(tmp_path, monkeypatch):
    monkeypatch.setattr("vllm.model_executor.layers.rotary_embedding._ROPE_DICT", {})
    config = configure(Checkpoint(tmp_path, "qwen3").folder)
    for device in ("meta", "cpu"):
        with as_rank(config, 0), torch.device(device):
            assert get_rope(64, max_position=32).cos_sin_cache.device.type == device
