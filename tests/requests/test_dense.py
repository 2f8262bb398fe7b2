"""Requests that ended the engine or got a 500, on a dense model with no parsers."""

import itertools
import json
import math
import re
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from random_models.tokenizer import VOCABULARY
from tests.requests.answers import assert_prompt_embeds_are_checked, assert_refused
from tests.requests.tiny import CHUNK, IS_0_19, serve_tiny
from tests.support.generated import JSON, assert_survives, connect
from tests.support.request_values import ANSWERS, EOS
from tests.support.serving import complete, post, prompt

pytestmark = [
    pytest.mark.served,
    pytest.mark.per_release,
    pytest.mark.xdist_group("dense requests"),
]

HELLO = [{"role": "user", "content": "Hello"}]
BODIES = {
    "/v1/completions": {"prompt": "Hello"},
    "/invocations": {"prompt": "Hello"},
    "/v1/chat/completions": {"messages": HELLO},
    "/v1/chat/completions/batch": {"messages": [HELLO]},
    "/v1/responses": {"input": "Hello"},
    "/v1/messages": {"model": "model", "messages": HELLO, "max_tokens": 2},
}
REPLY = {"type": "message", "id": "a", "role": "assistant", "status": "completed"}
YES = {"structured_outputs": {"choice": ["yes"]}}
Y, E, S = (ord(letter) - 33 for letter in "yes")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    flags = ["--max-logprobs=1000", *["--enable-prompt-embeds"] * IS_0_19]
    with serve_tiny(tmp_path_factory.mktemp("dense"), "llama", *flags) as server:
        yield server


@pytest.fixture
def ask(server):
    def ask(route="/v1/completions", **fields):
        body = json.dumps({**BODIES.get(route, {}), **fields})
        return client.post(route, content=body, headers=JSON)

    with connect(server) as client:
        yield ask


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", BODIES)
def test_every_route_refuses_before_its_stream_starts(ask, route, stream):
    assert_refused(ask(route, top_k=2**70, stream=stream), "top_k")
    assert ask(route, top_k=2**40, stream=stream).status_code == 200


def test_the_route_for_tokens_is_checked_too(ask):
    def generate(**params):
        return ask("/inference/v1/generate", token_ids=[1, 2], sampling_params=params)

    refused = generate(stop_token_ids=[VOCABULARY], min_tokens=1)
    assert_refused(refused, "stop_token_ids")
    assert refused.json()["error"]["param"] == "stop_token_ids"
    assert_refused(generate(max_tokens=None, min_tokens=1000), "min_tokens")
    assert len(generate(max_tokens=3, min_tokens=3).json()["choices"][0]["token_ids"]) == 3


def test_one_bad_prompt_refuses_the_whole_stream(ask):
    assert_refused(ask(prompt=[[1], [2**64]], stream=True), "prompt")


@pytest.mark.parametrize(
    ("route", "fields", "field"),
    [
        ("/v1/completions", {"stop": "\ud83d"}, "stop"),
        ("/v1/completions", {"logprobs": VOCABULARY + 1}, "logprobs"),
        ("/v1/completions", {"structured_outputs": []}, "structured_outputs"),
        ("/v1/completions", {"structured_outputs": {"structural_tag": "{}"}}, "structured_outputs"),
        ("/v1/completions", {"use_beam_search": True, "n": 0}, "n" if IS_0_19 else "beam_width"),
        (
            "/v1/completions",
            {"use_beam_search": True, "length_penalty": -1e9 if IS_0_19 else math.inf},
            "length_penalty",
        ),
        (
            "/v1/completions",
            {"use_beam_search": True, "echo": True, "logprobs": 1},
            "logprobs" if IS_0_19 else "echo",
        ),
        ("/v1/chat/completions", {"bad_words": [""]}, "bad_words"),
        ("/v1/chat/completions", {"bad_words": ["a", " "]}, "bad_words"),
        (
            "/v1/chat/completions",
            {"tools": [{}], "tool_choice": {"function": {"name": "f"}}},
            "too",
        ),
        (
            "/v1/chat/completions",
            {"messages": [{"role": "user", "content": [{"type": "file", "file": {}}]}]},
            "messages",
        ),
        (
            "/v1/chat/completions",
            {
                "messages": [
                    {
                        "role": "assistant",
                        "tool_calls": [
                            {"id": "a", "type": "custom", "custom": {"name": "f", "input": ""}}
                        ],
                    }
                ]
            },
            "messages",
        ),
        ("/v1/responses", {"input": [{"type": "item_reference", "id": "a"}]}, "input"),
        (
            "/v1/responses",
            {"input": [{**REPLY, "content": [{"type": "refusal", "refusal": "a"}]}]},
            "input",
        ),
        (
            "/v1/messages/count_tokens",
            {
                "model": "model",
                "messages": [
                    {"role": "user", "content": [{"type": "image", "source": {"data": "A"}}]}
                ],
            },
            "messages",
        ),
        ("/tokenize", {"prompt": "\ud83d"}, "prompt"),
        ("/detokenize", {"tokens": [1, 2**40]}, "prompt"),
        ("/scale_elastic_ep", {"new_data_parallel_size": 2}, "new_data_parallel_size"),
    ],
)
def test_a_bad_field_is_named(ask, route, fields, field):
    assert_refused(ask(route, **fields), field)


