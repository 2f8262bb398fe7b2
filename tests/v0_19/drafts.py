"""Our rejection sampler beside vLLM's, whose Triton kernels are interpreted. Prints JSON."""

import json
from dataclasses import fields, replace
from itertools import accumulate
from types import SimpleNamespace

import torch
from vllm.v1.sample.logits_processor import LogitsProcessors
from vllm.v1.sample.metadata import SamplingMetadata
from vllm.v1.sample.rejection_sampler import RejectionSampler
from vllm.v1.sample.sampler import Sampler
from vllm.v1.spec_decode.metadata import SpecDecodeMetadata

from vllm_sm70.plugin.compat.v0_19.sampler import take_samplers

ODDS = torch.tensor([0.05, 0.4, 0.1, 0.3, 0.15])


def stock_runner(mode="raw_logprobs"):
    config = SimpleNamespace(model_config=SimpleNamespace(logprobs_mode=mode))
    own = Sampler(mode)
    return SimpleNamespace(vllm_config=config, sampler=own, rejection_sampler=RejectionSampler(own))


def step(drafts, logits, ours=True, mode="raw_logprobs", **settings):
    """Each request has a row of `logits` for each of its drafts, and one more."""
    ends = list(accumulate(len(own) + 1 for own in drafts))
    metadata = replace(
        SpecDecodeMetadata.make_dummy(drafts, "cpu"),
        target_logits_indices=torch.tensor([i for i in range(ends[-1]) if i + 1 not in ends]).int(),
        bonus_logits_indices=torch.tensor(ends).int() - 1,
    )
    usual = dict.fromkeys(field.name for field in fields(SamplingMetadata)) | {
        "temperature": torch.ones(len(drafts)),
        "generators": {},
        "no_penalties": True,
        "logitsprocs": LogitsProcessors(),
    }
    runner, sampling = stock_runner(mode), SamplingMetadata(**usual | settings)
    if ours:
        take_samplers(runner)
    return runner.rejection_sampler(metadata, None, logits.clone(), sampling)


def beside_vllms(mode):
    """Top-k of 1 and greedy requests leave nothing to chance. The last allows only token 3."""
    logits = torch.randn(12, 50).half()
    best = logits.argmax(1).tolist()
    drafts = [best[:2], [], [best[4], best[5] ^ 1, best[6]], [best[8] ^ 1], [3]]
    forbidden = torch.zeros(5, 50, dtype=torch.bool)
    forbidden[4] = torch.arange(50) != 3
    settings = {
        "temperature": torch.tensor([0.7, 1, 0, 2, 1]),
        "top_k": torch.tensor([1, 1, 50, 1, 50]).int(),
        "allowed_token_ids_mask": forbidden,
        "max_num_logprobs": 2,
    }
    for ours in (True, False):
        output = step(drafts, logits, ours, mode, **settings)
        yield [output.sampled_token_ids.tolist(), output.logprobs_tensors.logprobs.tolist()]


def drafting_token_3(requests, **settings):
    logits = ODDS.log().repeat(3 * requests, 1)
    return step([[3, 3]] * requests, logits, **settings).sampled_token_ids.tolist()


def seeded(row):
    generators = {row: torch.Generator().manual_seed(7)}
    return [drafting_token_3(3, generators=generators)[row] for _ in range(12)]


if __name__ == "__main__":
    torch.manual_seed(0)
    modes = ("raw_logprobs", "raw_logits", "processed_logprobs")
    report = {
        "beside": {mode: list(beside_vllms(mode)) for mode in modes},
        "answers": drafting_token_3(600),
        "seeded": [seeded(0), seeded(2)],
        "no drafts": step([[]], ODDS.log()[None], top_k=torch.ones(1)).sampled_token_ids.tolist(),
    }
    print(json.dumps(report))
