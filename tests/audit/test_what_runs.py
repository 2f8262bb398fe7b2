"""Serves each family on a GPU, and holds all that it compiled and launched against a V100."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.audit.verdict import faults, graph_ops
from tests.support.checkpoints import Checkpoint
from tests.support.serving import complete, image_question, post, prompt, serve
from vllm_sm70.plugin.compat.releases import installed

pytestmark = pytest.mark.gpu

MTP = f"--speculative-config={json.dumps({'method': 'mtp', 'num_speculative_tokens': 3})}"
CASES = {
    "hybrid": (2, [MTP, "--enable-prefix-caching"], {"deltanet_scan", "gemm_pair_int4_8x8x1"}),
    "granite": (1, [], {"attention_decode_fp16_128", "attention_prefill_fp16_128"}),
    "qwen3": (1, [], {"attention_decode_fp16_128", "gemm_expand_int4"}),
    "hybrid_moe": (1, ["--language-model-only"], {"experts_dispatch", "deltanet_recur"}),
}
VLLMS_DRAWS = re.compile("_topk_topp_kernel|rejection_random_sample")
SAMPLING = [
    {},
    {"temperature": 1},
    {"temperature": 1, "top_k": 5},
    {"temperature": 1, "top_p": 0.8, "seed": 1},
    {"temperature": 0.7, "top_k": 20, "top_p": 0.9, "logprobs": 5},
    {"repetition_penalty": 1.2, "frequency_penalty": 1, "presence_penalty": 1},
    {"prompt_logprobs": 1, "logprobs": 20},
    {"structured_outputs": {"regex": "[a-z]{40}"}},
]


def exercise(server, images, tokens=6, longest=700):
    """Each option alone, on eight requests at once, and beside all the others."""
    for options in SAMPLING:
        complete(server, prompt(16), tokens, **options)
        complete(server, [prompt(length) for length in range(1, 9)], tokens, **options)
    with ThreadPoolExecutor(len(SAMPLING)) as pool:
        list(pool.map(lambda each: complete(server, prompt(longest), tokens + 3, **each), SAMPLING))
    for size in images:
        post(server, "/v1/chat/completions", messages=image_question(*size)[1], max_tokens=4)


@pytest.mark.parametrize("family", CASES)
def test_nothing_runs_that_a_v100_cannot(family, gpu, tmp_path):
    tp, flags, ours = CASES[family]
    flags = [*flags, "--worker-extension-cls=tests.audit.recorder.Recorder"]
    flags.append("--max-num-batched-tokens=1024")
    with serve(Checkpoint(tmp_path, family).folder, "ptx", *flags, tp=tp) as server:
        post(server, "/collective_rpc", method="start_recording")
        exercise(server, [(256, 320), (288, 288)] if family == "hybrid" else [])
        results = post(server, "/collective_rpc", method="stop_recording")["results"]
    graphs = "".join(file.read_text() for file in tmp_path.rglob("rank_0_0/*/computation_graph.py"))
    ops, records = graph_ops(graphs), [json.loads(result) for result in results]
    print("ops:", dict(ops), "kernels:", *(name[:120] for name in records[0]["launched"]), sep="\n")
    found = [fault for record in records for fault in faults(record, graphs, tmp_path)]
    assert not found, "\n".join(found)
    # vLLM 0.35 runs Qwen3.5 without torch.compile.
    if installed() == "0.19.1" or "hybrid" not in family:
        assert ops["sm70.linear"] and (ops["sm70.reduce_and_normalise"] > 0) == (tp > 1)
        assert not ops["vllm.all_reduce"], "each belongs in the norm that follows it"
    else:
        assert not graphs
    assert len(records) == tp
    for record in records:
        assert record["triton"] and ours | {"sampler_pick"} <= set(record["launched"])
        assert not [name for name in record["launched"] if VLLMS_DRAWS.search(name)]
