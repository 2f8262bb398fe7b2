"""Whichever process refuses, its one line ends what `vllm serve` prints."""

import subprocess
import sys

import pytest

from tests.support.checkpoints import Checkpoint
from tests.support.serving import SMALL
from tests.support.warm import WarmServer
from vllm_sm70.cli.server import Server

DOWN = "model.layers.1.mlp.down_proj"
MISSING = (
    f"{DOWN}: weight_zero_point is missing, but the config says asymmetric. "
    "Download the checkpoint again."
)


@pytest.fixture
def damaged(tmp_path):
    checkpoint = Checkpoint(tmp_path, "llama")
    with checkpoint.editing_tensors() as tensors:
        del tensors[f"{DOWN}.weight_zero_point"]
    return checkpoint.folder


def last_line(kind, folder, *flags, **environment):
    with kind(folder, [*SMALL, *flags], environment, folder.parent / "log") as server:
        assert server.process.wait(300) == 1
    return server.output().splitlines()[-1]


@pytest.mark.per_release
@pytest.mark.served
def test_from_one_stages_worker_under_the_real_command(damaged):
    flag, fork = "--pipeline-parallel-size=2", {"VLLM_WORKER_MULTIPROC_METHOD": "fork"}
    assert last_line(Server, damaged, flag, **fork) == MISSING


@pytest.mark.served
@pytest.mark.parametrize("flags", [[], ["--tensor-parallel-size=2"], ["--api-server-count=2"]])
def test_from_the_engine_or_all_workers(flags, damaged):
    assert last_line(WarmServer, damaged, *flags) == MISSING


@pytest.mark.served
def test_from_the_front_end_with_no_trace(damaged):
    with Checkpoint(damaged.parent / "quark", "llama").editing_config() as config:
        config["quantization_config"] = {"quant_method": "quark"}
    folder = damaged.parent / "quark" / "quantised"
    assert last_line(WarmServer, folder).startswith("quantization_config: the quantisation method")
    assert "Traceback" not in (folder.parent / "log").read_text()


@pytest.mark.served
def test_a_model_that_needs_triton_on_the_cpu(tmp_path):
    line = last_line(WarmServer, Checkpoint(tmp_path, "llama", head_dim=160).folder)
    assert line.startswith("VLLM_SM70_DEVICE=cpu: this model has heads of size 160")


@pytest.mark.gpu
def test_from_a_spawned_engine_on_a_gpu(gpu, damaged):
    assert last_line(Server, damaged, VLLM_SM70_DEVICE="ptx") == MISSING


def test_the_first_of_several_is_last_since_the_others_follow_from_it():
    script = """
import logging
from vllm_sm70.errors import Refusal
from vllm_sm70.plugin.engine.refusal_report import print_refusals_last, record_refusals
print_refusals_last()
record_refusals()
for rank, what in ((1, "it is late"), (0, "it ended"), (1, "it is late")):
    logging.error("", exc_info=Refusal(f"rank {rank}", what, "Look."))
raise RuntimeError("The engine died.")
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stderr.endswith("\n\nrank 0: it ended. Look.\nrank 1: it is late. Look.\n")
