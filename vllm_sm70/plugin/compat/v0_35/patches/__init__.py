"""Every change that we make to this release where it has no registry or hook.

These modules import vLLM only inside a patch, since every process reads the whole list.
"""

from vllm_sm70.plugin.compat.patch import Patch
from vllm_sm70.plugin.compat.v0_35.patches import (
    cpu,
    graphs,
    hooks,
    lora,
    memory,
    requests,
    rounds,
    runner,
    sampler,
    states,
    triton,
)

_MODULES = (hooks, requests, runner, rounds, graphs, sampler, states, triton, lora, memory, cpu)
PATCHES: tuple[Patch, ...] = tuple(patch for module in _MODULES for patch in module.PATCHES)
