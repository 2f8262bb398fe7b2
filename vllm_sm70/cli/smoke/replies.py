"""Streams completions from a server, and gathers each into a reply."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import httpx
from pydantic import BaseModel

from vllm_sm70.cli.smoke.endpoint import CannotAsk, Endpoint


class Token(BaseModel):
    token: str
    logprob: float | None
    """vLLM streams NaN as null."""
    top_logprobs: list[Token] | None = None


class _Logprobs(BaseModel):
    content: list[Token] | None = None


class _Delta(BaseModel):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None


class _Choice(BaseModel):
    delta: _Delta = _Delta()
    text: str | None = None
    logprobs: _Logprobs | None = None
    token_ids: list[int] | None = None
    finish_reason: str | None = None


class _Usage(BaseModel):
    prompt_tokens: int


class _Event(BaseModel):
    choices: list[_Choice] = []
    usage: _Usage | None = None
    error: Any = None


@dataclass
class Reply:
    content: str = ""
    reasoning: str = ""
    tokens: list[Token] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    finish_reason: str | None = None
    prompt_tokens: int | None = None

    @property
    def text(self) -> str:
        return "\n".join(filter(None, [self.reasoning, self.content]))

    @property
    def ran_out(self) -> bool:
        return self.finish_reason == "length"

    @property
    def answer(self) -> str:
        """What follows the thinking, which a server with no reasoning parser leaves in content."""
        return self.content.rpartition("</think>")[2].partition("<think>")[0].strip()

    @property
    def still_thinking(self) -> bool:
        return self.ran_out and not self.answer and bool(self.text.strip())

    def add(self, event: _Event) -> None:
        if event.usage:
            self.prompt_tokens = event.usage.prompt_tokens
        for choice in event.choices:
            self.content += choice.delta.content or choice.text or ""
            self.reasoning += choice.delta.reasoning or choice.delta.reasoning_content or ""
            self.tokens += (choice.logprobs.content or []) if choice.logprobs else []
            self.token_ids += choice.token_ids or []
            self.finish_reason = choice.finish_reason or self.finish_reason


async def _lines(response: httpx.Response) -> AsyncIterator[str]:
    # httpx's own lines also end at U+0085 and U+2028, which a model may well write.
    rest = ""
    async for text in response.aiter_text():
        *lines, rest = (rest + text).split("\n")
        for line in lines:
            yield line
    yield rest


async def _stream(endpoint: Endpoint, client: httpx.AsyncClient, body: dict[str, Any]) -> Reply:
    route = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    reply = Reply()
    async with client.stream("POST", endpoint.url + route, json=body) as response:
        if not response.is_success:
            await response.aread()
            endpoint.check_status(response)
        async for line in _lines(response):
            kind, _, data = line.partition(":")
            if kind == "data" and data.strip() != "[DONE]":
                event = endpoint.read(_Event, data)
                if event.error:
                    raise CannotAsk(
                        f"{endpoint.url} failed while answering: {endpoint.quote(data)}"
                    )
                reply.add(event)
    if reply.finish_reason in (None, "abort", "error"):
        raise CannotAsk(f"{endpoint.url} dropped the stream before the answer was finished.")
    return reply


def fetch(endpoint: Endpoint, bodies: Sequence[dict[str, Any]]) -> list[Reply]:
    """Sends the requests all at once. The time limit also holds for a stream that trickles."""

    async def together() -> list[Reply]:
        async with httpx.AsyncClient(
            headers=endpoint.headers, timeout=None, verify=endpoint.tls, trust_env=False
        ) as client:
            streams = asyncio.gather(*(_stream(endpoint, client, body) for body in bodies))
            return await asyncio.wait_for(streams, endpoint.timeout)

    try:
        with endpoint.reaching():
            return asyncio.run(together())
    except asyncio.TimeoutError:
        raise endpoint.too_slow() from None
