"""The experts' table of kernels, on the GEMM's two main loops."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial

from vllm_sm70.ops.gemm.tiles import FOUR_BITS, BatchTile, DecodeTile, format_header
from vllm_sm70.runtime.kernel import WARP, Kernel

MOST_EXPERTS = 512
"""On one rank."""
MOST_CHOICES = 16
"""The largest top-k."""

ACTIVE_EXPERT, ROW_TILE = "turbomind::ActiveExpert", "turbomind::RowTile"
"""The structs of csrc/turbomind/experts/routing.cuh that pass from one launch to the next."""

_LIMITS = (("turbomind::kMostExperts", MOST_EXPERTS), ("turbomind::kMostChoices", MOST_CHOICES))


@dataclass(frozen=True)
class GroupedTiles:
    """The tiles of the two grouped GEMMs, which have the same height."""

    gate_up: BatchTile
    down: BatchTile
    most_pairs: float = math.inf
    """Of an average expert, beyond which the next tiles are faster."""


@dataclass(frozen=True)
class ExpertTiles:
    """The tiles of one weight format."""

    gate_up: tuple[DecodeTile, ...]
    down: tuple[DecodeTile, ...]
    grouped: tuple[GroupedTiles, ...]


def _for_both(tile: BatchTile) -> GroupedTiles:
    return GroupedTiles(tile, tile)


_gate_up = partial(DecodeTile, entry="experts/few_gate_up", constants=_LIMITS)
_down = partial(DecodeTile, entry="experts/few_down", constants=_LIMITS)
_grouped = partial(BatchTile, entry="experts/grouped")


def _four_bit_tiles(format: str) -> ExpertTiles:
    return ExpertTiles(
        gate_up=(
            _gate_up(format, rows=8, columns=16, sm_warps=16, depth=2),
            _gate_up(format, rows=8, columns=32, sm_warps=16),
        ),
        down=(
            _down(format, rows=8, columns=16, sm_warps=16, depth=2),
            _down(format, rows=16, columns=16, sm_warps=12, depth=2),
        ),
        grouped=(
            GroupedTiles(
                _grouped(format, rows=8, columns=64, depth=4, slice_chunks=2, sm_blocks=4),
                _grouped(format, rows=8, columns=256, depth=1, slice_chunks=2, sm_blocks=4),
                most_pairs=4,
            ),
            GroupedTiles(
                _grouped(format, rows=32, columns=128, depth=2, sm_blocks=3),
                _grouped(format, rows=32, columns=256, depth=1, sm_blocks=3),
                most_pairs=32,
            ),
            _for_both(_grouped(format, rows=64, columns=256, depth=1, sm_blocks=2)),
        ),
    )


def _wider_tiles(format: str) -> ExpertTiles:
    return ExpertTiles(
        gate_up=(_gate_up(format, rows=8, columns=16, sm_warps=12),),
        down=tuple(_down(format, rows, columns=16, sm_warps=12) for rows in (8, 16)),
        grouped=(_for_both(_grouped(format, rows=32, columns=256, depth=1, sm_blocks=2)),),
    )


EXPERT_TILES = {
    **{format: _four_bit_tiles(format) for format in FOUR_BITS},
    **{format: _wider_tiles(format) for format in ("Int8", "Fp8", "Fp16")},
}
"""Every format has grouped tiles of 32 rows, so that the two projections may differ in format."""
EXPERT_DISPATCH = Kernel(
    "experts_dispatch",
    "turbomind/experts/dispatch.cu",
    "turbomind::Dispatch",
    1024,
    measured_types=(ROW_TILE, ACTIVE_EXPERT),
)
EXPERT_COMBINE = Kernel(
    "experts_combine", "turbomind/experts/combine.cu", "turbomind::Combine", 128
)

ROUTE_ROWS, ROUTE_COLUMNS, ROUTE_BLOCKS = 8, 32, 2


def _route_kernel(format: str, experts: int) -> Kernel:
    entry = f"turbomind::RouteAndDown<turbomind::{format}, {experts // WARP}>"
    sizes = {"kRows": ROUTE_ROWS, "kColumns": ROUTE_COLUMNS, "kRouteBlocks": ROUTE_BLOCKS}
    return Kernel(
        f"gemm_route_{format.lower()}_{experts}",
        "turbomind/experts/route.cu",
        entry,
        threads=ROUTE_ROWS // ROUTE_BLOCKS * WARP,
        blocks=3,
        headers=(format_header(format),),
        constants=tuple((f"{entry}::{name}", size) for name, size in sizes.items()),
    )


ROUTE_KERNELS = {
    format: {experts: _route_kernel(format, experts) for experts in (256, 512)}
    for format in ("Int4", "Fp16")
}
"""Top k beside a shared expert's down projection: by its format, and by the most experts."""


def expert_kernels(format: str) -> list[Kernel]:
    tiles = EXPERT_TILES[format]
    few = [tile.kernel for tile in tiles.gate_up + tiles.down]
    grouped = [tile.kernel for both in tiles.grouped for tile in (both.gate_up, both.down)]
    return [*few, EXPERT_DISPATCH, *dict.fromkeys(grouped), EXPERT_COMBINE]


KERNELS = [kernel for format in EXPERT_TILES for kernel in expert_kernels(format)]
KERNELS += [kernel for kernels in ROUTE_KERNELS.values() for kernel in kernels.values()]
