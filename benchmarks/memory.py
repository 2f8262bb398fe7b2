"""`make bench-memory`: whether default flags fit a V100, under the loads that need the most."""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from typing import Any

import torch
from PIL import Image

from benchmarks.engine import GIB, V100_GIB, Engine, prompt, running
from benchmarks.report import Report, Row
from random_models.configs import qwen_27b_config

IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
ANSWER_TOKENS = 64
LONG_PROMPT = {16: 32 << 10, 32: 64 << 10}
"""The tokens that a card of so many gigabytes must take."""


def at_the_start(engine: Engine) -> Row:
    worker = engine.worker
    # vLLM 0.35 reserves addresses for a first guess, and maps the memory once it has warmed up.
    mapped = getattr(worker.model_runner, "extensible_kv_cache", None)
    cache = worker.available_kv_cache_memory_bytes if mapped is None else mapped.physical_bytes
    return {
        "weights": worker.model_runner.model_memory_usage / GIB,
        "activations": worker.peak_activation_memory / GIB,
        "cache": cache / GIB,
        "free": torch.cuda.mem_get_info()[0] / GIB,
        "longest context": engine.llm.model_config.max_model_len,
    }


def under_load(engine: Engine, length: int) -> Iterator[Row]:
    from vllm import SamplingParams

    llm = engine.llm
    photo = {"prompt": IMAGE, "multi_modal_data": {"image": Image.new("RGB", (4000, 3000))}}
    batch = [prompt(300) for _ in range(engine.worker.scheduler_config.max_num_seqs)]
    sampled = {"top_k": 20, "top_p": 0.9, "presence_penalty": 1.5, "logprobs": 5}
    loads: dict[str, tuple[list[Any], dict[str, Any]]] = {
        "a long prompt": ([prompt(length)], {}),
        "a photo of 12 megapixels": ([photo], {}),
        "a full batch, sampled with a penalty and logprobs": (batch, sampled),
        "a prompt's logprobs": ([prompt(8192)], {"prompt_logprobs": 1}),
        "the longest context": ([prompt(llm.model_config.max_model_len - ANSWER_TOKENS)], {}),
    }
    for load, (prompts, options) in loads.items():
        torch.cuda.reset_peak_memory_stats()
        sampling = SamplingParams(
            max_tokens=ANSWER_TOKENS, ignore_eos=True, detokenize=False, **options
        )
        answers = llm.generate(prompts, sampling, use_tqdm=False)
        if any(len(answer.outputs[0].token_ids) != ANSWER_TOKENS for answer in answers):
            raise SystemExit(f"The answer to {load} was cut short.")
        unused = torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved()
        yield {
            "load": load,
            "requests": len(answers),
            "prompt tokens": len(answers[0].prompt_token_ids),
            "spare at the peak": (unused - torch.cuda.max_memory_allocated()) / GIB,
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=int, choices=V100_GIB, required=True)
    parser.add_argument("--ranks", type=int, choices=(1, 2, 4), required=True)
    parser.add_argument("--drafts", type=int, default=0, help="MTP's draft tokens")
    case = parser.parse_args()
    mtp = {"method": "mtp", "num_speculative_tokens": case.drafts} if case.drafts else {}
    with running(qwen_27b_config(case.ranks), case.gigabytes, speculative_config=mtp) as engine:
        name = f"memory-{case.ranks}x{case.gigabytes}" + (f"-mtp{case.drafts}" * bool(case.drafts))
        report = Report(name, engine.subject)
        report.add("One rank of the 27B at the start, GiB and tokens", [at_the_start(engine)])
        report.add("Under load, GiB", under_load(engine, LONG_PROMPT[case.gigabytes]))


if __name__ == "__main__":
    main()
