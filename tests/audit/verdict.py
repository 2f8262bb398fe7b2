"""Which of the things that a server ran would fail on a V100."""

import re
import subprocess
from collections import Counter

from build_support.sass import run_tool
from vllm_sm70.runtime.kernel import V100_SHARED_BYTES

REAL_ON_SM70 = re.compile(
    "rms_norm|rotary_embedding|silu_and_mul|act_and_mul|reshape_and_cache|repetition_penalties"
    "|topk_softmax|topkGating|moeSoftmax|moeTopK|moe_align_block_size|moe_sum|weak_ref_tensor"
)
"""vLLM's compiled ops and kernels whose sm_70 code is there and does its work."""

_VLLM_OP = re.compile(r"_C\w*\.|_moe_C\.|_vllm_fa")
_VLLM_KERNEL = re.compile("vllm::|marlin|machete|flash_fwd|flash::", re.IGNORECASE)
_BF16 = re.compile("bf16|bfloat16", re.IGNORECASE)


def graph_ops(graphs):
    """Counts the named ops in the text of vLLM's compiled graphs."""
    return Counter(re.findall(r"= torch\.ops\.(\w+\.\w+)", graphs))


def triton_faults(kernel, scratch):
    if kernel["shared"] > V100_SHARED_BYTES:
        yield f"{kernel['name']} needs {kernel['shared']} bytes of shared memory"
    if re.search(r"\.bf16", kernel["ptx"]):
        yield f"{kernel['name']} computes in bf16"
    (scratch / "kernel.ptx").write_text(kernel["ptx"])
    try:
        # The PTX states its block size, so ptxas also fits the registers to it.
        run_tool("ptxas", "-arch=sm_70", scratch / "kernel.ptx", "-o", scratch / "kernel.cubin")
    except subprocess.CalledProcessError:
        yield f"{kernel['name']} does not compile for sm_70"
        return
    usage = run_tool("cuobjdump", "-res-usage", scratch / "kernel.cubin")
    if spilled := max(map(int, re.findall(r"STACK:(\d+)", usage))):
        kept = (scratch / "kernel.ptx").rename(scratch / f"{kernel['name']}-{spilled}.ptx")
        yield f"{kernel['name']} spills {spilled} bytes: see {kept}"


def faults(record, graphs, scratch):
    yield from (f"a graph break: {reason}" for reason in record["breaks"])
    yield from (f"{name} compiled after ready" for name in record["late"])
    for name in (*graph_ops(graphs), *record["launched"]):
        if (_VLLM_OP.match(name) or _VLLM_KERNEL.search(name)) and not REAL_ON_SM70.search(name):
            yield f"{name} is a stub or absent on sm_70"
        if _BF16.search(name):
            yield f"{name} computes in bf16"
    if "bf16[" in graphs:
        yield "a graph computes in bf16"
    for kernel in record["triton"]:
        yield from triton_faults(kernel, scratch)
