"""The timing twin: a kernel rewritten so that a newer GPU runs its mma at Volta's rate.

A newer GPU runs mma.m8n8k4 as a slow software routine. Two mma.m16n8k8 on the same registers take
the eight clocks that it takes on Volta, and give a wrong result.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from cuda.bindings import driver

from build_support.extra import ExtraCard
from build_support.sass import resident_blocks
from vllm_sm70.machine.mode import SWITCH
from vllm_sm70.runtime.arguments import Fields
from vllm_sm70.runtime.card import Function, Launch
from vllm_sm70.runtime.cuda import call, cards
from vllm_sm70.runtime.kernel import Kernel

DEVICE = torch.device("cuda:0")

_MMA = re.compile(r"mma\.sync\.aligned\.m8n8k4\S*" + r"\s*\{([^}]*)\},?" * 4 + ";")


def twin_ptx(ptx: str) -> str:
    def pair(match: re.Match[str]) -> str:
        d, a, b, c = (group.split(",") for group in match.groups())
        halves = ((d[4 * i : 4 * i + 4], a, b[i : i + 1], c[4 * i : 4 * i + 4]) for i in (0, 1))
        return "\n".join(
            "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
            + ", ".join("{" + ",".join(operand) + "}" for operand in operands)
            + ";"
            for operands in halves
        )

    return _MMA.sub(pair, ptx).replace(".target sm_70", ".target sm_75")


class TimingCard(ExtraCard):
    def __init__(self, index: int) -> None:
        super().__init__(index)
        self.left_out: str | None = None
        """The name of a kernel that is not launched."""

    def _start(
        self, function: Function, launch: Launch, shared_bytes: int, arguments: Fields
    ) -> None:
        if launch.kernel.name != self.left_out:
            super()._start(function, launch, shared_bytes, arguments)


class TwinCard(TimingCard):
    """Plans for all the SMs of the card, each within the limits of a V100's."""

    def __init__(self, index: int) -> None:
        super().__init__(index)
        self.sm_count = self.attribute("MULTIPROCESSOR_COUNT")
        self._padded: dict[tuple[str, int, int], int] = {}

    def image(self, kernel: Kernel) -> bytes:
        return twin_ptx(super().image(kernel).decode()).encode()

    def _pad(self, function: Function, launch: Launch, size: int) -> int:
        """Enough shared memory that an SM holds no more blocks than a V100's would."""
        allowed = resident_blocks(launch.kernel, launch.threads, size)
        query = "cuOccupancyMaxActiveBlocksPerMultiprocessor"
        with self.current():
            while call(query, function.handle, launch.threads, size) > allowed:
                size += 1024
            key = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            if size >= call("cuFuncGetAttribute", key, function.handle):
                raise ValueError(f"{launch.kernel.name} cannot be held to {allowed} blocks an SM.")
        return size

    def _load(self, kernel: Kernel) -> tuple[object, int]:
        handle, static_shared_bytes = super()._load(kernel)
        key = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        most = self.attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        with self.current():
            call("cuFuncSetAttribute", handle, key, most)
        return handle, static_shared_bytes

    def _start(
        self, function: Function, launch: Launch, shared_bytes: int, arguments: Fields
    ) -> None:
        key = (launch.kernel.name, launch.threads, shared_bytes)
        if key not in self._padded:
            self._padded[key] = self._pad(function, launch, shared_bytes)
        super()._start(function, launch, self._padded[key], arguments)


def use_timing_card() -> str:
    """Makes the ops run the twin, or on a V100 the cubin itself.

    Returns what will be timed.
    """
    torch.zeros(1, device=DEVICE)
    card = TimingCard(0)
    # On another card, vLLM 0.35 and its Triton kernels import only with the plugin turned on.
    os.environ.setdefault(SWITCH, "" if card.is_volta else "ptx")
    cards[DEVICE] = card if card.is_volta else TwinCard(0)
    what = "the sm_70 cubin" if card.is_volta else "the timing twin"
    return f"{what} on one {torch.cuda.get_device_name(DEVICE)}"


@contextmanager
def leaving_out(kernel: Kernel) -> Iterator[None]:
    """Times an op without one of its launches."""
    card = cards[DEVICE]
    assert isinstance(card, TimingCard), "use_timing_card comes first"
    card.left_out = kernel.name
    try:
        yield
    finally:
        card.left_out = None
