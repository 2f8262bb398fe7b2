"""Drafts of sampled requests are checked by our draws, with vLLM's results."""

import pytest
import torch

from tests.v0_19.drafts import ODDS

pytestmark = pytest.mark.xdist_group("drafts")


@pytest.fixture(scope="module")
def report(stub_machine):
    # Only with no card visible does vLLM take the real Triton though it finds no driver.
    settings = {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": "", "TORCHDYNAMO_DISABLE": "1"}
    return stub_machine("-m", "tests.v0_19.drafts", VLLM_SM70_DEVICE="cpu", **settings)


def test_tokens_and_logprobs_are_vllms_where_nothing_is_left_to_chance(report):
    for ours, theirs in report["beside"].values():
        assert ours == theirs
        assert [sum(token >= 0 for token in tokens) for tokens in ours[0]] == [3, 1, 2, 1, 2]
    assert report["no drafts"] == [[1]]


@pytest.mark.parametrize("position", [0, 1, 2])
def test_each_token_is_a_plain_sample_and_follows_only_accepted_drafts(position, report):
    tokens = torch.tensor(report["answers"])
    reached = (tokens[:, :position] == 3).all(1)
    assert ((tokens[:, position] >= 0) == reached).all()
    counts, wanted = tokens[reached, position].bincount(minlength=5), reached.sum() * ODDS
    # Chi-squared with four degrees of freedom passes 18.5 once in a thousand.
    assert ((counts - wanted) ** 2 / wanted).sum() < 18.5


def test_a_seed_repeats_in_any_row_and_moves_on(report):
    first, last = report["seeded"]
    assert first == last and len({tuple(tokens) for tokens in first}) > 2
