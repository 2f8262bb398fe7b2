"""`make bench-step`: a whole decode step of one TP=2 rank of the 27B, and the kernels in it."""

from __future__ import annotations

import re
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from matplotlib.figure import Figure

from benchmarks.engine import Engine, prompt, running
from benchmarks.report import Report, Row

CONTEXT, STEPS = 1024, 20


@contextmanager
def decoding(engine: Engine, streams: int) -> Iterator[Callable[[], float]]:
    """Gives a function that runs some steps, and returns the microseconds of each."""
    from vllm import SamplingParams

    core = engine.llm.llm_engine
    sampling = SamplingParams(max_tokens=500, temperature=0, ignore_eos=True, detokenize=False)
    for stream in range(streams):
        core.add_request(f"{streams}-{stream}", prompt(CONTEXT), sampling)

    def run() -> float:
        torch.cuda.synchronize()
        started = time.perf_counter()
        tokens = sum(len(core.step()) for _ in range(STEPS))
        torch.cuda.synchronize()
        if tokens != STEPS * streams:
            raise SystemExit(f"{STEPS} steps of {streams} streams gave {tokens} tokens.")
        return 1e6 * (time.perf_counter() - started) / STEPS

    for _ in range(2 * STEPS):
        core.step()
    yield run
    core.abort_request([f"{streams}-{stream}" for stream in range(streams)])


def by_kernel(run: Callable[[], float]) -> list[Row]:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        run()
    times = defaultdict(list)
    for event in profile.events():
        if event.device_type.name == "CUDA":
            name = re.sub(r"void |at::native::|\(anonymous namespace\)::", "", event.name)
            times[name[:90]].append(event.time_range.elapsed_us())
    times["all"] = [each for own in times.values() for each in own]
    return [
        {"kernel": name, "launches": len(own) / STEPS, "µs": sum(own) / STEPS}
        for name, own in sorted(times.items(), key=lambda item: -sum(item[1]))
    ]


def chart(report: Report) -> None:
    figure = Figure(figsize=(9, 4.5), layout="constrained")
    axes, rows = figure.subplots(), report.tables["By kernel, 1 at once"][12:0:-1]
    labels = [f"{str(row['kernel'])[:44]} ({row['launches']:.0f})" for row in rows]
    axes.barh(range(len(rows)), [float(row["µs"] or 0) for row in rows], tick_label=labels)
    axes.set_xlabel("µs in a decode step of one stream, with launches in brackets")
    figure.suptitle(f"One TP=2 rank of the 27B: {report.subject}")
    figure.savefig(report.path.with_suffix(".png"), dpi=110)


def measure(engine: Engine) -> None:
    report, parameters = (
        Report("step", engine.subject),
        engine.worker.get_model().named_parameters(),
    )
    # A plain layer's weight stands under two names.
    read = {p.data_ptr(): p.nbytes for name, p in parameters if not re.search("visual|embed", name)}
    floor = sum(read.values()) / engine.ceilings.read_gb_s / 1e3
    steps = {}
    for streams in (1, 8):
        with decoding(engine, streams) as run:
            steps[streams] = statistics.median(run() for _ in range(7))
    report.add(
        f"A decode step from a context of {CONTEXT}, µs",
        [
            {
                "streams": streams,
                "step": step,
                "reading the weights": floor,
                "step / reading": step / floor,
                "step / one stream's": step / steps[1],
            }
            for streams, step in steps.items()
        ],
    )
    # Last, since launches stay slower once the profiler has run.
    for streams in steps:
        with decoding(engine, streams) as run:
            report.add(f"By kernel, {streams} at once", by_kernel(run))
    chart(report)


if __name__ == "__main__":
    with running(16, ranks=2) as started:
        measure(started)
