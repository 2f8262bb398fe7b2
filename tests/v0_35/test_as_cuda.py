"""vLLM's CUDA branches and its GPU runner on torch 2.10, and the audit of their Triton kernels."""

import json
import os
import re
import subprocess
import sys
from contextlib import contextmanager

import pytest
import torch

from tests.audit.test_what_runs import exercise
from tests.audit.verdict import triton_faults
from tests.support.block_drafter import block_drafts
from tests.support.bypasses import assert_no_bypass
from tests.support.checkpoints import Checkpoint
from tests.support.models import ECHO
from tests.support.serving import (
    ROOT,
    TOLERANCE,
    assert_prompt_logprobs,
    complete,
    distance,
    metric,
    post,
    prompt,
    serve,
)
from vllm_sm70.cli.server import ServerError
from vllm_sm70.models.draft_schedule import speculative_config

pytestmark = pytest.mark.served

SMALL_IMAGES = json.dumps({"size": {"shortest_edge": 64 * 64, "longest_edge": 128 * 128}})


@contextmanager
def computing(server):
    post(server, "/collective_rpc", method="compute_the_model", args=["on"])
    yield
    post(server, "/collective_rpc", method="compute_the_model", args=["off"])


def builds(server):
    """Rank 0's so far."""
    return json.loads(post(server, "/collective_rpc", method="triton_builds")["results"][0])


def assert_a_clean_log(server):
    assert not re.findall(
        r".*(?:ERROR|Traceback|Cannot use|FlashAttention|Failed to import).*", server.output()
    )


def assert_they_suit_a_v100(noted, scratch):
    """The first build of each kernel, or with EVERY_TRITON_BUILD=1 all, which takes minutes."""
    first = {name: [module, name, build] for module, name, build in reversed(noted)}
    chosen = noted if os.environ.get("EVERY_TRITON_BUILD") else list(first.values())
    files = scratch / "builds.json", scratch / "kernels.json"
    files[0].write_text(json.dumps(chosen))
    command = [sys.executable, "-m", "tests.support.as_cuda.assemble", *files]
    subprocess.run(command, cwd=ROOT, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, check=True)
    kernels = json.loads(files[1].read_text())
    print(f"{len(kernels)} builds of {len(first)} kernels:", *first)
    assert [fault for kernel in kernels for fault in triton_faults(kernel, scratch)] == []


def test_the_hybrid_with_drafts_prefix_caching_and_images(tmp_path):
    checkpoint = Checkpoint(tmp_path, "hybrid")
    drafts = speculative_config(3, 8)
    drafts["num_speculative_tokens_per_batch_size"] = [(1, 2, 3), (3, 8, 0)]
    flags = [f"--speculative-config={json.dumps(drafts)}"]
    flags += ["--enable-prefix-caching", "--max-num-batched-tokens=128"]
    flags += [f"--mm-processor-kwargs={SMALL_IMAGES}", '--limit-mm-per-prompt={"video": 0}']
    with serve(checkpoint.folder, "as_cuda", *flags) as server:
        when_ready = builds(server)
        with computing(server):
            # Two chunks, each smaller than a page of 256, and drafts that cross into the next.
            first = [*prompt(249), ECHO]
            answer = complete(server, first, 12)
            assert distance(checkpoint, first, answer) < TOLERANCE
            # The page that accepted drafts stepped out of must give the state at its end.
            second = first + answer["choices"][0]["token_ids"][:9] + prompt(6)
            answer = complete(server, second, 3)
            assert answer["usage"]["prompt_tokens_details"]["cached_tokens"] == 256
            assert distance(checkpoint, second, answer) < TOLERANCE
            # Three streams get no drafts, and the drafter rests.
            answer = complete(server, [prompt(length) for length in (3, 4, 5)], 4)
            assert distance(checkpoint, prompt(3), answer) < TOLERANCE
            assert_prompt_logprobs(server, checkpoint, (2, 5))
        (drafted,) = metric(server, "spec_decode_num_draft_tokens_total")
        assert 0 < sum(metric(server, "spec_decode_num_accepted_tokens_total")) < drafted
        exercise(server, [(64, 96), (128, 128)], tokens=2, longest=20)
        noted = builds(server)
        assert_a_clean_log(server)
        assert_no_bypass(*post(server, "/collective_rpc", method="bypasses")["results"])
        # A prompt's chunk, a round of drafts, and the drafter's own steps.
        graphs = json.loads(post(server, "/collective_rpc", method="replayed_graphs")["results"][0])
        model, drafter = "ModelCudaGraphManager", "SpeculatorCudaGraphManager"
        assert all(g in graphs for g in ([model, 128, None], [model, 4, 4], [drafter, 1, 1]))
    assert [name for _, name, _ in noted[len(when_ready) :]] == []
    assert_they_suit_a_v100(noted, tmp_path)


