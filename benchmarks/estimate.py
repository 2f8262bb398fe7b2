"""What the sm_70 machine code implies for a V100. These are estimates: no V100 has timed them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from build_support.sass import Instruction
from vllm_sm70.tiles import V100_SMS

# Published for the V100 SXM2, the last two by v100-skinny.
CLOCKS_A_MICROSECOND = 1530
L2_BYTES = 6 << 20
READ_BYTES_A_MICROSECOND = 879e3
LAUNCH_MICROSECONDS = 3.4

_PIPES = {
    "tensor": ("HMMA",),
    "fp16": ("HADD2", "HMUL2", "HFMA2"),
    "fp32": ("FADD", "FMUL", "FFMA", "IMAD"),
    "slow": ("MUFU", "F2F", "I2F", "F2I"),
    "memory": ("LDG", "STG", "LDS", "STS", "SHFL"),
}


def by_pipe(loop: Iterable[Instruction]) -> Counter[str]:
    pipe_of = {name: pipe for pipe, names in _PIPES.items() for name in names}
    return Counter(pipe_of.get(step.name, "integer") for step in loop)


def scheduler_clocks(loop: list[Instruction]) -> int:
    """The clocks of a scheduler's busiest unit for one warp's pass through the loop."""
    count = by_pipe(loop)
    # The four schedulers share one path of 128 bytes a clock to shared memory and L1.
    words = sum(
        4 if ".128" in step.opcode else 2 if ".64" in step.opcode else 1
        for step in loop
        if step.name in _PIPES["memory"]
    )
    # Whether fp16 arithmetic shares the tensor cores' pipe is unsettled, so the two are added.
    pipes = (count["tensor"] + count["fp16"], count["fp32"], count["integer"], 4 * count["slow"])
    return max(len(loop), 2 * max(pipes), 4 * words)


def v100_microseconds(clocks: float, memory_bytes: float, launches: int) -> float:
    """`clocks` are summed over all schedulers, which are taken to be evenly loaded."""
    computing = clocks / (4 * V100_SMS) / CLOCKS_A_MICROSECOND
    return max(computing, memory_bytes / READ_BYTES_A_MICROSECOND) + launches * LAUNCH_MICROSECONDS
