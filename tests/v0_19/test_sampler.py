"""vLLM's own sampler, with its draws on our kernels."""

import pytest
import torch
from vllm.v1.worker.gpu_worker import Worker

from tests.v0_19.drafts import ODDS, stock_runner
from vllm_sm70.ops.sampler import draw
from vllm_sm70.ops.sampler.op import pick_on_card
from vllm_sm70.plugin.compat.v0_19.gpu_worker import GpuWorkerBase
from vllm_sm70.plugin.compat.v0_19.sampler import SM70RejectionSampler, SM70TopKTopP


@pytest.fixture
def loaded(monkeypatch):
    """Gives a runner back as our worker leaves it."""
    monkeypatch.setattr(Worker, "load_model", lambda _: None)

    def load(runner):
        worker = GpuWorkerBase.__new__(GpuWorkerBase)
        worker.model_runner = runner
        worker.load_model()
        return runner

    return load


@pytest.fixture
def sample(loaded, device, monkeypatch):
    monkeypatch.setattr(draw, "pick", pick_on_card)

    def run(rows, generators=None, k=None, p=None, mode="raw_logprobs"):
        limits = (None if x is None else torch.full((rows,), x, device=device) for x in (k, p))
        logits, own = ODDS.log().repeat(rows, 1).to(device), generators or {}
        return loaded(stock_runner(mode)).sampler.topk_topp_sampler(logits, own, *limits)

    return run


def test_the_worker_replaces_the_samplers_that_its_runner_has_already_built(loaded):
    runner = loaded(stock_runner())
    assert type(runner.rejection_sampler) is SM70RejectionSampler
    assert runner.rejection_sampler.sampler is runner.sampler
    assert type(runner.sampler.topk_topp_sampler) is SM70TopKTopP
    del runner.rejection_sampler  # Without drafts.
    assert not hasattr(loaded(runner), "rejection_sampler")


def test_vllms_other_runner_keeps_its_samplers(loaded, monkeypatch):
    monkeypatch.setenv("VLLM_USE_V2_MODEL_RUNNER", "1")
    assert type(loaded(stock_runner()).rejection_sampler) is not SM70RejectionSampler


@pytest.mark.parametrize(
    ("k", "p", "kept"),
    [(None, None, [0, 1, 2, 3, 4]), (3, None, [1, 3, 4]), (None, 0.6, [1, 3]), (2, 0.5, [1])],
)
def test_the_draws_follow_the_filtered_distribution(k, p, kept, sample):
    counts = sample(400, k=k, p=p)[0].cpu().bincount(minlength=len(ODDS))
    wanted = 400 * ODDS[kept] / ODDS[kept].sum()
    assert counts[kept].sum() == 400
    # Chi-squared with four degrees of freedom passes 18.5 once in a thousand.
    assert ((counts[kept] - wanted) ** 2 / wanted).sum() < 18.5


def test_a_seed_repeats_in_any_row_and_moves_on(sample, device):
    def answer(row):
        generators = {row: torch.Generator(device).manual_seed(7)}
        return [int(sample(3, generators)[0][row]) for _ in range(16)]

    assert answer(0) == answer(2)
    assert len(set(answer(1))) > 1


def test_processed_logprobs_stay_vllms(sample):
    _, logprobs = sample(1, k=2, mode="processed_logprobs")
    torch.testing.assert_close(logprobs[0].exp().cpu(), torch.tensor([0, 4, 0, 3, 0]) / 7)


def test_each_row_of_drafts_has_its_requests_settings_and_its_own_noise(device, monkeypatch):
    monkeypatch.setattr(draw, "pick", pick_on_card)
    ends, top_k = torch.tensor([[30, 30, 60, 90], [2, 5, 5, 5]], dtype=torch.int32, device=device)
    temperature = torch.tensor([1, 1, 0, 9.0], device=device)
    logits = ODDS.log().repeat(90, 1).to(device)
    tokens = draw.draw_by_request(logits, ends, temperature, {}, top_k, None)
    assert [set(own.tolist()) for own in tokens.split(30)] == [{1, 3}, {1}, {0, 1, 2, 3, 4}]


@pytest.mark.gpu
def test_a_draw_moves_a_generator_as_far_as_the_runner_rewinds_it_within_a_prompt(gpu):
    generator = torch.Generator(gpu).manual_seed(7)
    draw.draw(ODDS.log().repeat(3, 1).to(gpu), {1: generator}, None, None)
    assert generator.get_offset() == 4
