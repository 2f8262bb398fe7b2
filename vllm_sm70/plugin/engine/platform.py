"""What our platforms have in common, on a GPU and without one.

vLLM imports a platform in the middle of its own imports, so the methods import what they need.
"""

from __future__ import annotations

import hashlib
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vllm_sm70.checkpoints.config import require_method
from vllm_sm70.checkpoints.stock import STOCK_FORMATS
from vllm_sm70.errors import Refusal
from vllm_sm70.plugin.compat.api import DeviceCapability

if TYPE_CHECKING:
    from vllm_sm70.plugin.compat.api import AttentionBackendEnum, VllmConfig


def _version() -> str:
    """Changes with any of the code that torch.compile may trace."""
    sources = sorted(Path(__file__).parents[2].rglob("*.py"))
    digest = hashlib.sha256(b"".join(source.read_bytes() for source in sources))
    return f"{version('vllm-sm70')}+{digest.hexdigest()[:12]}"


class Sm70:
    # For vLLM's small helpers outside the model, which would compile anew in mid-request.
    simple_compile_backend = "eager"

    @classmethod
    def check_machine(cls, ranks: int) -> None:
        """Runs once, before a server with this many ranks on this machine loads anything."""

    @classmethod
    def get_device_capability(cls, device_id: int = 0) -> DeviceCapability:
        return DeviceCapability(7, 0)

    @classmethod
    def verify_quantization(cls, quant: str) -> None:
        # On sm_70 the other methods reach kernels that are stubs, or absent.
        if quant not in STOCK_FORMATS:
            require_method(quant)

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: VllmConfig) -> None:
        # The compile cache's key ignores plugins, but not this.
        vllm_config.additional_config["vllm_sm70"] = _version()
        # Activations are never quantised here. vLLM would fuse that for NVFP4 and block FP8.
        passes = vllm_config.compilation_config.pass_config
        passes.fuse_act_quant = passes.fuse_norm_quant = False
        super().apply_config_platform_defaults(vllm_config)  # type: ignore[misc]

    @classmethod
    def check_and_update_config(cls, vllm_config: VllmConfig) -> None:
        from vllm_sm70.plugin.engine.refusals import check_config

        check_config(vllm_config)
        super().check_and_update_config(vllm_config)  # type: ignore[misc]

    @classmethod
    def get_attn_backend_cls(
        cls,
        selected_backend: AttentionBackendEnum | None,
        attn_selector_config: Any,
        num_heads: int | None = None,
    ) -> str:
        from vllm_sm70.plugin.layers.attention import BACKEND

        if attn_selector_config.use_mla:
            what = "it needs FlashAttention, which a V100 cannot run"
            raise Refusal("MLA attention", what, "Use another model.")
        if selected_backend is None or selected_backend.name == "CUSTOM":
            return BACKEND
        if (attn_selector_config.kv_cache_dtype or "").startswith("fp8"):
            raise Refusal(
                f"--attention-backend {selected_backend.name}",
                "an 8-bit KV cache needs vllm-sm70's own attention",
                "Drop this flag or --kv-cache-dtype.",
            )
        stock = super().get_attn_backend_cls  # type: ignore[misc]
        return str(stock(selected_backend, attn_selector_config, num_heads))
