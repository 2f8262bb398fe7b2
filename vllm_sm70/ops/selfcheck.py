"""Known-answer checks: each kernel on the card against its PyTorch reference on the CPU.

Every problem has ragged edges. The tolerance leaves room for Volta's tensor cores, whose adder
truncates, and is a quarter of what one lost row of a long K would cost.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch.utils._pytree import tree_map_only

from vllm_sm70 import tiles
from vllm_sm70.ops import samples
from vllm_sm70.ops.attention import op as attention
from vllm_sm70.ops.attention import reference as attention_reference
from vllm_sm70.ops.attention.calls import FORMATS
from vllm_sm70.ops.deltanet import op as deltanet
from vllm_sm70.ops.deltanet import reference as deltanet_reference
from vllm_sm70.ops.experts import op as experts
from vllm_sm70.ops.experts import reference as experts_reference
from vllm_sm70.ops.experts.calls import Experts, expert_matrix, kernel_weights
from vllm_sm70.ops.gemm.plan import BatchPlan, DecodePlan, Plan, PrefillPlan
from vllm_sm70.ops.gemm.reference import linear
from vllm_sm70.ops.gemm.run import Weights, run_gemm, run_pair
from vllm_sm70.runtime.card import KernelError
from vllm_sm70.runtime.cuda import card_for
from vllm_sm70.tiles import BATCH_TILES, DECODE_TILES, GEMM_EXPAND, PAIR_TILES, Kernel

TOLERANCE = 3e-3
_CPU = torch.device("cpu")

Call = TypeVar("Call")
Compare = Callable[[torch.Tensor, torch.Tensor], None]


def _copy(call: Call, device: torch.device) -> Call:
    copied: Call = tree_map_only(torch.Tensor, lambda tensor: tensor.to(device, copy=True), call)
    return copied


@contextmanager
def _comparing(device: torch.device) -> Iterator[Compare]:
    """Gives a comparison that blames the kernels launched since the one before."""

    def compare(result: torch.Tensor, expected: torch.Tensor) -> None:
        expected = expected.float()
        error = float((result.cpu().float() - expected).norm() / expected.norm())
        if not error < TOLERANCE:
            raise KernelError(
                f"{' or '.join(dict.fromkeys(launched))} gave a wrong answer on {device} (off by "
                f"{error:.2g}). Please report this with the output of `vllm-sm70 doctor --json`."
            )
        launched.clear()

    with torch.random.fork_rng(devices=[]), card_for(device).recording() as launched:
        torch.default_generator.manual_seed(0)
        yield compare


def check_gemm(format: str, device: torch.device) -> None:
    plans: list[tuple[Plan, int]] = [
        *(
            (DecodePlan(tile, warps=2), tile.rows - 1)
            for tile in DECODE_TILES
            if tile.format == format
        ),
        *(
            (BatchPlan(tile, share=3), tile.rows + 1)
            for tile in BATCH_TILES
            if tile.format == format
        ),
        *([(PrefillPlan(columns=128), 9)] if format in GEMM_EXPAND else []),
    ]
    n, k = 270, 672
    with _comparing(device) as compare:
        stack, bias = samples.random_stack(format, 1, n, k, _CPU), torch.randn(n).half()
        matrix = expert_matrix(stack, 0)
        for index, (plan, rows) in enumerate(plans):
            x, gated = torch.randn(rows, k).half(), index % 2 == 1
            weights = kernel_weights(_copy(stack, device), gated)
            y = run_gemm(card_for(device), plan, x.to(device), weights, bias.to(device))
            compare(y, linear(x, matrix, bias, gated))
        # The fp16 layer is a part of the same matrix, so that both results weigh alike.
        wide, narrow = kernel_weights(_copy(stack, device), False), matrix[:131].half()
        for tile in (tile for tile in PAIR_TILES if tile.format == format):
            x, plain = torch.randn(tile.rows - 1, k).half(), Weights.plain(narrow.to(device))
            both = run_pair(card_for(device), DecodePlan(tile, 2), x.to(device), wide, plain)
            compare(torch.cat(both, 1), linear(x, torch.cat([matrix, narrow]), None))


def check_experts(format: str, device: torch.device) -> None:
    stack = partial(samples.random_stack, format, device=_CPU)
    with _comparing(device) as compare:
        layer = (stack(48, 192, 32), stack(48, 32, 96))
        # Enough pairs for each tile of the few-token path, then runs of every height.
        for tokens, top, used in ((1, 3, 48), (15, 4, 48), (70, 2, 9)):
            choices = torch.multinomial(
                torch.arange(1.0, used + 1).expand(tokens, -1) ** 2, top
            ).int()
            call = Experts(
                torch.randn(tokens, 32).half(), choices, torch.rand(tokens, top), None, *layer
            )
            compare(experts.experts_on_card(_copy(call, device)), experts_reference.experts(call))


def _check_in_place(
    compare: Compare, call: Any, device: torch.device, run: Any, reference: Any, *written: str
) -> None:
    on_card = _copy(call, device)
    run(on_card)
    reference(call)

    def joined(of: Any) -> torch.Tensor:
        # Each part counts alike, whatever its size.
        parts = (
            getattr(of, name).cpu().float().flatten() / getattr(call, name).float().norm()
            for name in written
        )
        return torch.cat(list(parts))

    compare(joined(on_card), joined(call))


def check_attention(dtype: torch.dtype, head: int, device: torch.device) -> None:
    with _comparing(device) as compare:
        for requests in ([(1, 5), (3, 131)], [(45, 77)]):
            write, call = samples.attention_sample(requests, 6, (48, 2, head), dtype, _CPU)
            _check_in_place(
                compare,
                write,
                device,
                attention.write_cache_on_card,
                attention_reference.write_cache,
                "cache",
            )
            _check_in_place(
                compare, call, device, attention.attend_on_card, attention_reference.attend, "out"
            )


def check_deltanet(device: torch.device) -> None:
    with _comparing(device) as compare:
        for requests in ([(1, 1), (3, 20)], [(41, 50)]):
            call = samples.deltanet_sample(requests, 1, 3, 2, _CPU)
            runs = (deltanet.deltanet_on_card, deltanet_reference.deltanet)
            _check_in_place(compare, call, device, *runs, "out", "history", "matrices")


class Check(NamedTuple):
    kernels: list[Kernel]
    run: Callable[[torch.device], None]


CHECKS = {
    **{
        f"gemm-{f}": Check(tiles.gemm_kernels(f), partial(check_gemm, f))
        for f in tiles.WEIGHT_FORMATS
    },
    **{
        f"experts-{f}": Check(tiles.expert_kernels(f), partial(check_experts, f))
        for f in tiles.WEIGHT_FORMATS
    },
    **{
        f"attention-{f}-{tile.head}": Check(
            tiles.attention_kernels(tile), partial(check_attention, dtype, tile.head)
        )
        for dtype, f in FORMATS.items()
        for tile in tiles.ATTENTION_TILES.values()
        if tile.format == f
    },
    "deltanet": Check(list(tiles.DELTANET.values()), check_deltanet),
}


def run_checks(names: Iterable[str], device: torch.device) -> int:
    """Returns how many kernels passed. They stay loaded, as a graph capture needs them."""
    checks = [CHECKS[name] for name in dict.fromkeys(names)]
    kernels = {kernel for check in checks for kernel in check.kernels}
    card_for(device).load(kernels)
    for check in checks:
        check.run(device)
    return len(kernels)
