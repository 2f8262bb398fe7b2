"""Each family's edge cases and start-up checks, which launch all its kernels, under a sanitizer."""

import os
import subprocess
import sys
from importlib import import_module

import pytest

from vllm_sm70.ops.families import FAMILIES, KERNELS

PREFIXES = sorted({name.partition("_")[0] for name in KERNELS})
EDGES = {
    "gemm": ("gemm", "edge or slices or gated"),
    "attention": (
        "attention attention_kinds attention_rotate",
        "test_decode or test_prefill or window or cache_write or padding or narrow or sink"
        " or image or encoders or sections",
    ),
    "deltanet": ("deltanet", "not hard"),
    "experts": (
        "experts moe_block",
        "each_format or runs_on_both or top_16 or parallel or its_result",
    ),
    "router": ("router", "route_on_card and (edge or stride or padding or any_ or groups)"),
    "norm": ("norm", "float64"),
    # The sanitizers run one launch at a time, so no rank may wait for another.
    "allreduce": ("allreduce", "arrived"),
    "sampler": ("sampler", "reference or masked"),
    "lora": ("lora", "float64 or bias"),
}
"""Test files, and keywords that choose among their tests."""

WITHOUT_CUBLAS = {
    "gemm": "edge or expansion or (gated and Int4 and not 513)",
    "lora": "every_kernel or bias or (float64 and not 65)",
}
"""Given kernel names, racecheck dies in cuBLAS's fp16 GEMM. The one kernel of ours that these
keywords leave out has no shared memory."""


def selection(tool, family):
    checks = import_module(f"vllm_sm70.ops.{family}.check").all_checks()
    check = "tests/kernels/test_checks.py::test_every_kernel_runs_and_passes"
    tests = [f"{check}[gpu-{each.name}]" for each in checks]
    if family not in EDGES:
        return tests
    files, keywords = EDGES[family]
    keywords = f"every_kernel or ({keywords})"
    if tool == "racecheck":
        keywords = WITHOUT_CUBLAS.get(family, keywords)
    return [*tests, *(f"tests/kernels/test_{file}.py" for file in files.split()), "-k", keywords]


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_compute_sanitizer_finds_nothing(tool, family, gpu):
    # cuda-bindings asks the driver for functions that it may lack, which counts as an API error.
    sanitizer = [
        "compute-sanitizer",
        f"--tool={tool}",
        "--error-exitcode=9",
        "--report-api-errors=no",
        f"--kernel-name=regex=^({'|'.join(PREFIXES)})_",
    ]
    tests = ["-m", "pytest", "-q", "-m", "gpu", *selection(tool, family)]
    done = subprocess.run(
        [*sanitizer, sys.executable, *tests],
        # Without torch's pool, each tensor has its own bounds.
        env={**os.environ, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
        capture_output=True,
        text=True,
    )
    print(done.stdout[-200:])
    assert done.returncode == 0, done.stdout[:3000] + done.stdout[-3000:] + done.stderr[-1000:]
    assert "SUMMARY: 0 " in done.stdout