@pytest.mark.parametrize("body", [b"[]", b"1", b"\xff{", b'{"a":' + b"[" * 9999])
@pytest.mark.parametrize("route", ["/v1/chat/completions", "/invocations"])
def test_a_body_must_be_a_json_object(server, route, body):
    with connect(server) as client:
        assert_refused(client.post(route, content=body, headers=JSON), "body")


if IS_0_19:  # The CPU runner of 0.35 takes none, so its folder's tests use the GPU runner.

    def test_prompt_embeds(ask):
        assert_prompt_embeds_are_checked(ask)


@pytest.mark.parametrize("stream", [False, True])
def test_a_completion_needs_no_limit(ask, stream):
    response = ask(max_tokens=None, ignore_eos=True, stream=stream)
    assert '"finish_reason":"length"' in response.text


def test_beam_search_is_served_at_any_temperature(ask):
    # With so many, some step has the end-of-text token among its last beam's worst candidates,
    # which 0.19.1 trips over.
    prompts = [prompt(3, seed) for seed in range(12 if IS_0_19 else 2)]
    response = ask(prompt=prompts, use_beam_search=True, n=10, temperature=100 if IS_0_19 else 2)
    assert response.status_code == 200, response.text
    assert len(response.json()["choices"]) == 10 * len(prompts)


def test_every_backend_serves_after_every_other(ask):
    outlines = {"type": "object", "patternProperties": {"^a$": {}}, "additionalProperties": False}
    schemas = [
        ({"type": "string", "pattern": r"^\p{L}+$", "maxLength": 1}, r'"\w"'),
        ({"type": "integer", "minimum": 10, "maximum": 11, "multipleOf": 2}, "10"),
        ({**outlines, "properties": {"a": {"const": 1}}, "required": ["a"]}, r'{ ?"a" ?: ?1 ?}'),
    ]
    for grammar, pattern in 2 * [*ANSWERS, *(({"json": each}, text) for each, text in schemas)]:
        response = ask(structured_outputs=grammar, temperature=0, logit_bias={EOS: 100, 220: -100})
        (choice,) = response.json()["choices"]
        assert choice["finish_reason"] == "stop" and re.fullmatch(pattern, choice["text"]), grammar
    huge = {"name": "a", "schema": {"type": "integer", "maximum": 10**19}}
    response = ask(response_format={"type": "json_schema", "json_schema": huge})
    assert int(response.json()["choices"][0]["text"]) <= 10**19


@pytest.mark.parametrize("grammar", [{"choice": ["yes"]}, {"regex": "(?i)yes"}])
@pytest.mark.parametrize(
    "conflict",
    [{"min_tokens": 6}, {"allowed_token_ids": [Y, E, S]}, {"bad_words": ["y", "Y"]}],
    ids=str,
)
def test_a_grammar_with_no_token_left_ends_its_request(ask, grammar, conflict):
    response = ask("/v1/chat/completions", structured_outputs=grammar, **conflict)
    if "min_tokens" in conflict and not IS_0_19:  # Its sampler lets a whole answer end early.
        (choice,) = response.json()["choices"]
        assert choice["finish_reason"] == "stop"
        assert re.fullmatch("(?i)yes", choice["message"]["content"])
    else:
        assert_refused(response, "structured_outputs")
        assert next(iter(conflict)) in response.text


