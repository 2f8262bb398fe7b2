"""What a user really starts: the stock wheel with the switch unset, on a stub driver."""

import json

import pytest
import torch
from safetensors.torch import save_file

from random_models.configs import qwen_27b_config
from random_models.shards import write_config
from vllm_sm70.cli.bench.client import WITHOUT_CARDS
from vllm_sm70.plugin.compat.releases import installed

MODE = "from vllm_sm70 import platform; import json; print(json.dumps(platform()))"
ACTIVE = "from vllm_sm70.machine.mode import *; print(int(bool(current_mode())))"
INDICES = "from vllm_sm70.machine.cards import *; print([gpu.index for gpu in visible_gpus()])"
UUID = "GPU-0{}000000-0000-0000-0000-000000000000"

# The 27B's page in tokens, and what a rank has imported of compiled code.
BY_RELEASE = {
    "0.19.1": (784, True, ["flashinfer.comm", "cutlass"]),
    "0.35.0": (832, False, []),
}


@pytest.mark.per_release
def test_the_headline_command_builds_both_ranks_on_our_kernels(stub_machine, tmp_path):
    write_config(tmp_path, qwen_27b_config())
    save_file({"mtp.norm.weight": torch.zeros(1)}, tmp_path / "model.safetensors")
    report = stub_machine(
        "-m", "tests.user_stack.headline", tmp_path, "--tensor-parallel-size", "2"
    )
    page, loads_libraries, imported = BY_RELEASE[installed()]
    assert report["platform"] == "VoltaPlatform"
    assert ("_C.abi3.so" in report["compiled"]) == bool(report["compiled"]) == loads_libraries
    assert report["dtype"] == "torch.float16" and report["page"] == page
    assert not report["cuda_started"] and not report["custom_all_reduce"]
    assert report["fits_context"] and report["prefix_caching"]
    assert max(report["graphs"]) >= max(report["requests"], 256)
    assert report["drafts"] == (0 if installed() == "0.19.1" else 3)
    assert report["imported"] == imported
    assert len(report["ranks"]) == 2
    for rank in report["ranks"]:
        assert rank["quantised"] == {
            **{"gate_up_proj": 64, "down_proj": 64, "in_proj_qkvz": 48, "out_proj": 48},
            **{"qkv_proj": 16, "o_proj": 16},
        }
        assert rank["classes"]["SM70GatedAttentionImpl"] == 16
        assert rank["classes"]["SM70GatedDeltaNet"] == 48
        assert "SiluAndMul" not in rank["classes"] and rank["head"] == "SM70Fp16Head"
        assert 9 < rank["gib"] < 10


@pytest.mark.parametrize(
    ("cards", "visible", "indices", "active"),
    [
        ("677", None, [1, 2, 0], True),  # A display card is NVML's first, and CUDA's last.
        ("677", "1,0", [2, 1], True),
        ("677", "2", [0], False),
        ("877", f"{UUID.format(2)},{UUID.format(1)}", [2, 1], True),
        ("778", None, [2, 0, 1], False),
        ("77", "", [], False),
    ],
)
def test_the_cards_that_the_ranks_use_decide(stub_machine, cards, visible, indices, active):
    settings = {"cards": cards} | ({} if visible is None else {"CUDA_VISIBLE_DEVICES": visible})
    assert stub_machine("-c", INDICES, **settings) == indices
    assert stub_machine("-c", ACTIVE, **settings) == active


@pytest.mark.per_release
def test_a_mixed_set_is_refused_with_the_line_that_fixes_it(stub_machine):
    # Rank 0 is not on a V100 here, so the plugin is otherwise off.
    script = "from vllm import EngineArgs; EngineArgs(tensor_parallel_size=2).create_model_config()"
    output = stub_machine("-c", script, cards="778", fails=True)
    assert (
        f"export CUDA_VISIBLE_DEVICES={UUID.format(0)},{UUID.format(1)}" in output.splitlines()[-1]
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"VLLM_SM70_DEVICE": "gpu"}, "VLLM_SM70_DEVICE: 'gpu' is not valid"),
        ({"VLLM_SM70_DEVICE": "ptx", "cards": ""}, "needs an NVIDIA GPU"),
        ({"VLLM_PLUGINS": "sm70"}, "VLLM_PLUGINS: it leaves out sm70_platform"),
        ({"VLLM_PLUGINS": "sm70_platform"}, "VLLM_PLUGINS: it leaves out sm70,"),
        ({"CUDA_VISIBLE_DEVICES": "0", "STUB_INIT_STATUS": "999"}, "CUDA_ERROR_UNKNOWN (999)"),
    ],
)
def test_bad_settings(stub_machine, settings, message):
    output = stub_machine("-c", MODE, fails=True, **settings)
    assert message in output and "Traceback" not in output


