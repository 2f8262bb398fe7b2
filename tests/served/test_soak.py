"""Many requests of every kind, on a hybrid whose cache is too small for them."""

import random
import re
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from tests.support.checkpoints import Checkpoint
from tests.support.serving import (
    SMALL,
    TOLERANCE,
    complete,
    metric,
    post,
    prompt,
    serve,
    worst_distance,
)

FLAGS = [
    *(flag for flag in SMALL if not flag.startswith("--max-model-len")),
    *("--language-model-only", "--enable-prefix-caching", f"--kv-cache-memory-bytes={5 << 20}"),
    "--worker-extension-cls=tests.support.workers.Inspector",
]
SAMPLING = [
    {"temperature": 0},
    {"top_p": 0.9, "logprobs": 2},
    {"top_k": 9, "n": 2},
    {"repetition_penalty": 1.1, "stop": "e"},
]
CLOSE = {"Connection": "close"}
"""Or a request may meet the server just as it ends an idle connection."""
MALFORMED = [{"prompt": []}, {"prompt": [999]}, {"temperature": -1}, {"max_tokens": "many"}]


def one_request(client, context, seed):
    """Returns the status, and the one that was due."""
    pick = random.Random(seed)
    body = {
        "prompt": prompt(pick.choice([1, 2, 9, 60, 205, 205, 410, 620]), pick.randrange(4)),
        "max_tokens": pick.randrange(1, 16),
        **pick.choice(SAMPLING),
    }
    kind = pick.choice(["cancelled", "malformed", "too long", *["plain"] * 7])
    if kind == "cancelled":
        body |= {"stream": True, "max_tokens": 300, "ignore_eos": True}
        with client.stream("POST", "/v1/completions", json=body) as response:
            next(response.iter_lines())
            return response.status_code, 200
    if kind != "plain":
        body |= pick.choice(MALFORMED) if kind == "malformed" else {"prompt": prompt(context + 1)}
    return client.post("/v1/completions", json=body).status_code, 200 if kind == "plain" else 400


def memory(server):
    """The MiB of torch's tensors on the card, and of the server's processes."""
    (on_card,) = post(server, "/collective_rpc", method="bytes_on_the_card")["results"]
    top = psutil.Process(server.process.pid)
    resident = sum(each.memory_info().rss for each in (top, *top.children(recursive=True)))
    return int(on_card) / 2**20, resident / 2**20


@pytest.mark.gpu
def test_a_soak_leaves_the_server_as_it_was(gpu, tmp_path):
    checkpoint, count = Checkpoint(tmp_path, "hybrid"), 2000
    with (
        serve(checkpoint.folder, "ptx", defaults=FLAGS) as server,
        httpx.Client(base_url=server.url, trust_env=False, timeout=600, headers=CLOSE) as client,
        ThreadPoolExecutor(12) as pool,
    ):
        context = client.get("/v1/models").json()["data"][0]["max_model_len"]
        assert re.search(f"longest context that fits is {context} ", server.output())
        assert 1200 < context < 4096
        assert complete(server, prompt(context - 3), 3)["usage"]["total_tokens"] == context

        sizes = []
        for half in (range(count // 2), range(count // 2, count)):
            statuses = list(pool.map(lambda seed: one_request(client, context, seed), half))
            assert [got for got, _ in statuses] == [due for _, due in statuses]
            sizes.append(memory(server))
        (preemptions,) = metric(server, "num_preemptions_total")
        print(f"{count} requests, {preemptions} preemptions, MiB after each half: {sizes}")
        assert preemptions > 0
        assert sizes[1][0] - sizes[0][0] < 1 and sizes[1][1] - sizes[0][1] < 32
        assert worst_distance(server, checkpoint) < TOLERANCE
