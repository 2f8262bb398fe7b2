"""These tests import vLLM in this process, on the CPU platform."""

import os

from vllm_sm70.cli.server import LOOPBACK

os.environ |= {**LOOPBACK, "VLLM_SM70_DEVICE": "cpu"}
