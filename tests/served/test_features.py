"""What users ask for, on one server of the hybrid with its vision tower."""

import json

import httpx
import openai
import pytest

from random_models.tokenizer import TOKEN
from tests.support.bypasses import assert_no_bypass
from tests.support.checkpoints import Checkpoint
from tests.support.serving import (
    CLIENT,
    TOLERANCE,
    assert_prompt_logprobs,
    complete,
    distance,
    image_distance,
    post,
    prompt,
    serve,
    worst_distance,
)

pytestmark = [pytest.mark.xdist_group("features"), pytest.mark.per_release]

FLAGS = [
    *("--reasoning-parser=qwen3", "--enable-auto-tool-choice", "--tool-call-parser=qwen3_coder"),
    *("--enable-prefix-caching", "--worker-extension-cls=tests.support.workers.Inspector"),
    "--middleware=tests.support.bypasses.middleware",
]
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def checkpoint(switch, tmp_path_factory):
    return Checkpoint(tmp_path_factory.mktemp("features"), "hybrid")


@pytest.fixture(scope="module")
def server(switch, checkpoint):
    with serve(checkpoint.folder, switch, *FLAGS) as server:
        yield server


@pytest.fixture
def client(server):
    return openai.OpenAI(
        base_url=f"{server.url}/v1",
        api_key="none",
        http_client=openai.DefaultHttpxClient(trust_env=False, timeout=600),
    )


def chat(client, messages=HELLO, extra_body=None, **options):
    options = {"max_tokens": 16, "temperature": 0, **options}
    return client.chat.completions.create(
        model="model", messages=messages, extra_body=extra_body, **options
    )


def test_logprobs_match_transformers(server, checkpoint):
    assert worst_distance(server, checkpoint) < TOLERANCE


def test_prompt_logprobs_match_and_never_hold_a_whole_chunks_logits(server, checkpoint):
    post(server, "/collective_rpc", method="most_rows_of_logits")
    assert_prompt_logprobs(server, checkpoint, (2, 64, 65, 66, 600))
    assert post(server, "/collective_rpc", method="most_rows_of_logits")["results"] == ["64"]


def test_our_kernel_runs_the_head(server, switch):
    (ran,) = post(server, "/collective_rpc", method="what_runs_the_head")["results"]
    assert ran == ("sm70::linear" if switch == "cpu" else "gemm_decode_fp16_8x8x1")


def test_nothing_took_a_target_before_its_patch_came(server):
    assert_no_bypass(*post(server, "/collective_rpc", method="bypasses")["results"])
    assert_no_bypass(CLIENT.get(f"{server.url}/bypasses").text)


def test_streaming_and_stop_strings(client):
    ask = {"model": "model", "prompt": "Once", "max_tokens": 20, "temperature": 0}
    ask["extra_body"] = {"allowed_token_ids": list(range(64, 90))}  # The small letters.
    whole = client.completions.create(**ask).choices[0].text
    pieces = [chunk.choices[0].text for chunk in client.completions.create(**ask, stream=True)]
    assert "".join(pieces) == whole and len(whole) == 20
    stopped = client.completions.create(**ask, stop=whole[9:12]).choices[0]
    assert (stopped.text, stopped.finish_reason) == (whole[: whole.index(whole[9:12])], "stop")


def test_penalties(server):
    def repeats(**penalty):
        tokens = complete(server, prompt(5), 60, **penalty)["choices"][0]["token_ids"]
        return len(tokens) - len(set(tokens))

    plain = repeats()
    assert repeats(repetition_penalty=2.0) < plain
    assert repeats(frequency_penalty=2, presence_penalty=2) < plain


def test_json_schema(client):
    schema = {
        "type": "object",
        "properties": {"ok": {"type": "boolean"}},
        "required": ["ok"],
        "additionalProperties": False,
    }
    no_spaces = {
        "structured_outputs": {"json": schema},
        "logit_bias": dict.fromkeys(("197", "198", "201", "220"), -100),
    }
    text = client.completions.create(
        model="model", prompt="</think>", max_tokens=40, temperature=0, extra_body=no_spaces
    )
    assert json.loads(text.choices[0].text) in ({"ok": True}, {"ok": False})


def test_reasoning_and_tool_calls_are_parsed(client):
    def saying(text, **options):
        # A random model says nothing by itself, so a grammar leaves it one answer.
        forced = {
            "structured_outputs": {"grammar": f"root ::= {json.dumps(text)}"},
            "chat_template_kwargs": {"enable_thinking": False},
        }
        return (
            chat(
                client, [{"role": "user", "content": "</think>"}], forced, max_tokens=200, **options
            )
            .choices[0]
            .message
        )

    tool = {
        "name": "weather",
        "parameters": {"type": "object", "properties": {"city": {"type": "string"}}},
    }
    call = "<tool_call>\n<function=weather>\n"
    call += "<parameter=city>\nOslo\n</parameter>\n</function>\n</tool_call>"
    (parsed,) = saying(call, tools=[{"type": "function", "function": tool}]).tool_calls
    assert (parsed.function.name, json.loads(parsed.function.arguments)) == (
        "weather",
        {"city": "Oslo"},
    )
    # Between two tokens, a penalty makes the model take each in turn.
    turns = {
        "allowed_token_ids": [64, TOKEN["</think>"]],
        "logit_bias": {"64": 6},
        "frequency_penalty": 2,
    }
    message = chat(client, extra_body=turns, max_tokens=30).choices[0].message
    assert set(message.reasoning) == {"a"} and "a" in message.content


def test_a_chats_second_turn_hits_the_cache(client, server, checkpoint):
    first = [{"role": "user", "content": "Tell me about the sea. " * 23}]
    details = chat(client, first).usage.prompt_tokens_details
    assert details is None or details.cached_tokens == 0
    second = [*first, {"role": "assistant", "content": "It is wet."}, *HELLO]
    assert chat(client, second).usage.prompt_tokens_details.cached_tokens > 400
    tokens = prompt(430) + prompt(7)
    complete(server, tokens[:430])
    assert distance(checkpoint, tokens, complete(server, tokens)) < TOLERANCE


def test_an_image(server, checkpoint):
    assert image_distance(server, checkpoint) < TOLERANCE


def test_logits_that_are_not_finite_are_logged_with_their_cause(server):
    assert "not finite" not in server.output()
    post(server, "/collective_rpc", method="overflow", args=["on"])
    httpx.post(
        f"{server.url}/v1/completions",
        json={"prompt": "x", "temperature": 0},
        trust_env=False,
        timeout=600,
    )
    post(server, "/collective_rpc", method="overflow", args=["off"])
    assert "ERROR" in next(line for line in server.output().splitlines() if "fp16's limit" in line)
