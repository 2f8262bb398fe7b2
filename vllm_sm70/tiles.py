"""The one table of kernels, which the build, the planners and the tests all read.

The build imports this module before torch is installed, so it uses the standard library alone.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property, partial

WARP = 32
CHUNK = 32
"""The k values of one column that a lane fetches at once. No group is smaller."""

DECODE_TOKENS = 8
"""A request with no more new tokens than this decodes: see csrc/volta/requests.cuh."""

GROUP_SIZES = (32, 64, 128)
"""Every tile serves all three: the group is an argument of the launch."""

V100_SMS = 80
V100_REGISTERS = 65536
V100_SHARED_BYTES = 96 * 1024


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


@dataclass(frozen=True)
class Kernel:
    """One entry point, compiled into a cubin and a PTX file of its own."""

    name: str
    source: str
    """The file under csrc/."""
    cxx_type: str
    """A C++ type with `Args` and `run`."""
    threads: int
    """The largest block."""
    blocks: int = 1
    """How many of those an SM must hold, which bounds the registers."""

    def translation_unit(self) -> str:
        return (
            f"#include <{self.source}>\n"
            f"using Entry = {self.cxx_type};\n"
            f'extern "C" __global__ void __launch_bounds__({self.threads}, {self.blocks})\n'
            f"{self.name}(const Entry::Args args) {{ Entry::run(args); }}\n"
        )


def _gemm_kernel(tile: DecodeTile | BatchTile, threads: int, blocks: int) -> Kernel:
    shape = f"turbomind::{tile.format}, {tile.rows}, {tile.columns}, {tile.depth}"
    return Kernel(
        f"gemm_{tile.entry}_{tile.format.lower()}_{tile.rows}x{tile.columns}x{tile.depth}",
        f"turbomind/{tile.entry}.cu",
        f"turbomind::{tile.entry.title().replace('_', '')}<{shape}>",
        threads,
        blocks,
    )


@dataclass(frozen=True)
class DecodeTile:
    """A block of csrc/turbomind/decode_loop.cuh. The planner chooses how many warps share its K."""

    format: str
    rows: int
    columns: int
    sm_warps: int
    """The warps that an SM holds."""
    depth: int = 1
    """The slabs that a warp has in registers."""
    entry: str = "decode"

    @cached_property
    def kernel(self) -> Kernel:
        return _gemm_kernel(self, threads=self.sm_warps * WARP, blocks=1)

    def shared_bytes(self, warps: int) -> int:
        return 4 * warps * self.rows * self.columns


@dataclass(frozen=True)
class BatchTile:
    """A block of csrc/turbomind/batch_loop.cuh."""

    format: str
    rows: int
    columns: int
    depth: int
    """The chunks of a stage, each of which has its own team of warps."""
    sm_blocks: int = 1
    entry: str = "batch"

    @cached_property
    def kernel(self) -> Kernel:
        return _gemm_kernel(self, self.columns // 64 * self.depth * WARP, self.sm_blocks)

    def stages(self, k: int) -> int:
        return ceil_div(k, CHUNK * self.depth)

    @property
    def shared_bytes(self) -> int:
        row_buffer = self.rows * (2 * CHUNK * self.depth + 16)
        return max(2 * row_buffer, 4 * self.depth * min(self.rows, 32) * self.columns)


@dataclass(frozen=True)
class ExpertTiles:
    """The kernels for the experts of one weight format, on the two main loops."""

    gate_up: tuple[DecodeTile, ...]
    down: tuple[DecodeTile, ...]
    grouped: BatchTile


@dataclass(frozen=True)
class AttentionTile:
    """The kernels of csrc/attention for one head size and one format of the cache."""

    format: str
    head: int
    prefill_rows: int
    decode_sm_blocks: int

    def _kernel(self, role: str, arguments: str, threads: int, blocks: int = 1) -> Kernel:
        return Kernel(
            f"attention_{role}_{self.format.lower()}_{self.head}",
            f"attention/{role}.cu",
            f"attention::{role.title()}<attention::{self.format}, {arguments}>",
            threads,
            blocks,
        )

    @cached_property
    def decode(self) -> Kernel:
        return self._kernel("decode", f"{self.head}", 128, self.decode_sm_blocks)

    @cached_property
    def prefill(self) -> Kernel:
        return self._kernel("prefill", f"{self.head}, {self.prefill_rows}", 256)

    @property
    def decode_shared_bytes(self) -> int:
        return 4 * 8 * (4 * self.head + 16 + 8)

    @property
    def prefill_shared_bytes(self) -> int:
        return 2 * (32 * (4 * self.head + 48) + self.prefill_rows * (80 + 4))


WEIGHT_FORMATS = ("Int4", "Int8", "Fp16")

DECODE_TILES = (
    DecodeTile("Int4", rows=8, columns=8, sm_warps=32),
    DecodeTile("Int4", rows=8, columns=32, sm_warps=12, depth=2),
    DecodeTile("Int4", rows=8, columns=40, sm_warps=12, depth=2),
    DecodeTile("Int4", rows=16, columns=8, sm_warps=20),
    DecodeTile("Int4", rows=16, columns=32, sm_warps=8, depth=2),
    DecodeTile("Int4", rows=16, columns=40, sm_warps=8, depth=2),
    DecodeTile("Int8", rows=8, columns=8, sm_warps=32),
    DecodeTile("Int8", rows=8, columns=32, sm_warps=16),
    DecodeTile("Int8", rows=8, columns=40, sm_warps=12),
    DecodeTile("Int8", rows=16, columns=32, sm_warps=8),
    DecodeTile("Fp16", rows=8, columns=8, sm_warps=32),
    DecodeTile("Fp16", rows=16, columns=8, sm_warps=20),
    DecodeTile("Fp16", rows=16, columns=32, sm_warps=8),
)

PAIR_TILES = {tile: replace(tile, entry="pair") for tile in DECODE_TILES if tile.format == "Int4"}
"""The same tiles, in a kernel that also takes a narrow fp16 layer."""

BATCH_TILES = (
    BatchTile("Int4", rows=24, columns=128, depth=4),
    BatchTile("Int4", rows=32, columns=128, depth=4),
    BatchTile("Int4", rows=32, columns=64, depth=8),
    BatchTile("Int4", rows=48, columns=128, depth=4),
    BatchTile("Int4", rows=64, columns=128, depth=4),
    BatchTile("Int4", rows=64, columns=256, depth=2),
    BatchTile("Int8", rows=32, columns=128, depth=4),
    BatchTile("Int8", rows=64, columns=256, depth=2),
)

GEMM_TILES = DECODE_TILES + tuple(PAIR_TILES.values()) + BATCH_TILES

_gate_up = partial(DecodeTile, entry="few_gate_up")
_down = partial(DecodeTile, entry="few_down")
_grouped = partial(BatchTile, entry="grouped")
EXPERT_TILES = {
    "Int4": ExpertTiles(
        gate_up=(
            _gate_up("Int4", rows=8, columns=16, sm_warps=16, depth=2),
            _gate_up("Int4", rows=8, columns=32, sm_warps=16),
        ),
        down=(
            _down("Int4", rows=8, columns=16, sm_warps=16, depth=2),
            _down("Int4", rows=16, columns=16, sm_warps=12, depth=2),
        ),
        grouped=_grouped("Int4", rows=64, columns=256, depth=1, sm_blocks=2),
    ),
    **{
        format: ExpertTiles(
            gate_up=(_gate_up(format, rows=8, columns=16, sm_warps=12),),
            down=tuple(_down(format, rows, columns=16, sm_warps=12) for rows in (8, 16)),
            grouped=_grouped(format, rows=32, columns=256, depth=1, sm_blocks=2),
        )
        for format in ("Int8", "Fp16")
    },
}
EXPERT_DISPATCH = Kernel("experts_dispatch", "turbomind/dispatch.cu", "turbomind::Dispatch", 1024)
EXPERT_COMBINE = Kernel("experts_combine", "turbomind/combine.cu", "turbomind::Combine", 128)

GEMM_REDUCE = Kernel("gemm_reduce", "turbomind/reduce.cu", "turbomind::Reduce", threads=256)
GEMM_FINISH = Kernel("gemm_finish", "turbomind/prefill.cu", "turbomind::Finish", threads=128)
GEMM_EXPAND = {
    format: Kernel(
        f"gemm_expand_{format.lower()}",
        "turbomind/prefill.cu",
        f"turbomind::Expand<turbomind::{format}>",
        threads=256,
    )
    for format in ("Int4", "Int8")
}

CACHE_FORMATS = ("Fp16", "E4m3", "E5m2")
ATTENTION_TILES = {
    (format, tile.head): tile
    for format in CACHE_FORMATS
    for tile in (
        AttentionTile(format, head=64, prefill_rows=128, decode_sm_blocks=4),
        AttentionTile(format, head=128, prefill_rows=128, decode_sm_blocks=3),
        AttentionTile(format, head=256, prefill_rows=64, decode_sm_blocks=2),
    )
}
ATTENTION_WRITE = {
    format: Kernel(
        f"attention_write_{format.lower()}",
        "attention/write.cu",
        f"attention::Write<attention::{format}>",
        threads=64,
    )
    for format in CACHE_FORMATS
}
ATTENTION_MERGE = Kernel("attention_merge", "attention/merge.cu", "attention::Merge", threads=256)

DELTANET = {
    role: Kernel(f"deltanet_{role}", f"deltanet/{role}.cu", f"deltanet::{role.title()}", *bounds)
    for role, bounds in {
        "recur": (128, 6),
        "convolve": (128, 4),
        "solve": (160, 3),
        "scan": (128, 2),
        "finish": (128, 8),
    }.items()
}


def gemm_kernels(format: str) -> list[Kernel]:
    """Every kernel that a GEMM on weights of this format may launch."""
    kernels = [tile.kernel for tile in GEMM_TILES if tile.format == format]
    if format in GEMM_EXPAND:
        kernels += [GEMM_REDUCE, GEMM_EXPAND[format], GEMM_FINISH]
    return kernels


def expert_kernels(format: str) -> list[Kernel]:
    tiles = EXPERT_TILES[format]
    few = [tile.kernel for tile in tiles.gate_up + tiles.down]
    return [*few, EXPERT_DISPATCH, tiles.grouped.kernel, EXPERT_COMBINE]


def attention_kernels(tile: AttentionTile) -> list[Kernel]:
    return [ATTENTION_WRITE[tile.format], tile.prefill, tile.decode, ATTENTION_MERGE]


KERNELS = {
    kernel.name: kernel
    for family in (
        *map(gemm_kernels, WEIGHT_FORMATS),
        *map(expert_kernels, WEIGHT_FORMATS),
        *map(attention_kernels, ATTENTION_TILES.values()),
        DELTANET.values(),
    )
    for kernel in family
}
