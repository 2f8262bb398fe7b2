"""MTP drafts are on unasked only where they take nothing away."""

import json
import shlex
from pathlib import Path

import pytest
import torch
from vllm.config import SpeculativeConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.platforms import current_platform
from vllm.sampling_params import BeamSearchParams, SamplingParams

from random_models.configs import qwen_27b_config
from random_models.shards import write_config
from tests.plugin.ranks import configure
from vllm_sm70.checkpoints.files import Contents
from vllm_sm70.models.draft_schedule import speculative_config
from vllm_sm70.models.families import QWEN3_5
from vllm_sm70.plugin.engine.default_drafts import choose_drafts
from vllm_sm70.plugin.loading.loaders import SM70ModelLoader

SIZES = {"model.weights": 19_600 << 20, "mtp.weights": 810 << 20}
"""Of the 4-bit 27B with an fp16 MTP layer."""


@pytest.fixture
def choose(tmp_path, monkeypatch, in_this_process):
    write_config(tmp_path, qwen_27b_config())

    def choose(gib, ranks, sizes=SIZES, **flags):
        model = configure(tmp_path, max_model_len=flags.get("max_model_len")).model_config
        tensors = {n: torch.empty(s, dtype=torch.uint8, device="meta") for n, s in sizes.items()}
        monkeypatch.setattr(SM70ModelLoader, "find_files", lambda *_: (Path(), Contents(tensors)))
        monkeypatch.setattr(current_platform, "is_cuda", lambda: True)
        monkeypatch.setattr(current_platform, "get_device_total_memory", lambda: gib << 30)
        flags = {"max_num_seqs": 16 if gib == 16 else 64, **flags}
        arguments = EngineArgs(str(tmp_path), tensor_parallel_size=ranks, **flags)
        choose_drafts(arguments, model, QWEN3_5)
        return arguments.speculative_config

    return choose


@pytest.mark.parametrize(
    ("gib", "ranks", "flags"),
    [
        (32, 2, {}),
        (16, 4, {}),
        (32, 1, {"max_model_len": 65536, "max_num_seqs": 8}),
        (16, 2, {"max_model_len": 32768, "max_num_seqs": 4}),
    ],
)
def test_they_are_on_where_all_still_fits(gib, ranks, flags, choose, logged):
    chosen = choose(gib, ranks, **flags)
    assert chosen["method"] == "mtp" and chosen["num_speculative_tokens"] == 3
    line = logged.messages[-1]
    assert json.loads(shlex.split(line)[2].rstrip(":")) == json.loads(json.dumps(chosen))
    assert line.endswith("To turn drafts off: --speculative-config '{}'")


@pytest.mark.parametrize(
    ("gib", "ranks", "flags", "reason"),
    [
        (16, 2, {}, "tokens of context, in place of"),
        (32, 1, {}, "tokens of context, in place of"),
        (16, 2, {"max_model_len": 8192}, "streams, in place of"),
        (32, 2, {"kv_cache_memory_bytes": 1 << 30}, "tokens of context"),
        (32, 2, {"gpu_memory_utilization": 0.5}, "tokens of context"),
        (32, 2, {"num_gpu_blocks_override": 99}, "a fixed number of pages"),
        (32, 2, {"pipeline_parallel_size": 2}, "with this --pipeline-parallel-size"),
        (32, 2, {"enable_prompt_embeds": True}, "with this --enable-prompt-embeds"),
    ],
)
def test_elsewhere_the_log_has_the_flag_and_its_cost(gib, ranks, flags, reason, choose, logged):
    assert choose(gib, ranks, **flags) is None
    assert reason in logged.messages[-1] and "on: --speculative-config '{" in logged.messages[-1]


def test_they_stay_off_where_a_real_start_finds_no_room(choose):
    """With half of these on a rank, `make bench-memory` fits 39,936 tokens beside drafts."""
    sizes = {"model.weights": 20_070 << 20, "mtp.weights": 410 << 20}
    assert choose(16, 2, sizes, max_model_len=39_936 + 1, max_num_seqs=1) is None
    assert choose(16, 2, sizes, max_model_len=32_768, max_num_seqs=1)


def test_files_without_a_head_and_a_users_own_choice_are_left_alone(choose):
    own = {"method": "ngram", "num_speculative_tokens": 2}
    assert choose(32, 2, sizes={"model.weights": 1}) is None
    assert choose(32, 2, speculative_config={}) is None
    assert choose(32, 2, spec_method="ngram") is None
    assert choose(32, 2, speculative_config=own) == own


@pytest.mark.parametrize("streams", [1, 8, 9, 16, 64])
def test_drafts_shorten_as_the_batch_grows(streams):
    from vllm.v1.spec_decode.dynamic.utils import build_dynamic_sd_schedule_lookup

    tiers = speculative_config(3, streams)["num_speculative_tokens_per_batch_size"]
    by_streams = build_dynamic_sd_schedule_lookup(tiers, streams, 3)[1:]
    assert by_streams == ([3] * 8 + [1] * 8 + [0] * 48)[:streams]


def test_a_beam_search_over_allowed_tokens_works_beside_drafts(tmp_path, in_this_process):
    write_config(tmp_path, qwen_27b_config())
    config, sampling = configure(tmp_path), SamplingParams()
    config.speculative_config = object.__new__(SpeculativeConfig)
    beam = BeamSearchParams(beam_width=2, max_tokens=1, allowed_token_ids=[3, 4])
    with pytest.raises(ValueError, match="speculative"):
        type(beam).configure_logprobs.__wrapped__(beam, sampling, config)
    beam.configure_logprobs(sampling, config)
    assert sampling.logprob_token_ids == [3, 4]
