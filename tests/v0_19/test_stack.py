"""This release's wheel and its dependencies, on the stub driver."""

from importlib.metadata import requires, version

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from random_models.configs import qwen_27b_config
from random_models.shards import write_config


@pytest.mark.parametrize("package", ["nvidia-cutlass-dsl", "quack-kernels", "xgrammar", "fastapi"])
def test_a_fresh_install_gets_no_later_series_than_the_tested_one(package):
    ours = (Requirement(line) for line in requires("vllm-sm70"))
    (allowed,) = (each.specifier for each in ours if each.name == package)
    tested = Version(version(package))
    assert tested in allowed and f"{tested.major}.{tested.minor + 1}" not in allowed


def test_each_triton_kernel_that_we_patch_still_specialises_on_its_sizes(stub_machine):
    script = """
import json, pkgutil
from vllm_sm70.plugin.compat.patch import Stage, apply_patches
from vllm_sm70.plugin.compat.v0_19.patches.triton import PATCHES

def specialised(patch):
    parameters = pkgutil.resolve_name(patch.target).params
    return {p.name for p in parameters if not p.is_constexpr and not p.do_not_specialize}

before = [specialised(patch) for patch in PATCHES]
apply_patches(Stage.GPU_WORKER)
print(json.dumps({p.target: sorted(own - specialised(p)) for p, own in zip(PATCHES, before)}))
"""
    # Only with no card visible does vLLM take the real Triton though it finds no driver.
    freed = stub_machine("-c", script, CUDA_VISIBLE_DEVICES="")
    assert len(freed) == 14 and all(freed.values())
    assert freed["vllm.v1.sample.ops.topk_topp_triton:_topk_topp_kernel"] == ["BATCH_SIZE"]
    assert "num_tokens" in freed["vllm.v1.worker.block_table:_compute_slot_mapping_kernel"]


def test_without_a_v100_vllm_is_left_alone(stub_machine):
    script = """
import json, sys
from vllm.engine.arg_utils import EngineArgs
from vllm.platforms import current_platform
from vllm.plugins import load_general_plugins
load_general_plugins()
ours = sorted(name for name in sys.modules if name.startswith("vllm_sm70.plugin."))
modules = [type(current_platform).__module__, EngineArgs.create_model_config.__module__]
print(json.dumps([*modules, ours]))
"""
    compat = ("", ".api", ".common", ".common.imports", ".releases", ".v0_19", ".v0_19.libraries")
    ours = ["vllm_sm70.plugin.activation", *(f"vllm_sm70.plugin.compat{name}" for name in compat)]
    assert stub_machine("-c", script, cards="88") == [
        "vllm.platforms.cuda",
        "vllm.engine.arg_utils",
        ours,
    ]


def test_short_prompts_get_graphs_unless_the_user_chose_the_sizes(stub_machine, tmp_path):
    write_config(tmp_path, qwen_27b_config())
    script = """
import json, sys
from vllm.engine.arg_utils import EngineArgs
from vllm.platforms import cuda
from vllm.utils import torch_utils
torch_utils._cuda_device_count_stateless = cuda._cuda_device_count_stateless = lambda _: 2

def sizes(**flags):
    arguments = EngineArgs(sys.argv[1], skip_tokenizer_init=True, **{"max_num_seqs": 16, **flags})
    return arguments.create_engine_config().compilation_config.cudagraph_capture_sizes

print(json.dumps([
    sizes(), sizes(max_num_seqs=48), sizes(max_num_seqs=256), sizes(max_num_batched_tokens=100),
    sizes(max_cudagraph_capture_size=16), sizes(enforce_eager=True),
]))
"""
    usual, many, most, small_chunks, own, eager = stub_machine("-c", script, tmp_path)
    assert usual == [1, 2, 4, *range(8, 64, 8), *range(64, 257, 16)]
    assert many == [1, 2, 4, *range(8, 96, 8), *range(96, 257, 16)]
    assert (most[-1], small_chunks[-1], own, eager) == (512, 100, [1, 2, 4, 8, 16], [])
