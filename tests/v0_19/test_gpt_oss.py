"""This release's server downloads harmony's vocabulary for gpt-oss, so the test uses `LLM`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.requests.tiny import closing_engine
from tests.support.gpt_oss import gpt_oss_checkpoint
from tests.support.serving import ROOT, distance, prompt
from tests.support.warm import run_warm

PROMPTS = [prompt(length) for length in (3, 23, 177)]


def generate(folder, answers):
    from vllm import LLM, SamplingParams

    small = {"kv_cache_memory_bytes": 64 << 20, "max_model_len": 256, "max_num_seqs": 4}
    llm = LLM(str(folder), skip_tokenizer_init=True, gpu_memory_utilization=0.04, **small)
    greedy = SamplingParams(temperature=0, logprobs=0, ignore_eos=True, max_tokens=12)
    with closing_engine(llm):
        results = llm.generate([{"prompt_token_ids": tokens} for tokens in PROMPTS], greedy)
    choices = []
    for (output,) in (result.outputs for result in results):
        steps = zip(output.token_ids, output.logprobs, strict=True)
        logprobs = {"token_logprobs": [step[token].logprob for token, step in steps]}
        choices.append({"token_ids": list(output.token_ids), "logprobs": logprobs})
    answers.write_text(json.dumps(choices))


@pytest.mark.parametrize(
    "switch",
    [pytest.param("cpu", marks=pytest.mark.served), pytest.param("ptx", marks=pytest.mark.gpu)],
)
def test_it_matches_transformers(switch, tmp_path):
    checkpoint, answers = gpt_oss_checkpoint(tmp_path), tmp_path / "answers.json"
    if switch == "cpu":
        run_warm(generate, checkpoint.folder, answers, log=tmp_path / "log")
    else:
        command = [sys.executable, "-m", __name__, checkpoint.folder, answers]
        # This module's imports touch CUDA before vLLM does, so its process cannot fork an engine.
        settings = {"VLLM_SM70_DEVICE": switch, "VLLM_WORKER_MULTIPROC_METHOD": "spawn"}
        subprocess.run(command, env=os.environ | settings, cwd=ROOT, check=True)
    for tokens, choice in zip(PROMPTS, json.loads(answers.read_text()), strict=True):
        assert distance(checkpoint, tokens, {"choices": [choice]}) < 0.05


if __name__ == "__main__":
    generate(*map(Path, sys.argv[1:]))
