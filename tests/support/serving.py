"""Real servers for the tests, and how their answers are held against transformers'."""

import base64
import io
import os
import random
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx
import pytest
import torch
import transformers
from PIL import Image

from tests.support.warm import WarmServer
from vllm_sm70.cli.server import Server, reserved_port

ROOT = Path(__file__).parents[2]
SITE_OF_DEVICE = {
    "ptx": ROOT / "tests" / "support" / "as_on_a_v100",
    "as_cuda": ROOT / "tests" / "support" / "as_cuda" / "path",
}
TOLERANCE = 0.02
"""In a log-probability, between fp16 serving and fp32 transformers."""

# With a kept connection, a request may meet the server just as it ends an idle one.
CLIENT = httpx.Client(trust_env=False, timeout=600, headers={"Connection": "close"})

SMALL = [
    *("--served-model-name=model", "--max-model-len=2048", "--max-num-seqs=8"),
    *("--max-num-batched-tokens=512", f"--kv-cache-memory-bytes={256 << 20}"),
    *("--gpu-memory-utilization=0.04", "--enable-prompt-tokens-details"),
]


@contextmanager
def serve(folder, device, *flags, tp=1, pp=1, defaults=SMALL, key=None, scratch=None):
    """`device` is cpu, as_cuda or ptx. On a GPU all ranks share one card, as if each had its own
    machine."""
    scratch = scratch or folder.parent
    paths = [ROOT, os.environ.get("PYTHONPATH"), SITE_OF_DEVICE.get(device)]
    environment = {
        "VLLM_SM70_DEVICE": device,
        "OMP_NUM_THREADS": "1",
        "VLLM_SERVER_DEV_MODE": "1",
        "VLLM_API_KEY": key or "",
        "PYTHONPATH": os.pathsep.join(map(str, filter(None, paths))),
    }
    sizes = f"--tensor-parallel-size={tp}", f"--pipeline-parallel-size={pp}"
    flags, ranks, nodes = [*defaults, *flags, *sizes], [[]], tp * pp
    if device == "as_cuda":
        # Only with no card visible does vLLM take the real Triton though it finds no driver.
        environment |= {"VLLM_SM70_DEVICE": "cpu", "CUDA_VISIBLE_DEVICES": ""}
    if device == "ptx":
        # Each server compiles from cold, but need not ask another interpreter about its model.
        (known := Path.home() / ".cache" / "vllm" / "modelinfos").mkdir(parents=True, exist_ok=True)
        shutil.copytree(known, scratch / "cache" / "modelinfos", dirs_exist_ok=True)
        environment |= {
            "VLLM_CACHE_ROOT": str(scratch / "cache"),
            "TORCHINDUCTOR_COMPILE_THREADS": "1",
            "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
            "NCCL_NET": "Socket",
            "NCCL_IB_DISABLE": "1",
        }
    with ExitStack() as stack:
        if device == "ptx" and nodes > 1:
            port = stack.enter_context(reserved_port())
            flags += [f"--nnodes={nodes}", "--master-addr=127.0.0.1", f"--master-port={port}"]
            ranks += [[f"--node-rank={rank}", "--headless"] for rank in range(1, nodes)]
        servers = [
            stack.enter_context(
                (WarmServer if device == "cpu" else Server)(
                    folder,
                    flags + own,
                    {**environment, "NCCL_HOSTID": f"host{rank}"},
                    scratch / f"rank{rank}.log",
                )
            )
            for rank, own in enumerate(ranks)
        ]
        servers[0].wait(900)
        servers[0].headers = {"Authorization": f"Bearer {key}"} if key else {}
        yield servers[0]


def post(server, route, **body):
    response = CLIENT.post(server.url + route, json=body, headers=server.headers)
    assert response.is_success, response.text + server.output()[-5000:]
    return response.json()


def complete(server, prompt, tokens=12, **options):
    body = {
        "temperature": 0,
        "logprobs": 0,
        "ignore_eos": True,
        "return_token_ids": True,
        **options,
    }
    return post(server, "/v1/completions", prompt=prompt, max_tokens=tokens, **body)


def metric(server, name):
    """Its values, in the order of their labels."""
    text = CLIENT.get(f"{server.url}/metrics").text
    return [float(value) for value in re.findall(rf"^vllm:{name}{{.*}} (\S+)$", text, re.MULTILINE)]


def prompt(length, seed=0):
    return random.Random(f"{length} {seed}").choices(range(256), k=length)


def image_question(height, width):
    """A random image, and the messages of a chat that holds it."""
    image = Image.fromarray(torch.randint(256, (height, width, 3), dtype=torch.uint8).numpy())
    image.save(png := io.BytesIO(), "png")
    url = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
    return image, [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]


def image_distance(server, checkpoint):
    """The error in the log-probability of the first token after an image."""
    image, messages = image_question(256, 320)
    options = {"return_token_ids": True, "logprobs": True, "max_tokens": 1, "temperature": 0}
    (choice,) = post(server, "/v1/chat/completions", messages=messages, **options)["choices"]
    processor = transformers.AutoProcessor.from_pretrained(checkpoint.plain)
    text = processor.tokenizer.apply_chat_template(messages, tokenize=False)
    inputs = processor(text=text, images=image, return_tensors="pt")
    wanted = checkpoint.logprobs(inputs.pop("input_ids")[0].tolist(), **inputs)[-1]
    return abs(wanted[choice["token_ids"][0]] - choice["logprobs"]["content"][0]["logprob"])


def distance(checkpoint, tokens, answer, greedy=True):
    """The largest error in a token's log-probability, or by which a greedy one was not best."""
    choice = answer["choices"][0]
    new, served = (
        torch.tensor(choice["token_ids"]),
        torch.tensor(choice["logprobs"]["token_logprobs"]),
    )
    wanted = checkpoint.logprobs(tokens + new.tolist())[len(tokens) - 1 : -1]
    errors = [(wanted.gather(1, new[:, None])[:, 0] - served).abs()]
    if greedy:
        errors.append((wanted.amax(1) - served).abs())
    return torch.cat(errors).max().item()


def worst_distance(server, checkpoint, lengths=(1, 2, 4, 9, 23, 177, 1100)):
    """Prompts of one token to several pages and chunks, all at once and then a few alone.

    The requests end at different times, so the batch shrinks through sizes that graphs must pad,
    and one of them samples.
    """

    def ask(index):
        tokens, greedy = prompt(lengths[index % len(lengths)], index), index != 2
        options = {} if greedy else {"temperature": 1, "top_p": 0.9, "seed": 1}
        return tokens, complete(server, tokens, 24 - 2 * index, **options), greedy

    with ThreadPoolExecutor(len(lengths)) as pool:
        answers = list(pool.map(ask, range(len(lengths))))
    answers += [ask(index) for index in range(len(lengths), len(lengths) + 3)]
    worst = torch.tensor([distance(checkpoint, *answer) for answer in answers]).max().item()
    print(f"largest distance from transformers: {worst:.4f}")
    return worst


def assert_prompt_logprobs(server, checkpoint, lengths):
    """Of prompts that come in one request."""
    prompts = [prompt(length) for length in lengths]
    choices = complete(server, prompts, 1, prompt_logprobs=0)["choices"]
    for tokens, choice in zip(prompts, choices, strict=True):
        pairs = zip(tokens[1:], choice["prompt_logprobs"][1:], strict=True)
        served = [known[str(token)]["logprob"] for token, known in pairs]
        wanted = checkpoint.logprobs(tokens)[range(len(served)), tokens[1:]]
        assert served == pytest.approx(wanted.tolist(), abs=TOLERANCE)
