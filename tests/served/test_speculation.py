"""The hybrid with and without prefix caching and drafts. vLLM's CPU runner has no speculation."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.block_drafter import block_drafts
from tests.support.checkpoints import Checkpoint
from tests.support.models import ECHO
from tests.support.serving import (
    TOLERANCE,
    assert_prompt_logprobs,
    complete,
    distance,
    metric,
    prompt,
    serve,
    worst_distance,
)
from tests.support.writers import Compressed
from vllm_sm70.plugin.compat.releases import installed

pytestmark = pytest.mark.gpu

IS_0_35 = installed() != "0.19.1"

CASES = {
    "plain": (None, False),
    "cached": (None, True),
    "mtp-3": ({"method": "mtp", "num_speculative_tokens": 3}, False),
    "mtp-7-cached-quantised": ({"method": "mtp", "num_speculative_tokens": 7}, True),
    "mtp-1-cached": ({"method": "mtp", "num_speculative_tokens": 1}, True),
    "ngram": (
        {
            "method": "ngram",
            "num_speculative_tokens": 3,
            "prompt_lookup_max": 3,
            "prompt_lookup_min": 1,
        },
        False,
    ),
}
if IS_0_35:
    CASES["dflash-15-cached"] = ({"method": "dflash", "num_speculative_tokens": 15}, True)


@pytest.mark.parametrize("case", CASES)
def test_the_hybrid_stays_exact(case, gpu, tmp_path):
    speculation, caching = CASES[case]
    special = {r"mtp\.layers": Compressed()} if "quantised" in case else {}
    checkpoint = Checkpoint(tmp_path, "hybrid", special=special)
    with checkpoint.editing_config() as config:
        config["quantization_config"]["ignore"].remove("mtp.fc")  # It stays plain all the same.
    flags = ["--language-model-only", f"--{'' if caching else 'no-'}enable-prefix-caching"]
    if "dflash" in case:
        flags.append(block_drafts(tmp_path, speculation["num_speculative_tokens"]))
    elif speculation:
        flags.append(f"--speculative-config={json.dumps(speculation)}")
    step = 1 + (speculation or {}).get("num_speculative_tokens", 0)

    with serve(checkpoint.folder, "ptx", *flags) as server:
        assert worst_distance(server, checkpoint) < TOLERANCE
        # Short enough for a CUDA graph, whose memory a drafter's graphs share.
        assert_prompt_logprobs(server, checkpoint, (2, 5, 9))
        # Alone, a prompt or last chunk of one step's length replays the decode graph. The long
        # answers cross pages, and the last prompt finds the one before it in the cache.
        for tokens, count in (
            (prompt(step), 30),
            (prompt(512 + step), 30),
            (prompt(150), 300),
            ([*prompt(190), ECHO], 60),
            (prompt(1000), 8),
            (prompt(1000) + prompt(9), 30),
        ):
            answer = complete(server, tokens, count)
            assert distance(checkpoint, tokens, answer) < TOLERANCE, len(tokens)
        cached = (answer["usage"]["prompt_tokens_details"] or {}).get("cached_tokens", 0)
        assert (cached > 0) == caching
        if speculation:
            (drafts,) = metric(server, "spec_decode_num_drafts_total")
            accepted = metric(server, "spec_decode_num_accepted_tokens_per_pos_total")
            print(f"{drafts} drafts, accepted by position: {accepted}")
            assert drafts > accepted[0], "no draft was rejected whole"
            assert step in (2, 16) or accepted[0] > accepted[-1], "no draft was accepted in part"
            assert accepted[-1] > 0, "no draft was accepted whole"


def test_drafts_with_default_flags(gpu, tmp_path):
    checkpoint = Checkpoint(tmp_path, "hybrid")
    flags = ["--worker-cls=tests.support.small_card.SmallCardWorker"]
    if not IS_0_35:
        flags.append(f"--speculative-config={json.dumps(CASES['mtp-3'][0])}")

    def ask(index):
        tokens = prompt(20 + index)
        return tokens, complete(server, tokens, 20 + 4 * index, temperature=index % 2, seed=index)

    with serve(checkpoint.folder, "ptx", defaults=flags) as server:
        assert worst_distance(server, checkpoint) < TOLERANCE
        assert "Available KV cache memory" in server.output()
        assert "Chose --enable-prefix-caching" in server.output()
        assert sum(metric(server, "spec_decode_num_accepted_tokens_total")) > 0
        # The batch shrinks from no drafts through one to three.
        with ThreadPoolExecutor(24) as pool:
            answers = list(pool.map(ask, range(24)))
        for index, answer in enumerate(answers):
            assert distance(checkpoint, *answer, greedy=index % 2 == 0) < TOLERANCE
        # A seed repeats.
        assert ask(1)[1]["choices"][0]["token_ids"] == ask(1)[1]["choices"][0]["token_ids"]
