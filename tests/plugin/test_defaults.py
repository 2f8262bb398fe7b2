"""What the plugin chooses, and that a user's own flag wins."""

import pytest
import transformers
from vllm.platforms import current_platform

from random_models.configs import qwen_27b_config
from random_models.shards import write_config
from tests.plugin.ranks import configure
from tests.support.checkpoints import Checkpoint
from tests.support.float_writers import NVFP4, Fp8
from tests.support.writers import Awq, Compressed, Gptq

pytestmark = pytest.mark.per_release


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("27b")
    write_config(folder, qwen_27b_config())
    return folder


def choices(config):
    return (
        config.model_config.original_max_model_len,
        config.scheduler_config.max_num_seqs,
        config.scheduler_config.max_num_batched_tokens,
        config.cache_config.enable_prefix_caching,
        config.model_config.multimodal_config.mm_processor_kwargs,
    )


@pytest.mark.parametrize(
    ("gib", "tp", "requests", "pixels"),
    [(32, 2, 64, 4), (16, 2, 16, 2), (16, 4, 16, 2), (32, 1, 64, 4)],
)
def test_defaults_follow_the_card(model, gib, tp, requests, pixels, monkeypatch):
    monkeypatch.setattr(current_platform, "get_device_total_memory", lambda: gib << 30)
    size = {"size": {"shortest_edge": 1 << 16, "longest_edge": pixels << 20}}
    assert choices(configure(model, tp)) == (-1, requests, 4096, True, size)


def test_the_users_flags_win(model):
    flags = {
        "max_model_len": 999,
        "max_num_seqs": 3,
        "max_num_batched_tokens": 8192,
        "enable_prefix_caching": False,
    }
    config = configure(model, mm_processor_kwargs={"max_pixels": 9999}, **flags)
    assert choices(config) == (999, 3, 8192, False, {"max_pixels": 9999})


def test_a_familys_optional_flags_are_logged(model, logged):
    configure(model)
    flags = "--reasoning-parser qwen3 --enable-auto-tool-choice --tool-call-parser qwen3_coder"
    assert flags in logged.text
    assert """To turn them on: --speculative-config '{"method": "mtp", """ in logged.text


def test_an_empty_speculative_config_means_no_drafts(model, logged):
    assert configure(model, speculative_config={}).speculative_config is None
    assert "drafts" not in logged.text


@pytest.mark.parametrize(
    ("writer", "flag", "value"),
    [
        (Awq(), "quantization", "awq_marlin"),
        (Awq(), "quantization", "moe_wna16"),
        (Gptq(), "quantization", "gptq_marlin"),
        (Gptq(), "quantization", "moe_wna16"),
        (Compressed(), "attention_backend", "FLASH_ATTN_V100"),
        (Compressed(), "attention_backend", "FLASHINFER"),
        (Compressed(), "mm_encoder_attn_backend", "FLASH_ATTN"),
        (Compressed(), "moe_backend", "marlin"),
    ],
)
def test_a_flag_that_only_names_a_kernel_is_passed_over(writer, flag, value, tmp_path, logged):
    config = configure(Checkpoint(tmp_path, "llama", writer).folder, **{flag: value})
    assert config.model_config.quantization == writer.config([])["quant_method"]
    assert config.attention_config.backend is None and config.kernel_config.moe_backend == "auto"
    assert f"Ignoring --{flag.replace('_', '-')} {value}" in logged.text


def test_the_compile_cache_is_keyed_by_our_code(model):
    assert configure(model).additional_config["vllm_sm70"].startswith("0.1.0+")


def test_a_model_whose_config_names_no_length_gets_vllms_own(tmp_path):
    transformers.BloomConfig(architectures=["BloomForCausalLM"]).save_pretrained(tmp_path)
    assert configure(tmp_path).model_config.max_model_len == 2048


@pytest.mark.parametrize("writer", [NVFP4, Fp8()], ids=["nvfp4", "fp8 in blocks"])
def test_no_compiler_pass_looks_for_quantised_activations(writer, tmp_path):
    passes = configure(Checkpoint(tmp_path, "llama", writer).folder).compilation_config.pass_config
    assert (passes.fuse_act_quant, passes.fuse_norm_quant) == (False, False)