@pytest.mark.per_release
def test_the_benchmarks_client_starts_on_a_machine_with_v100s(stub_machine):
    client = "-m", "vllm.entrypoints.cli.main", "bench", "serve", "--no-such-flag"
    output = stub_machine(*client, fails=True, **WITHOUT_CARDS)
    assert output.rstrip().endswith("unrecognized arguments: --no-such-flag")


def test_a_broken_machine_is_named_with_its_fixes(stub_machine, tmp_path):
    script = "from vllm_sm70.machine.software import *; require_working_machine()"
    (tmp_path / "libnccl.so.2").write_text(json.dumps("no code for any GPU"))
    faults = {
        "STUB_DRIVER": "590.1",
        "cards": "8",
        "CC": "none",
        "PATH": "",
        "VLLM_NCCL_SO_PATH": str(tmp_path / "libnccl.so.2"),
    }
    output = stub_machine("-c", script, fails=True, **faults)
    for fix in ("nvidia-driver-580", "apt install gcc", "nvidia-nccl-cu12==2.27.5"):
        assert fix in output.splitlines()[-1]
    assert "torch==" not in output and "vllm==" not in output


@pytest.mark.parametrize(
    ("settings", "found", "works"),
    [
        ({"STUB_DRIVER": "581.15", "STUB_CUDA": "13000"}, "581.15", True),
        ({"STUB_DRIVER": "525.60", "STUB_CUDA": "12000"}, "525.60", True),
        ({"STUB_DRIVER": "520.61", "STUB_CUDA": "11080"}, "520.61, which has no CUDA 12", False),
        ({"STUB_DRIVER": "590.44", "cards": ""}, "590.44, which has no Volta", False),
        (
            {"STUB_INIT_STATUS": "999"},
            "570.1, but cuInit failed with CUDA_ERROR_UNKNOWN (999)",
            False,
        ),
    ],
)
def test_what_the_driver_can_do_decides(stub_machine, settings, found, works):
    script = """
import json
from vllm_sm70.machine.software import findings
driver = next(findings())
print(json.dumps([driver.found, driver.fix is None]))
"""
    assert stub_machine("-c", script, **settings) == [found, works]


@pytest.mark.parametrize(
    ("status", "links"), [("0", "NVLink joins 1 of 1 pairs"), ("3", "no NVLink")]
)
def test_a_card_that_rejects_the_question_has_no_nvlink(stub_machine, status, links):
    script = """
import json
from vllm_sm70.machine import cards, links
print(json.dumps(links.describe_nvlink(cards.voltas())))
"""
    assert stub_machine("-c", script, STUB_LINK_STATUS=status) == links


def test_the_demo_takes_a_newer_gpu_only_if_its_driver_can_compile_our_ptx(stub_machine):
    script = "import json; from vllm_sm70.cli.demo import *; print(json.dumps(choose_device()))"
    old = {"STUB_DRIVER": "550.54", "STUB_CUDA": "12040"}
    assert stub_machine("-c", script, cards="8")[1]["VLLM_SM70_DEVICE"] == "ptx"
    where, environment = stub_machine("-c", script, cards="8", **old)
    assert (
        environment == {"VLLM_SM70_DEVICE": "cpu"} and "driver 550.54: it cannot compile" in where
    )
    asked = stub_machine("-c", script, cards="8", fails=True, VLLM_SM70_DEVICE="ptx", **old)
    assert "Install driver 570 or later" in asked