@pytest.mark.parametrize("route", ["/v1/completions", "/v1/chat/completions", "/v1/responses"])
def test_a_stream_that_has_begun_ends_with_the_grammars_error(ask, route):
    text = ask(route, stream=True, structured_outputs={"grammar": "root ::= root"}).text
    assert re.search('"code": ?400', text) and "dead end" in text


def test_a_grammar_that_fails_to_compile_harms_no_other_request(server, ask):
    # Only the engine has the tokenizer, and finds that there is no such token.
    broken = {"structured_outputs": {"grammar": "root ::= Token(999)"}}
    wanted = complete(server, prompt(9))["choices"][0]["token_ids"]
    with ThreadPoolExecutor(2) as pool:
        beside = pool.submit(complete, server, prompt(9))
        assert_refused(ask(**broken), "structured_outputs")
    assert beside.result()["choices"][0]["token_ids"] == wanted


@pytest.mark.parametrize(
    ("fields", "text", "reason"),
    [
        ({"ignore_eos": True}, "yes", "stop"),
        ({"min_tokens": 3}, "yes", "stop"),
        ({"logit_bias": {Y: -100, EOS: 100}}, "yes", "stop"),
        ({"stop_token_ids": [S], "include_stop_str_in_output": True}, "yes", "stop"),
        ({"stop_token_ids": [E]}, "ye", "length"),
    ],
)
def test_only_a_whole_answer_reports_stop(ask, fields, text, reason):
    (choice,) = ask(**YES, **fields).json()["choices"]
    assert (choice["text"], choice["finish_reason"]) == (text, reason)


@pytest.mark.parametrize("start", ["Hello \N{REPLACEMENT CHARACTER}", [Y, E, S, 127]])
def test_a_prompt_that_ends_in_a_broken_character_stays_out_of_the_answer(ask, start):
    assert ask(prompt=start, **YES).json()["choices"][0]["text"] == "yes"


def test_a_seed_repeats_over_chunks_and_beside_requests_with_none(server):
    def sample(length, seed):
        answer = complete(server, prompt(length), temperature=2, seed=seed, cache_salt=next(salts))
        return answer["choices"][0]["token_ids"]

    salts = map(str, itertools.count())
    alone = sample(2 * CHUNK + 9, 1)
    assert alone != sample(2 * CHUNK + 9, 2)
    # The others take a part of each step, so the prompt is cut into other chunks.
    with ThreadPoolExecutor(6) as pool:
        answers = list(pool.map(sample, [2 * CHUNK + 9, 100] * 3, [1, None] * 3))
    assert answers[::2] == [alone] * 3
    others = {"token_ids": [1], "sampling_params": {"max_tokens": 60, "ignore_eos": True}}
    with ThreadPoolExecutor(1) as pool:
        unseeded = pool.submit(post, server, "/inference/v1/generate", **others)
        while not unseeded.done():
            assert sample(2 * CHUNK + 9, 1) == alone


def test_each_choice_of_a_stream_echoes_the_prompts_logprobs(ask):
    # No step holds two such prompts, so one choice's prompt ends in a step where another decodes.
    tokens = prompt(CHUNK - 8)
    options = {"stream": True, "echo": True, "logprobs": 1, "ignore_eos": True}
    text = ask(prompt=tokens, n=4, max_tokens=8, **options).text
    logprobs = {}
    for event in re.findall("^data: ({.*)$", text, re.MULTILINE):
        (choice,) = json.loads(event)["choices"]
        logprobs.setdefault(choice["index"], []).extend(choice["logprobs"]["token_logprobs"])
    assert [len(each) for each in logprobs.values()] == [len(tokens) + 8] * 4
    for each in logprobs.values():
        assert each[1 : len(tokens)] == pytest.approx(logprobs[0][1 : len(tokens)], abs=0.01)


def test_generated_requests(server, count):
    assert_survives(server, count, seed=1)


def test_last_of_all_a_signal_is_no_failure(server):
    # Stock vLLM reads the command line of any process with this port, and fails if that has ended.
    with socket.create_server(("127.0.0.2", int(server.url.rpartition(":")[2]))):
        server.process.terminate()
        assert server.process.wait(120) == 0
    assert not re.search("has ended because|is used by process", server.output())