def test_block_drafts(tmp_path):
    checkpoint = Checkpoint(tmp_path, "hybrid")
    flags = [block_drafts(tmp_path, 15), "--language-model-only", "--max-num-seqs=2"]
    with serve(checkpoint.folder, "as_cuda", *flags, "--max-num-batched-tokens=64") as server:
        with computing(server):
            for tokens, count in (([*prompt(20), ECHO], 20), (prompt(9), 3)):
                assert distance(checkpoint, tokens, complete(server, tokens, count)) < TOLERANCE
        (rounds,) = metric(server, "spec_decode_num_drafts_total")
        assert 0 < min(metric(server, "spec_decode_num_accepted_tokens_per_pos_total")) < rounds
        assert "slower Triton kernel" not in server.output()
        assert_a_clean_log(server)


def test_experts_on_two_ranks_until_an_all_reduce_fails(tmp_path):
    checkpoint, tokens = Checkpoint(tmp_path, "hybrid_moe"), prompt(9)
    flags = ["--language-model-only", "--max-num-batched-tokens=32", "--max-num-seqs=2"]
    flags += ["--worker-extension-cls=tests.support.pushing.WatchedWithoutACard"]
    with serve(checkpoint.folder, "as_cuda", *flags, tp=2) as server:
        post(server, "/collective_rpc", method="start_watch")
        post(server, "/collective_rpc", method="compute_the_model", args=["on"])
        assert distance(checkpoint, tokens, complete(server, tokens, 4)) < 0.05
        # Two in each of the three layers.
        assert "6 all-reduces are part of the norms" in server.output()
        assert_a_clean_log(server)

        post(server, "/collective_rpc", method="fail_a_sum_in_the_next_step")
        with pytest.raises(AssertionError, match="InternalServerError"):
            complete(server, tokens, 1)
        assert server.process.wait(60) != 0
        last = server.output().splitlines()[-1]
        assert last.startswith("rank 1: its part") and "--disable-custom-all-reduce" in last


def test_a_dense_model_with_an_8_bit_cache(tmp_path):
    checkpoint, tokens = Checkpoint(tmp_path, "llama"), prompt(40)
    checkpoint.use_8_bit_cache(torch.float8_e4m3fn)
    flags = ["--kv-cache-dtype=fp8", "--max-num-batched-tokens=32", "--max-num-seqs=2"]
    with serve(checkpoint.folder, "as_cuda", *flags) as server, computing(server):
        assert distance(checkpoint, tokens, complete(server, tokens, 4)) < 0.05
        assert_a_clean_log(server)


def test_a_compiled_op_is_refused_by_name_before_ready(tmp_path):
    folder = Checkpoint(tmp_path, "qwen3_moe").plain
    refusal = r"\n_moe_C::\w+: this model or a flag needs this compiled op.*\n$"
    with (
        pytest.raises(ServerError, match=refusal),
        serve(folder, "as_cuda", "--moe-backend=triton"),
    ):
        pass
