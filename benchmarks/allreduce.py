"""`make bench-allreduce`: the kernel's own cost on one card, and real links where there are any."""

from __future__ import annotations

import statistics
from collections import deque
from collections.abc import Callable, Iterator

import torch

from benchmarks.report import Report, Row
from benchmarks.streams import StreamRanks
from vllm_sm70.ops.allreduce.op import Exchange
from vllm_sm70.ops.allreduce.reference import sum_in_rank_order
from vllm_sm70.ops.allreduce.tiles import RANKS
from vllm_sm70.ops.norm.calls import Norm
from vllm_sm70.ops.norm.op import normalise_on_card
from vllm_sm70.ranks.probe import CHANNELS, TOKENS, choose

DEVICE = torch.device("cuda:0")
SUMS, HEAD_START_CLOCKS = 256, 4_000_000

Step = Callable[[int, Exchange], torch.Tensor]


def _microseconds(ranks: int, step: Step, expected: torch.Tensor) -> float:
    """Of one step, from the median of seven replays."""
    cards, times = StreamRanks(ranks, DEVICE), []
    results = cards.capture(lambda *own: deque((step(*own) for _ in range(SUMS)), maxlen=1)[0])
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for _ in range(7):
        # The host queues every rank's graph meanwhile.
        torch.cuda._sleep(HEAD_START_CLOCKS)
        start.record()
        cards.replay()
        end.record()
        if cards.have_failed() or not all(result.equal(expected) for result in results):
            raise SystemExit(f"A sum over {ranks} ranks is wrong, so nothing was timed.")
        times.append(start.elapsed_time(end))
    return float(1e3 * statistics.median(times) / SUMS)


def _without_a_link(ranks: int, tokens: int) -> Row:
    parts = torch.randn(ranks, tokens, CHANNELS, device=DEVICE).half()
    residual, whole = torch.randn_like(parts[0], dtype=torch.float32), sum_in_rank_order(parts)
    norm = residual, torch.randn_like(parts[0, 0]), 1e-6
    normalise_on_card(Norm(parts[0], *norm))
    steps: dict[str, tuple[Step, torch.Tensor]] = {
        "sum and norm": (
            lambda i, own: own.sum_and_normalise(Norm(parts[i], *norm))[1],
            residual + whole,
        ),
        "sum alone": (lambda i, own: own.sum(parts[i]), whole.half()),
        "norm alone": (lambda *_: normalise_on_card(Norm(parts[0], *norm))[1], residual + parts[0]),
    }
    times = {name: _microseconds(ranks, *step) for name, step in steps.items()}
    return {"ranks": ranks, "tokens": tokens, **times}


def _over_links(ranks: int) -> Iterator[Row]:
    choice = choose(ranks, ranks)
    if choice.timings is None:
        yield {"not timed": choice.finding}
        return
    for tokens, ours, nccl in zip(TOKENS, choice.timings.ours, choice.timings.nccl, strict=True):
        yield {"tokens": tokens, "ours": ours, "NCCL": nccl}


if __name__ == "__main__":
    report = Report("allreduce", f"tokens of {CHANNELS} on {torch.cuda.get_device_name(DEVICE)}")
    rows = (_without_a_link(ranks, tokens) for ranks in RANKS for tokens in (1, 8))
    report.add("Ranks as streams of one card, µs", rows)
    for ranks in RANKS:
        if ranks <= torch.cuda.device_count():
            report.add(f"Between {ranks} cards, µs", _over_links(ranks))
