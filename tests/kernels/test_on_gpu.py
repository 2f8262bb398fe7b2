"""What only a GPU shows: real shapes, graphs, streams, memory and cubins."""

import shutil

import pytest
import torch

from benchmarks.shapes import qwen_27b
from build_support.sass import run_tool
from tests.kernels.test_gemm import TOLERANCE, check, tile_name
from tests.support.weights import Quantised, relative_error
from vllm_sm70.ops import awq_gemm_sm70, awq_sm70_prepare
from vllm_sm70.ops.gemm.op import paired_linear
from vllm_sm70.ops.gemm.plan import (
    BatchPlan,
    DecodePlan,
    decode_warps,
    plan_prefill,
    stream_k_stages,
)
from vllm_sm70.ops.gemm.tiles import BATCH_TILES, DECODE_TILES, gemm_kernels
from vllm_sm70.runtime import built, cuda
from vllm_sm70.runtime.kernel import V100_SMS
from vllm_sm70.weights import GROUP_SIZES
from vllm_sm70.weights.fp16 import FP16
from vllm_sm70.weights.integer import INT4
from vllm_sm70.weights.packing import Packing
from vllm_sm70.weights.stored import InputOrder, Slice, StoredMatrix, StoredWeight

pytestmark = pytest.mark.gpu

SHAPES = [*qwen_27b(1), *qwen_27b(2), *qwen_27b(4), (96, 5120), (24, 5120), (7168, 5120)]


@pytest.mark.parametrize("tile", DECODE_TILES + BATCH_TILES, ids=tile_name)
def test_every_tile_at_the_27b_shapes(tile, gpu):
    for index, (n, k) in enumerate(SHAPES):
        if tile in DECODE_TILES:
            plan = DecodePlan(tile, decode_warps(tile, n, k, V100_SMS))
        else:
            plan = BatchPlan(tile, stream_k_stages(tile, tile.rows, n, k, V100_SMS))
        check(plan, tile.format, tile.rows, n, k, GROUP_SIZES[index % 3], gpu)


def test_prefill_at_the_27b_shapes(gpu):
    for n, k in SHAPES:
        check(plan_prefill(n, k), "Int4", 700, n, k, 32, gpu)


@pytest.mark.parametrize("tp", [1, 2, 4])
def test_deltanets_projections_at_the_27b_shapes(tp, gpu):
    wide = Quantised.random(16384 // tp, 5120, device=gpu)
    prepared, matrix = wide.prepared(), wide.matrix()
    narrow = torch.randn(96 // tp, 5120, device=gpu).half()
    for m in (1, 16):
        x = torch.randn(m, 5120, device=gpu).half()
        first, second = paired_linear(x, prepared, FP16.of(narrow))
        assert relative_error(first, x.double() @ matrix) < TOLERANCE
        assert relative_error(second, x.double() @ narrow.double().T) < TOLERANCE


def random_layer(n, k, device):
    weight = Quantised.random(n, k, device=device)
    awq = weight.awq()
    return awq_sm70_prepare(awq.qweight, awq.scales, awq.qzeros, 32), weight.matrix()


def test_graphs_of_each_regime_replay_in_turn(gpu):
    prepared, matrix = random_layer(1000, 2048, gpu)
    compiled, captured = (
        torch.compile(awq_gemm_sm70, fullgraph=True, dynamic=True, backend="aot_eager"),
        [],
    )
    pool = torch.cuda.graph_pool_handle()
    for m in (600, 40, 4):
        x, graph = torch.zeros(m, 2048, device=gpu).half(), torch.cuda.CUDAGraph()
        compiled(x, prepared)
        with torch.cuda.graph(graph, pool):
            captured.append((x, graph, compiled(x, prepared)))
    for x, graph, y in captured * 2:
        x.normal_()[-1] = torch.nan  # A padding row.
        graph.replay()
        assert torch.equal(y[:-1], awq_gemm_sm70(x, prepared)[:-1])
        assert relative_error(y[:-1], x[:-1].double() @ matrix) < TOLERANCE


def test_two_streams_share_no_workspace(gpu):
    prepared, _ = random_layer(1000, 8192, gpu)
    inputs = [torch.randn(m, 8192, device=gpu).half() for m in (40, 40, 600, 600)]
    alone = [awq_gemm_sm70(x, prepared) for x in inputs]
    streams, results = [torch.cuda.Stream() for _ in inputs], []
    torch.cuda.synchronize()
    for x, stream in zip(inputs * 10, streams * 10, strict=True):
        with torch.cuda.stream(stream):
            results.append(awq_gemm_sm70(x, prepared))
    torch.cuda.synchronize()
    assert all(map(torch.equal, results, alone * 10))


def test_preparing_the_largest_layer_needs_under_512_mib(gpu):
    n, k = qwen_27b(1)[0]
    # As compressed-tensors stores it.
    values = StoredMatrix(torch.ones(n, k // 8, dtype=torch.int32), Packing(4))
    scales = StoredMatrix(torch.ones(n, k // 32, dtype=torch.bfloat16))
    zeros = StoredMatrix(
        torch.ones(n // 8, k // 32, dtype=torch.int32), Packing(4), packed_rows=True
    )
    stored = StoredWeight("layer", INT4, n, k, 32, values, scales, zeros)
    whole = Slice(torch.arange(n), 0, InputOrder.of(stored.groups()))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    prepared = INT4.prepare(stored, whole, gpu).interleaved()
    kept = torch.cuda.memory_allocated() - before
    assert prepared.nbytes <= kept <= 0.60 * n * k + (3 << 20)  # The allocator rounds up.
    assert torch.cuda.max_memory_allocated() - before - kept <= 512 << 20


def test_the_cubin_branch_of_the_loader(gpu, tmp_path, monkeypatch):
    card = cuda.CudaCard(0)
    for kernel in gemm_kernels("Fp16"):
        ptx, cubin = built.IMAGES / f"{kernel.name}.ptx", tmp_path / f"{kernel.name}.cubin"
        run_tool("ptxas", "-arch=sm_{}{}".format(*card.capability), ptx, "-o", cubin)
        shutil.copy(ptx.with_suffix(".json"), tmp_path)
    card.image_suffix = ".cubin"
    monkeypatch.setattr(built, "IMAGES", tmp_path)
    monkeypatch.setitem(cuda.cards, gpu, card)
    tile = next(tile for tile in DECODE_TILES if tile.format == "Fp16")
    check(DecodePlan(tile, 4), "Fp16", 3, 100, 512, 32, gpu)
