"""The public ops. The modules below this one are not public."""

from vllm_sm70.ops.gemm.op import awq_gemm_sm70
from vllm_sm70.ops.gemm.prepare import PreparedWeight, awq_sm70_prepare

__all__ = ["PreparedWeight", "awq_gemm_sm70", "awq_sm70_prepare"]
