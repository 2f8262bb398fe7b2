"""`vllm-sm70 doctor` as a command, on the stub driver and on a real card."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.checkpoints import Checkpoint
from vllm_sm70.cli.bench.machine import read_doctor
from vllm_sm70.install import repair_command
from vllm_sm70.ops.families import KERNELS

DOCTOR = "-c", "from vllm_sm70.cli import app; app()", "doctor"


def fixes(report):
    return {finding["subject"]: finding["cure"] for finding in report["findings"]}


def test_the_wheels_pass_and_cards_that_run_nothing_fail(stub_machine, tmp_path):
    printed = stub_machine(*DOCTOR, "--json", "--tensor-parallel-size=2", fails=True)
    found = fixes(json.loads(printed))
    assert [subject for subject in found if found[subject]] == [
        *("links", "kernels on card 0", "kernels on card 1")
    ]
    assert {"driver", "torch", "vLLM", "NCCL", "cards"} <= set(found)
    assert "NVLink joins 1 of 1" in printed and "could not be tried" in printed
    (tmp_path / "doctor.json").write_text(printed)
    machine = read_doctor(tmp_path / "doctor.json")
    assert len(machine.cards) == 2 and machine.versions["driver"] == "570.1"


def test_a_broken_torch_and_a_bad_setting_still_give_json(stub_machine, tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('undefined symbol: ncclCommResume')")
    faults = {"PYTHONPATH": str(tmp_path), "VLLM_SM70_DEVICE": "gpu"}
    report = json.loads(stub_machine(*DOCTOR, "--json", tmp_path, cards="", fails=True, **faults))
    found = fixes(report)
    assert found["torch"] == repair_command("torch") and found["settings"].startswith("unset")
    assert not report["ok"] and not report["model"]["loads"]


@pytest.mark.parametrize(("setting", "advised"), [("", True), ("ptx", True), ("cpu", False)])
def test_the_switch_is_advised_only_if_it_would_change(setting, advised, stub_machine, tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('not needed here')")
    settings = {"PYTHONPATH": str(tmp_path), "VLLM_SM70_DEVICE": setting}
    report = json.loads(stub_machine(*DOCTOR, "--json", cards="", fails=True, **settings))
    assert ("export VLLM_SM70_DEVICE=cpu" in fixes(report)["cards"]) == advised


def test_a_cuda_that_does_not_start_is_named_once_with_what_helps(stub_machine, tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('not needed here')")
    faults = {"CUDA_VISIBLE_DEVICES": "0,1", "STUB_INIT_STATUS": "999", "PYTHONPATH": str(tmp_path)}
    report = json.loads(stub_machine(*DOCTOR, "--json", fails=True, **faults))
    assert "nvidia_uvm" in fixes(report)["CUDA"] and "cards" not in fixes(report)
    assert report["versions"]["driver"] == "570.1"
    found = [each["found"] for each in report["findings"] if each["subject"] == "CUDA"]
    assert found == ["cuInit failed with CUDA_ERROR_UNKNOWN (999)"]


@pytest.mark.served
def test_a_model_is_checked_without_a_gpu(stub_machine, tmp_path):
    folder = Checkpoint(tmp_path / "a model", "hybrid").folder
    printed = stub_machine(*DOCTOR, folder, "--gpu-memory=16", cards="", fails=True)
    assert "FAIL cards: none" in printed and "ok   model: loads, compressed-tensors" in printed
    assert "on a card of 16 GiB, and a context of about 4096 tokens" in printed


@pytest.mark.gpu
def test_every_kernel_is_checked_on_the_card(gpu):
    done = subprocess.run(
        [sys.executable, *DOCTOR, "--json"],
        env={**os.environ, "VLLM_SM70_DEVICE": "ptx"},
        cwd=Path(__file__).parents[2],
        stdout=subprocess.PIPE,
    )
    found = [each for each in json.loads(done.stdout)["findings"] if "kernels" in each["subject"]]
    assert {each["found"] for each in found} == {f"all {len(KERNELS)} gave right answers"}
