"""Whether the plugin acts, and as what. vLLM is imported only once the answer is yes."""

from __future__ import annotations

import os
from enum import Enum

from vllm_sm70.plugin.cards import has_volta, visible_gpus

SWITCH = "VLLM_SM70_DEVICE"
ENTRY_POINTS = ("sm70_platform", "sm70")


class Mode(Enum):
    """Each value names that mode's platform."""

    VOLTA = "vllm_sm70.plugin.gpu_platform.VoltaPlatform"
    PTX = "vllm_sm70.plugin.gpu_platform.PtxPlatform"
    CPU = "vllm_sm70.plugin.cpu_platform.CpuPlatform"


def current_mode() -> Mode | None:
    """Errors are SystemExit, since vLLM swallows any other that a platform plugin raises."""
    setting = os.environ.get(SWITCH, "")
    if setting not in ("", "ptx", "cpu"):
        raise SystemExit(
            f"{SWITCH}={setting!r} is not valid. Leave it unset on a V100, or set it to "
            "'ptx' for a newer GPU or 'cpu' for none."
        )
    if setting == "ptx" and not visible_gpus():
        raise SystemExit(
            f"{SWITCH}=ptx needs an NVIDIA GPU, and none is visible. Try {SWITCH}=cpu."
        )
    if setting:
        mode = Mode[setting.upper()]
    elif has_volta() and any(gpu.is_volta for gpu in visible_gpus()[:1]):
        mode = Mode.VOLTA
    else:
        return None
    allowed = os.environ.get("VLLM_PLUGINS")
    if allowed is not None and (missing := set(ENTRY_POINTS) - set(allowed.split(","))):
        raise SystemExit(
            f"VLLM_PLUGINS leaves out {missing.pop()}, and half of vllm-sm70 cannot work. "
            f"Name both {' and '.join(ENTRY_POINTS)}, or neither."
        )
    return mode


def platform_name() -> str | None:
    mode = current_mode()
    return mode.value if mode else None


def activate() -> None:
    if current_mode():
        from vllm_sm70.plugin.registration import register_all

        register_all()
    elif has_volta():
        # Rank 0 is on another card, but a later one may still land on a V100.
        from vllm_sm70.plugin.patches import refuse_mixed_cards

        refuse_mixed_cards()
