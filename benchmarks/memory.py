"""`make bench-memory`: whether default flags fit a V100, and serve a long prompt there."""

from __future__ import annotations

import sys

import torch
from PIL import Image

from benchmarks.engine import GIB, Engine, prompt, running
from benchmarks.report import Report

IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
CASES = {16: (2, 32 << 10), 32: (1, 64 << 10)}
"""For a card of so many gigabytes: the ranks that share the 27B, and the prompt's length."""


def measure(engine: Engine, gigabytes: int) -> None:
    from vllm import SamplingParams

    (ranks, length), worker = CASES[gigabytes], engine.worker
    sampling = SamplingParams(max_tokens=8, ignore_eos=True)
    (answer,) = engine.llm.generate(prompt(length), sampling)
    sizes = {
        "weights": worker.model_runner.model_memory_usage,
        "activations": worker.peak_activation_memory,
        "outside torch": worker.non_torch_memory,
        "cache": worker.available_kv_cache_memory_bytes,
        "free afterwards": torch.cuda.mem_get_info()[0],
    }
    tokens = {
        "longest context": engine.llm.model_config.max_model_len,
        "prompt served": len(answer.prompt_token_ids),
        "tokens answered": len(answer.outputs[0].token_ids),
    }
    report = Report(f"memory-{gigabytes}", engine.subject)
    report.add(
        f"One of {ranks} ranks of the 27B in {gigabytes} GB, GiB and tokens",
        [{**{name: size / GIB for name, size in sizes.items()}, **tokens}],
    )
    photo = {"prompt": IMAGE, "multi_modal_data": {"image": Image.new("RGB", (4000, 3000))}}
    (answer,) = engine.llm.generate(photo, sampling)
    report.add("Then a photo of 12 megapixels", [{"prompt served": len(answer.prompt_token_ids)}])


if __name__ == "__main__":
    card = int(sys.argv[1])
    with running(card, CASES[card][0]) as started:
        measure(started, card)
