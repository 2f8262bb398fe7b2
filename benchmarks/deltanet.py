"""`make bench-deltanet`: our DeltaNet core beside the ceilings and vLLM's FLA kernels."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from importlib import import_module

import torch
from torch.nn.functional import pad

from benchmarks.report import Report, Row
from benchmarks.timing import Ceilings, microseconds, require, rotation
from benchmarks.twin import DEVICE, leaving_out, use_timing_card
from vllm_sm70.ops.deltanet import reference
from vllm_sm70.ops.deltanet.calls import HEAD, DeltaNet
from vllm_sm70.ops.deltanet.check import deltanet_sample
from vllm_sm70.ops.deltanet.op import deltanet
from vllm_sm70.ops.deltanet.tiles import DELTANET
from vllm_sm70.ops.requests import DECODE_TOKENS, BatchMix
from vllm_sm70.plugin.compat.releases import installed

FLA = {
    "0.19.1": "vllm.model_executor.layers.fla.ops",
    "0.35.0": "vllm.third_party.flash_linear_attention.ops",
}
KEY_HEADS = 8
STATE_BYTES = KEY_HEADS * 3 * HEAD * HEAD * 4
random = partial(torch.randn, device=DEVICE, dtype=torch.float16)


def problem(requests: int, tokens: int, group: int, drafts: int = 0) -> DeltaNet:
    """With drafts, every run also replays that many."""
    return deltanet_sample([(tokens, tokens + 100)] * requests, KEY_HEADS, group, drafts, DEVICE)


def one_step(calls: list[DeltaNet]) -> list[DeltaNet]:
    """Layers have their own weights, states and inputs, but share what describes the batch."""
    batch = ("pages", "arrivals", "starts", "lengths")
    return [call._replace(**{name: getattr(calls[0], name) for name in batch}) for call in calls]


def check_results() -> None:
    for call in (problem(2, 200, 2), problem(3, 1, 3), problem(3, 4, 3, drafts=3)):
        wanted = call._replace(
            out=call.out.clone(), history=call.history.clone(), matrices=call.matrices.clone()
        )
        deltanet(call)
        reference.deltanet(wanted)
        require("DeltaNet's output", call.out, wanted.out, 2e-3)
        require("DeltaNet's state", call.matrices, wanted.matrices, 2e-3)


def time_fla_prefill(call: DeltaNet) -> float:
    from vllm.triton_utils.allocation import set_triton_allocator

    set_triton_allocator(DEVICE)
    tokens, heads = len(call.out), len(call.a_log)
    q, k = random(2, 1, tokens, KEY_HEADS, HEAD)
    gates = {
        "g": -random(1, tokens, heads).float().abs(),
        "beta": random(1, tokens, heads).sigmoid(),
    }
    run = partial(
        import_module(FLA[installed()]).chunk_gated_delta_rule,
        q,
        k,
        **gates,
        initial_state=call.matrices,
        output_final_state=True,
        cu_seqlens=call.starts,
        use_qk_l2norm_in_kernel=True,
    )
    return microseconds(run, random(4, 1, tokens, heads, HEAD).unbind())


def time_fla_decode(calls: list[DeltaNet]) -> float:
    first = calls[0]
    # vLLM 0.35's kernel skips a request whose page is 0.
    states = [torch.cat([call.matrices[:1], call.matrices]) for call in calls]
    run = partial(
        import_module(FLA[installed()]).fused_recurrent_gated_delta_rule_packed_decode,
        mixed_qkv=random(len(first.out), len(first.taps)),
        a=first.a.flatten(1),
        b=first.b.flatten(1),
        A_log=first.a_log,
        dt_bias=first.dt_bias,
        scale=HEAD**-0.5,
        out=first.out.view(len(first.out), 1, -1, HEAD),
        ssm_state_indices=first.pages[:, 0] + 1,
        use_qk_l2norm_in_kernel=True,
    )
    return microseconds(lambda state: run(initial_state=state), states)


def prefill() -> Iterator[Row]:
    for group in (2, 3):
        calls = [problem(1, 4096, group) for _ in range(12)]
        whole = microseconds(deltanet, calls)
        with leaving_out(DELTANET["convolve"]):
            core = microseconds(deltanet, calls)
        yield {
            "value heads": KEY_HEADS * group,
            "ours": whole,
            "without the convolution": core,
            "FLA, without convolution and norm": time_fla_prefill(calls[0]),
        }


def layers(requests: int, tokens: int, drafts: int = 0) -> list[DeltaNet]:
    count = rotation(requests * STATE_BYTES)
    return one_step([problem(requests, tokens, 3, drafts) for _ in range(count)])


def decode(ceilings: Ceilings) -> Iterator[Row]:
    for requests, drafts in ((1, 0), (8, 0), (32, 0), (1, 3), (1, 7), (1, 15), (8, 3), (32, 3)):
        calls = layers(requests, 1 + drafts, drafts)
        time = microseconds(deltanet, calls)
        yield {
            "requests": requests,
            "drafts": drafts,
            "ours": time,
            "% of copy bandwidth": 0.2 * requests * STATE_BYTES / time / ceilings.copy_gb_s,
            "FLA, without convolution and norm": None if drafts else time_fla_decode(calls),
        }


def in_a_graph_for_any_batch(calls: list[DeltaNet], requests: int) -> list[DeltaNet]:
    first, more = calls[0], requests - len(calls[0].lengths)
    padded = first._replace(
        pages=pad(first.pages, (0, 0, 0, more), value=first.padding_page),
        starts=pad(first.starts, (0, more), value=len(first.out)),
        lengths=pad(first.lengths, (0, more)),
    )
    mix = BatchMix(DECODE_TOKENS, prefills=True)
    return [call._replace(**mix._asdict()) for call in one_step([padded, *calls[1:]])]


def padding() -> Iterator[Row]:
    for tokens in (1, 100):
        calls = layers(1, tokens)
        yield {
            "tokens of one request": tokens,
            "its own launches": microseconds(deltanet, calls),
            "in a graph for 64 requests": microseconds(
                deltanet, in_a_graph_for_any_batch(calls, 64)
            ),
        }


def main() -> None:
    check_results()
    report = Report("deltanet", use_timing_card())
    ceilings = Ceilings.measure()
    report.add("Ceilings", [asdict(ceilings)])
    report.add("Decode, the 27B at TP=2, µs", decode(ceilings))
    report.add("The cost of a graph that serves any batch, µs", padding())
    report.add("Prefill of 4,096 tokens, µs. FLA has this card's own tensor cores", prefill())


if __name__ == "__main__":
    main()
