"""Every change that we make to this release where it has no registry or hook.

These modules import vLLM only inside a patch, since every process reads the whole list.
"""

from vllm_sm70.plugin.compat.patch import Patch
from vllm_sm70.plugin.compat.v0_19.patches import (
    api_key,
    cpu,
    exit_status,
    hooks,
    lora,
    reloading,
    requests,
    runner,
    states,
    triton,
)

_MODULES = (
    hooks,
    api_key,
    exit_status,
    reloading,
    requests,
    runner,
    states,
    triton,
    lora,
    cpu,
)
PATCHES: tuple[Patch, ...] = tuple(patch for module in _MODULES for patch in module.PATCHES)
