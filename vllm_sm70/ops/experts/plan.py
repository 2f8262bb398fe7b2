"""Chooses the tiles for a few tokens: a pure function of the shapes and the SM count."""

from __future__ import annotations

from vllm_sm70.ops.gemm.plan import DecodePlan, decode_warps
from vllm_sm70.tiles import DecodeTile, ceil_div


def plan_few(tiles: tuple[DecodeTile, ...], tokens: int, n: int, k: int, sms: int) -> DecodePlan:
    """`n` and `k` count all the experts that the tokens could have chosen."""
    tile = next(tile for tile in tiles if tile.rows == 8 * ceil_div(tokens, 8))
    return DecodePlan(tile, decode_warps(tile, n, k, sms))
