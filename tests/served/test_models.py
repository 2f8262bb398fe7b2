"""`vllm serve` against transformers on the dequantised weights, over HTTP."""

import json
import re

import pytest
import torch

from random_models.configs import MROPE
from tests.support.checkpoints import Checkpoint
from tests.support.serving import TOLERANCE, post, serve, worst_distance
from tests.support.writers import Awq, Compressed, Gptq

TEXT_ONLY = "--language-model-only"
SPLIT_WORDS = {".*in_proj_[ab]": Compressed()}
"""At TP=2 a rank has three rows of these, in the middle of a word of zero points."""

CASES = {
    "hybrid-tp2": ("hybrid", Compressed(), SPLIT_WORDS, 2, [TEXT_ONLY]),
    "qwen3-8-bit": (
        "qwen3",
        Compressed(8, 128, True),
        {"lm_head": Compressed(8, 128, True)},
        1,
        [],
    ),
    "granite": ("granite", Compressed(), {}, 1, []),
    "phi3": ("phi3", Compressed(), {}, 1, []),
    "mistral-awq": ("mistral", Awq(), {}, 1, []),
    "llama-gptq-tp2": ("llama", Gptq(desc_act=True), {}, 2, []),
    "text-only-hybrid": ("text_hybrid", Compressed(), {}, 1, []),
    "qwen3-next": ("qwen3_next", Gptq(group=64), {r".*layers\.1\.mlp": None}, 1, []),
    "qwen3-moe-tp2": ("qwen3_moe", Awq(), {}, 2, []),
    "qwen3-moe-experts-split": ("qwen3_moe", Compressed(8), {}, 2, ["--enable-expert-parallel"]),
    "hybrid-moe-tp2": ("hybrid_moe", Compressed(), {}, 2, [TEXT_ONLY]),
    "hybrid-moe-experts-split": (
        "hybrid_moe",
        Compressed(),
        {r".*shared_expert\.": None},
        2,
        [TEXT_ONLY, "--enable-expert-parallel"],
    ),
}
ON_EACH_RELEASE = ("text-only-hybrid", "hybrid-moe-tp2", "llama-gptq-tp2")


@pytest.mark.parametrize(
    "case",
    [pytest.param(c, marks=[pytest.mark.per_release] * (c in ON_EACH_RELEASE)) for c in CASES],
)
def test_logprobs_match_transformers(case, switch, tmp_path):
    family, writer, special, tp, flags = CASES[case]
    checkpoint = Checkpoint(tmp_path, family, writer, special)
    with serve(checkpoint.folder, switch, *flags, tp=tp) as server:
        # At a near tie a router in fp16 picks another last expert than one in fp32.
        assert worst_distance(server, checkpoint) < (
            0.05 if "moe" in case or "next" in case else TOLERANCE
        )
        assert "slower Triton kernel" not in server.output()
        assert not re.search(r"expanded to fp16|Attempted to load|Traceback|ERROR", server.output())


def test_unquantised_experts_also_after_a_reload(switch, tmp_path):
    checkpoint = Checkpoint(tmp_path, "qwen3_moe")
    with serve(checkpoint.plain, switch) as server:
        assert worst_distance(server, checkpoint) < 0.05
        assert "slower Triton kernel" not in server.output()
        post(server, "/collective_rpc", method="reload_weights")
        assert worst_distance(server, checkpoint, lengths=(3, 30)) < 0.05


@pytest.mark.served
def test_a_hybrid_with_yarn(tmp_path):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
    checkpoint = Checkpoint(tmp_path, "hybrid")
    checkpoint.config.text_config.rope_parameters = MROPE | yarn
    override = json.dumps({"text_config": {"rope_parameters": MROPE | yarn}})
    with serve(checkpoint.folder, "cpu", TEXT_ONLY, f"--hf-overrides={override}") as server:
        assert worst_distance(server, checkpoint) < TOLERANCE


@pytest.mark.served
def test_qwen3_in_pipeline_stages(tmp_path):
    checkpoint = Checkpoint(tmp_path, "qwen3")
    with serve(checkpoint.folder, "cpu", pp=2) as server:
        assert worst_distance(server, checkpoint) < TOLERANCE


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["qwen3", "hybrid"])
def test_pipeline_stages_on_a_gpu(family, gpu, tmp_path):
    both_kinds = {"num_hidden_layers": 4, "layer_types": ["linear_attention", "full_attention"] * 2}
    checkpoint = Checkpoint(tmp_path, family, **both_kinds if family == "hybrid" else {})
    with serve(checkpoint.folder, "ptx", pp=2) as server:
        assert worst_distance(server, checkpoint) < TOLERANCE


@pytest.mark.served
def test_zero_points_off_by_one_are_noticed(tmp_path):
    checkpoint = Checkpoint(tmp_path, "granite")
    with checkpoint.editing_tensors() as tensors:
        tensors["model.layers.1.mlp.up_proj.weight_zero_point"] += 0x11111111
    with serve(checkpoint.folder, "cpu") as server:
        assert worst_distance(server, checkpoint) > 2 * TOLERANCE


@pytest.mark.parametrize("dtype", ["fp8", "fp8_e5m2"])
def test_8_bit_cache_with_the_checkpoints_scales(dtype, switch, tmp_path):
    checkpoint = Checkpoint(tmp_path, "granite")
    checkpoint.use_8_bit_cache(torch.float8_e4m3fn if dtype == "fp8" else torch.float8_e5m2)
    with serve(checkpoint.folder, switch, f"--kv-cache-dtype={dtype}") as server:
        # Near the middle between two 8-bit values, fp16 and fp32 round a key differently.
        assert worst_distance(server, checkpoint) < 0.05


@pytest.mark.gpu
def test_a_warm_compile_cache(gpu, tmp_path):
    checkpoint = Checkpoint(tmp_path, "qwen3")
    for warm in (False, True):
        with serve(checkpoint.folder, "ptx") as server:
            assert worst_distance(server, checkpoint) < TOLERANCE
            assert ("Directly load" in server.output()) == warm


@pytest.mark.gpu
def test_other_head_sizes_run_on_triton(gpu, tmp_path):
    checkpoint = Checkpoint(tmp_path, "qwen3", head_dim=160)
    with serve(checkpoint.folder, "ptx") as server:
        assert worst_distance(server, checkpoint) < TOLERANCE
        assert server.output().count("Triton kernel: the model has heads of size 160") == 1
