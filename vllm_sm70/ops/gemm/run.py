"""Carries a plan out. Arguments follow the order of each kernel's `Args`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch

from vllm_sm70.ops.gemm.plan import EXPANDED_VALUES, BatchPlan, DecodePlan, Plan, PrefillPlan
from vllm_sm70.ops.gemm.prepare import PreparedWeight, bits_of
from vllm_sm70.runtime.card import Card, Fields, Launch
from vllm_sm70.tiles import CHUNK, GEMM_EXPAND, GEMM_FINISH, GEMM_REDUCE, PAIR_TILES, WARP, ceil_div


@dataclass(frozen=True)
class Weights:
    """A weight as csrc/turbomind/formats.cuh sees it."""

    format: str
    n: int
    k: int
    fields: Fields
    gated: bool = False

    @staticmethod
    def quantised(prepared: PreparedWeight) -> Weights:
        """Its tensors may have a leading dimension of experts."""
        words, scales, zeros, gated = prepared
        chunks, planes, n, _ = words.shape[-4:]
        group_shift = (chunks // scales.shape[-2]).bit_length() - 1
        fields = (words, scales, zeros, planes * n, n, chunks, group_shift)
        return Weights(f"Int{bits_of(words)}", n, chunks * CHUNK, fields, gated)

    @staticmethod
    def plain(weight: torch.Tensor) -> Weights:
        n, k = weight.shape[-2:]
        return Weights("Fp16", n, k, (weight, None, None, weight.stride(-2) // 8, n, k // CHUNK, 0))


def has_aligned_rows(matrix: torch.Tensor) -> bool:
    """Whether a kernel can read this fp16 matrix 16 bytes at a time."""
    return matrix.stride(1) == 1 and matrix.stride(0) % 8 == 0 and matrix.data_ptr() % 16 == 0


@contextmanager
def fp32_sums() -> Iterator[None]:
    """By default torch lets cuBLAS add the parts of a split K in fp16."""
    settings = torch.backends.cuda.matmul
    allowed = settings.allow_fp16_reduced_precision_reduction
    settings.allow_fp16_reduced_precision_reduction = False
    try:
        yield
    finally:
        settings.allow_fp16_reduced_precision_reduction = allowed


def run_gemm(
    card: Card, plan: Plan, x: torch.Tensor, weights: Weights, bias: torch.Tensor | None
) -> torch.Tensor:
    # Workspaces come from torch's allocator, which hands the same block to each call on a stream,
    # keeps streams and graphs apart, and lets vLLM's memory profile see them.
    y, output = new_output(x, len(x), weights, bias)
    match plan:
        case DecodePlan():
            card.launch(plan.launch(weights.n), *activations(x), *weights.fields, *output)
        case BatchPlan():
            _batch(card, plan, x, weights, output)
        case PrefillPlan():
            _prefill(card, plan, x, weights, output)
    return y


def run_pair(
    card: Card, plan: DecodePlan, x: torch.Tensor, wide: Weights, narrow: Weights
) -> tuple[torch.Tensor, torch.Tensor]:
    """The plan is that of the wide layer alone."""
    launch = DecodePlan(PAIR_TILES[plan.tile], plan.warps).launch(wide.n)
    launch = replace(launch, grid=(launch.grid[0] + ceil_div(narrow.n, 8), 1, 1))
    rows = activations(x)
    (first, to_first), (second, to_second) = (new_output(x, len(x), w) for w in (wide, narrow))
    card.launch(launch, *rows, *wide.fields, *to_first, *rows, *narrow.fields, *to_second)
    return first, second


def activations(x: torch.Tensor) -> Fields:
    if not has_aligned_rows(x):
        x = x.clone(memory_format=torch.contiguous_format)
    return x, x.stride(0) // 8, len(x)


def new_output(
    like: torch.Tensor, rows: int, weights: Weights, bias: torch.Tensor | None = None
) -> tuple[torch.Tensor, Fields]:
    y = like.new_empty(rows, weights.n // 2 if weights.gated else weights.n)
    return y, (y, y.shape[1], None if bias is None else bias.contiguous(), weights.n, weights.gated)


def _batch(card: Card, plan: BatchPlan, x: torch.Tensor, w: Weights, output: Fields) -> None:
    tile, m = plan.tile, len(x)
    tiles, stages = ceil_div(w.n, tile.columns), tile.stages(w.k)
    blocks = ceil_div(tiles * stages, plan.share)
    cuts_tiles = blocks > 1 and plan.share % stages != 0
    partials = x.new_empty(blocks, 2, m, tile.columns, dtype=torch.float32) if cuts_tiles else None
    shares = (partials, plan.share, stages, tiles, tile.columns, m)
    grid = (blocks, ceil_div(m, tile.rows), 1)
    launch = Launch(tile.kernel, grid, tile.kernel.threads, tile.shared_bytes)
    card.launch(launch, *activations(x), *w.fields, *output, *shares)
    if cuts_tiles:
        grid = (blocks - 1, ceil_div(m * tile.columns, 4 * GEMM_REDUCE.threads), 1)
        card.launch(Launch(GEMM_REDUCE, grid, GEMM_REDUCE.threads), *shares, *output)


def expand(card: Card, weights: Weights, first_column: int, matrix: torch.Tensor) -> None:
    """Fills an fp16 [columns, K] matrix, whose columns are a multiple of 32."""
    kernel = GEMM_EXPAND[weights.format]
    grid = (ceil_div(weights.k, 8 * WARP), len(matrix) // WARP, 1)
    launch = Launch(kernel, grid, kernel.threads, shared_bytes=16 * WARP * (WARP + 1))
    card.launch(launch, *weights.fields, matrix, first_column)


def _prefill(card: Card, plan: PrefillPlan, x: torch.Tensor, w: Weights, output: Fields) -> None:
    buffer = x.new_empty(EXPANDED_VALUES)
    for first in range(0, w.n, plan.columns):
        columns = min(plan.columns, WARP * ceil_div(w.n - first, WARP))
        matrix = buffer[: columns * w.k].view(columns, w.k)
        expand(card, w, first, matrix)
        with fp32_sums():
            sums = torch.mm(x, matrix.T)
        grid = (len(x), ceil_div(columns, 8 * GEMM_FINISH.threads), 1)
        launch = Launch(GEMM_FINISH, grid, GEMM_FINISH.threads)
        card.launch(launch, sums, columns // 8, first, *output)
