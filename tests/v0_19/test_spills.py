"""The audit on a GPU sees this kernel only as it is built for a small vocabulary."""

import os
import subprocess
import sys
from types import SimpleNamespace

from benchmarks.shapes import VOCABULARY
from tests.audit.verdict import triton_faults
from tests.support.serving import ROOT
from vllm_sm70.plugin.compat.v0_19.patches.triton import smaller_tile


def ptx_of_top_k_and_top_p():
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource
    from vllm.v1.sample.ops.topk_topp_triton import _topk_topp_kernel as kernel

    stock = {"BLOCK_SIZE": 8192, "BLOCK_SIZE_TRUNC": 4096, "MASK_VALUE": float("-inf")}
    patched = smaller_tile.replace(SimpleNamespace(run=dict))
    options = patched.run(**stock, VOCAB_SIZE=VOCABULARY, TOPK_ENABLED=True, TOPP_ENABLED=True)
    constants = {name: options.pop(name) for name in kernel.arg_names if name in options}
    types = dict.fromkeys(kernel.arg_names, "*fp32") | {"K": "*i32", "BATCH_SIZE": "i32"}
    aligned = {(index,): [["tt.divisibility", 16]] for index in range(6)}
    source = ASTSource(kernel, types | dict.fromkeys(constants, "constexpr"), constants, aligned)
    return triton.compile(source, GPUTarget("cuda", 70, 32), options).asm["ptx"]


def test_top_k_and_top_p_keep_to_their_registers_with_qwens_vocabulary(tmp_path):
    # Only with no card visible does vLLM take the real Triton though it finds no driver.
    settings = {"CUDA_VISIBLE_DEVICES": "", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", __name__]
    printed = subprocess.check_output(command, env=os.environ | settings, cwd=ROOT, text=True)
    kernel = {"name": "it", "shared": 0, "ptx": printed[printed.index(".version") :]}
    assert list(triton_faults(kernel, tmp_path)) == []


if __name__ == "__main__":
    print(ptx_of_top_k_and_top_p())
