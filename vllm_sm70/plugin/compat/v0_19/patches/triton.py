"""Triton kernels that would compile after "ready", or spill registers on sm_70."""

from __future__ import annotations

from typing import Any

from vllm_sm70.plugin.compat.common.triton import one_build
from vllm_sm70.plugin.compat.patch import Stage, patch

_TOP_K_TOP_P = "vllm.v1.sample.ops.topk_topp_triton:_topk_topp_kernel", "c30228e7efc8"
_KERNELS = {
    "vllm.v1.sample.rejection_sampler:rejection_greedy_sample_kernel": "b7a8495fd139",
    "vllm.v1.sample.rejection_sampler:rejection_random_sample_kernel": "e8bb60fd5bfa",
    "vllm.v1.sample.rejection_sampler:expand_kernel": "378c51ddaa46",
    "vllm.v1.sample.rejection_sampler:sample_recovered_tokens_kernel": "eae76e81b831",
    "vllm.v1.spec_decode.utils:eagle_step_slot_mapping_metadata_kernel": "6177b5f009b8",
    "vllm.v1.spec_decode.utils:eagle_prepare_inputs_padded_kernel": "130fad2efdca",
    "vllm.v1.spec_decode.utils:eagle_prepare_next_token_padded_kernel": "32a9f6121a13",
    "vllm.v1.spec_decode.utils:copy_and_expand_eagle_inputs_kernel": "0fd20ae42f2f",
    "vllm.v1.worker.block_table:_compute_slot_mapping_kernel": "bdda3b874b38",
    "vllm.v1.worker.mamba_utils:batch_memcpy_kernel": "7db0adb288b0",
    "vllm.v1.worker.utils:_zero_kv_blocks_kernel": "26dba7ec023a",
    "vllm.vllm_flash_attn.ops.triton.rotary:rotary_kernel": "e18f1afeb7e8",
    "xgrammar.kernels.apply_token_bitmask_inplace_triton:apply_token_bitmask_inplace_kernel": None,
}


@patch(
    *_TOP_K_TOP_P,
    Stage.GPU_WORKER,
    reason="With 64 logits in each thread, the build for Qwen's vocabulary spills 1 KB on sm_70.",
    until="the kernel's tile fits the registers",
)
def smaller_tile(kernel: Any) -> Any:
    run, tile = kernel.run, {"BLOCK_SIZE": 4096, "num_warps": 8, "maxnreg": 255}
    kernel.run = lambda *arguments, **options: run(*arguments, **options | tile)
    return kernel


PATCHES = (
    *(one_build(target, digest) for target, digest in _KERNELS.items()),
    one_build(*_TOP_K_TOP_P, "BATCH_SIZE"),
    smaller_tile,
)
