"""vLLM's compiled ops: those that we write, and the refusal of every other."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import torch
from torch._ops import _OpNamespace

from vllm_sm70.errors import Refusal
from vllm_sm70.plugin.compat.v0_35 import op_forms, router

NAMESPACES = ("_C", "_C_cache_ops", "_C_cuda_utils", "_C_custom_ar", "_moe_C", "_vllm_fa2_C")

WRITTEN: dict[str, tuple[str, Callable[..., object]]] = {
    "_C::weak_ref_tensor": ("(Tensor x) -> Tensor", op_forms.weak_reference),
    "_C::get_cuda_view_from_cpu_tensor": ("(Tensor x) -> Tensor", op_forms.device_view),
    "_C::vocab_parallel_embedding": (
        "(Tensor(a!) out, Tensor ids, Tensor table, int first, int end, int padding,"
        " int first_added, int end_added) -> ()",
        op_forms.own_rows,
    ),
    "_C::rms_norm": (
        "(Tensor(a!) out, Tensor x, Tensor? weights, float epsilon) -> ()",
        op_forms.rms_norm,
    ),
    "_C::rotary_embedding": (
        "(Tensor positions, Tensor(a!) queries, Tensor(b!)? keys, int head_size, Tensor table,"
        " bool in_halves) -> ()",
        op_forms.rotate,
    ),
    "_moe_C::topk_softmax": (router.TOPK_SOFTMAX_SCHEMA, router.topk_softmax),
    "_moe_C::topk_sigmoid": (router.TOPK_SIGMOID_SCHEMA, router.topk_sigmoid),
    "_moe_C::grouped_topk": (router.GROUPED_TOPK_SCHEMA, router.grouped_topk),
    "_C::init_cpu_memory_env": ("(int[] nodes) -> ()", lambda nodes: None),
    **{
        f"_C::cutlass_{question}": ("(int capability) -> bool", lambda capability: False)
        for question in (
            "group_gemm_supported",
            "scaled_mm_supports_block_fp8",
            "scaled_mm_supports_fp4",
            "scaled_mm_supports_fp8",
        )
    },
}

NAMED = (
    *("silu_and_mul", "silu_and_mul_with_clamp", "mul_and_silu", "situ_and_mul", "fatrelu_and_mul"),
    *("gelu_and_mul", "gelu_tanh_and_mul", "gelu_new", "gelu_fast", "gelu_quick"),
    *("relu_squared", "relu2_no_mul"),
    *("fused_add_rms_norm", "fused_qk_norm_rope"),
    *("static_scaled_fp8_quant", "dynamic_scaled_fp8_quant", "dynamic_per_token_scaled_fp8_quant"),
    *("rms_norm_static_fp8_quant", "fused_add_rms_norm_static_fp8_quant"),
    *("rms_norm_dynamic_per_token_quant", "rms_norm_per_block_quant", "per_token_group_fp8_quant"),
    *("silu_and_mul_quant", "silu_and_mul_per_block_quant"),
)
"""vLLM looks these up as it imports a module or builds a layer, whether it calls them or not."""
_ANY_CALL = f"({', '.join(f'Any? argument{i}=None' for i in range(16))}) -> ()"


class MissingOp(Refusal, AttributeError):
    """vLLM also asks for ops with `hasattr`, and then goes without."""


def _refuse(name: str, *arguments: object) -> NoReturn:
    raise MissingOp(
        name,
        "this model or a flag needs this compiled op of vLLM 0.35, which a V100 cannot run",
        "Drop the flag, or use another model. vLLM 0.19.1 has more of these ops: docs/install.md.",
    )


class _Refusing(_OpNamespace):
    # Each op takes its module from here, and torch.compile pickles an op by that name.
    __module__ = _OpNamespace.__module__

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or torch._C._jit_get_schemas_for_operator(f"{self.name}::{name}"):
            return super().__getattr__(name)
        _refuse(f"{self.name}::{name}")


def define_ops() -> None:
    named = {f"_C::{name}": (_ANY_CALL, partial(_refuse, f"_C::{name}")) for name in NAMED}
    for name, (schema, run) in (WRITTEN | named).items():
        torch.library.define(name, schema)
        torch.library.impl(name, "default", run)
    for namespace in NAMESPACES:
        getattr(torch.ops, namespace).__class__ = _Refusing
