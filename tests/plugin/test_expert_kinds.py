"""Experts with biases, other activations, two formats, and ranks of unequal width."""

import pytest
import torch

from tests.plugin.ranks import assert_exact, experts_of, load
from tests.plugin.test_refusals import refused
from tests.support.checkpoints import Checkpoint
from tests.support.float_writers import FP8_CHANNEL, NVFP4
from tests.support.gpt_oss import gpt_oss_checkpoint
from tests.support.mixtures import mixed_checkpoint
from tests.support.weights import relative_error
from tests.support.writers import Compressed
from vllm_sm70.ops.experts.check import experts_check
from vllm_sm70.plugin.engine.startup import declared_checks, fallbacks
from vllm_sm70.weights import floating

ONE_LAYER = {"num_hidden_layers": 1}
EXPERTS = "model.layers.0.mlp.experts"


def assert_ranks_add_up(checkpoint, folder, tp, **flags):
    """Returns each rank's layer, once their sum has matched transformers' experts."""
    x = torch.randn(24, checkpoint.config.hidden_size).half()
    weights, choices = torch.rand(24, 8).topk(4)
    models = [load(folder, tp, rank, **flags) for rank in range(tp)]
    assert not any(map(fallbacks, models))
    layers = [experts_of(model)[0] for model in models]
    with torch.no_grad():
        total = sum(each.quant_method.apply(each, x, weights, choices).double() for each in layers)
        expected = checkpoint.reference.get_submodule(EXPERTS)(x.float(), choices, weights)
    assert relative_error(total, expected.double()) < 1e-3
    return layers


@pytest.mark.per_release
@pytest.mark.parametrize(("expert_parallel", "widths"), [(False, [64, 96]), (True, [160, 160])])
def test_gpt_oss_as_published(expert_parallel, widths, tmp_path):
    checkpoint = gpt_oss_checkpoint(tmp_path, **ONE_LAYER)
    flags = {"enable_expert_parallel": expert_parallel}
    layers = assert_ranks_add_up(checkpoint, checkpoint.folder, 2, **flags)
    downs = [layer.down.prepared() for layer in layers]
    assert [(down.format, down.k) for down in downs] == [(floating.MXFP4, k) for k in widths]


@pytest.mark.per_release
def test_gpt_oss_unquantised(tmp_path):
    checkpoint = gpt_oss_checkpoint(tmp_path, intermediate_size=128, **ONE_LAYER)
    assert_ranks_add_up(checkpoint, checkpoint.plain, 2)


def test_gpt_oss_with_dummy_weights_takes_the_real_shapes(tmp_path):
    folder = gpt_oss_checkpoint(tmp_path, **ONE_LAYER).folder
    real, dummy = (
        {name: p.shape for name, p in load(folder, 2, 1, load_format=format).named_parameters()}
        for format in ("auto", "dummy")
    )
    assert dummy == real


def test_a_pipeline_stage_of_gpt_oss_takes_its_own_layer(tmp_path, monkeypatch):
    checkpoint = gpt_oss_checkpoint(tmp_path)

    def reused_id(thing):
        """As when the stage's model gets the address of an earlier one, which had all layers."""
        return id(type(thing) if isinstance(thing, torch.nn.Module) else thing)

    monkeypatch.setattr("vllm.model_executor.models.utils.id", reused_id, raising=False)
    assert len(experts_of(load(checkpoint.folder))) == 2
    (layer,) = experts_of(load(checkpoint.folder, stage=1, pipeline_parallel_size=2))
    expected = checkpoint.reference.model.layers[1].mlp.experts.down_proj_bias
    assert torch.equal(layer.down_proj_bias, expected.half())


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (None, "the checkpoint has nothing for this"),
        (lambda biases: biases[:7], "it should be [8, 288]"),
        (lambda biases: biases * 1e6, "beyond fp16"),
    ],
)
def test_damaged_biases_are_refused_by_name(change, words, tmp_path):
    checkpoint = gpt_oss_checkpoint(tmp_path, **ONE_LAYER)
    with checkpoint.editing_tensors() as tensors:
        biases = tensors.pop(name := f"{EXPERTS}.down_proj_bias")
        tensors |= {name: change(biases)} if change else {}
    refused(checkpoint.folder, "down_proj_bias: ", words)


def test_unequal_ranks_that_split_a_group(tmp_path):
    shape = {"moe_intermediate_size": 192, **ONE_LAYER}
    checkpoint = Checkpoint(tmp_path, "qwen3_moe", Compressed(group=64), **shape)
    layers = assert_ranks_add_up(checkpoint, checkpoint.folder, 4)
    assert [layer.down.prepared().k for layer in layers] == [32, 64, 32, 64]


def test_down_in_another_format_than_gate_and_up(tmp_path):
    special = {r".*experts\.\d+\.down_proj": FP8_CHANNEL}
    model = assert_exact(mixed_checkpoint(tmp_path, "qwen3_moe", NVFP4, special, **ONE_LAYER))
    both = {experts_check(floating.NVFP4), experts_check(floating.FP8)}
    assert both <= set(declared_checks([model]))
