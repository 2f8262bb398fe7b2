"""These tests import vLLM in this process, on the CPU platform."""

import os

import pytest
import torch

from vllm_sm70.cli.server import LOOPBACK

os.environ |= {**LOOPBACK, "VLLM_SM70_DEVICE": "cpu"}


@pytest.fixture(autouse=True)
def _default_dtype():
    """A load that fails leaves vLLM's fp16 as torch's default."""
    yield
    torch.set_default_dtype(torch.float32)
