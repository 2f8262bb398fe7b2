"""A run of the GPU tests must never pass by skipping them."""

import os
import subprocess
import sys

from build_support.extra import ROOT


def test_gpu_tests_fail_where_there_is_no_gpu():
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "tests/kernels/test_primitives.py"],
        cwd=ROOT,
        env={**os.environ, "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1 and "This test needs a GPU" in done.stdout
    assert "passed" not in done.stdout and "skipped" not in done.stdout
