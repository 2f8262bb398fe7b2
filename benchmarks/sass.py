"""`make bench-sass`: what the sm_70 machine code says about each kernel. It needs no GPU."""

from __future__ import annotations

import re
from collections.abc import Iterator

from benchmarks import estimate
from benchmarks.report import Report, Row
from benchmarks.shapes import LAYERS, qwen_27b
from build_support.sass import Instruction, main_loops, resident_blocks, resources
from vllm_sm70.ops.gemm.plan import BatchPlan, DecodePlan, plan_gemm
from vllm_sm70.runtime.card import Launch
from vllm_sm70.tiles import (
    ATTENTION_TILES,
    GEMM_TILES,
    KERNELS,
    V100_SMS,
    WARP,
    BatchTile,
    DecodeTile,
    Kernel,
    ceil_div,
)

PIPES = ("tensor", "fp16", "integer", "fp32", "memory")


def _occupancy(kernel: Kernel, shared_bytes: int) -> Row:
    warps = resident_blocks(kernel, kernel.threads, shared_bytes) * kernel.threads // WARP
    return {
        "kernel": kernel.name,
        "registers": resources(kernel)["REG"],
        "shared bytes": shared_bytes,
        "warps an SM": warps,
    }


def _loop(tile: DecodeTile | BatchTile) -> tuple[list[Instruction], float]:
    """The main loop, and how many times 256 weights one pass of it multiplies."""
    loop = max(main_loops(tile.kernel), key=len)
    return loop, estimate.by_pipe(loop)["tensor"] / tile.rows


def gemm_tiles() -> Iterator[Row]:
    for tile in GEMM_TILES:
        loop, units = _loop(tile)
        shared = (
            tile.shared_bytes if isinstance(tile, BatchTile) else tile.shared_bytes(tile.sm_warps)
        )
        yield {
            **_occupancy(tile.kernel, shared),
            "instructions": len(loop) / units,
            **{pipe: estimate.by_pipe(loop)[pipe] / units for pipe in PIPES},
            "clocks": estimate.scheduler_clocks(loop) / units,
        }


def other_kernels() -> Iterator[Row]:
    shared = {tile.prefill: tile.prefill_shared_bytes for tile in ATTENTION_TILES.values()}
    shared |= {tile.decode: tile.decode_shared_bytes for tile in ATTENTION_TILES.values()}
    tiled = {tile.kernel for tile in GEMM_TILES}
    for kernel in KERNELS.values():
        if kernel in shared:
            yield _occupancy(kernel, shared[kernel])
        elif kernel not in tiled:
            yield {**_occupancy(kernel, 0), "shared bytes": "by launch"}


def warp_bytes_in_flight(loop: list[Instruction]) -> int:
    """The least that a warp has asked for, of weights with their scales and zero points, when it
    stops for the first of them. Activations are the 16-byte loads that go through L1."""
    bursts: list[int] = []
    asked, pending = 0, set[int]()
    for step in loop * 2:
        target, *sources = map(int, re.findall(r"\bR(\d+)", step.operands) or [-1])
        if pending.intersection(sources):
            bursts.append(asked)
            asked, pending = 0, set()
        sizes = {".NA.128": 16, ".U16": 2, ".U8": 1}
        if step.name == "LDG" and (
            size := next((n for s, n in sizes.items() if s in step.opcode), 0)
        ):
            asked += size * WARP
            pending |= set(range(target, target + ceil_div(size, 4)))
    return min(bursts[1:])


def _resident(launch: Launch) -> int:
    return resident_blocks(launch.kernel, launch.threads, launch.shared_bytes)


def in_flight() -> Iterator[Row]:
    for tp in (1, 2, 4):
        for n, k in qwen_27b(tp):
            row: Row = {"TP": tp, "N": n, "K": k}
            for m in (8, 16):
                plan = plan_gemm("Int4", m, n, k, V100_SMS)
                assert isinstance(plan, DecodePlan)
                launch = plan.launch(n)
                blocks = min(_resident(launch), launch.grid[0] / V100_SMS)
                row[f"M={m}"] = (
                    blocks * plan.warps * warp_bytes_in_flight(_loop(plan.tile)[0]) / 1024
                )
            yield row


def v100_times() -> Iterator[Row]:
    for name, shapes in LAYERS.items():
        row: Row = {"layers": name}
        for m in (1, 16, 32, 64, 256):
            times = []
            for n, k in shapes:
                plan = plan_gemm("Int4", m, n, k, V100_SMS)
                assert isinstance(plan, DecodePlan | BatchPlan)
                loop, units = _loop(plan.tile)
                clocks = (
                    n
                    * k
                    / 256
                    * ceil_div(m, plan.tile.rows)
                    * estimate.scheduler_clocks(loop)
                    / units
                )
                cut = isinstance(plan, BatchPlan) and plan.share % plan.tile.stages(k) > 0
                times.append(estimate.v100_microseconds(clocks, n * k * 19 / 32, launches=1 + cut))
            row[f"M={m}"] = sum(times)
        yield row


def main() -> None:
    report = Report("sass", "the sm_70 machine code")
    report.add("GEMM tiles, with their main loops for each 256 weights", gemm_tiles())
    report.add("Other kernels", other_kernels())
    report.add("KB of weights in flight on a V100's average SM, the 27B", in_flight())
    report.add("V100 estimate, not measured, µs", v100_times())


if __name__ == "__main__":
    main()
