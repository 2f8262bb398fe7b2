"""Asks one model greedily, in the way that its server allows, and keeps all that it said."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from vllm_sm70.cli.smoke.endpoint import Endpoint, Refused, ServedModel
from vllm_sm70.cli.smoke.replies import Reply, fetch

_EXTRAS: tuple[dict[str, Any], ...] = (
    {"logprobs": True, "top_logprobs": 5},
    {"return_token_ids": True},
    {"stream_options": {"include_usage": True}},
)


class Interview:
    def __init__(self, endpoint: Endpoint, model: ServedModel) -> None:
        self.endpoint, self.model = endpoint, model
        self.chats = True
        self.replies: list[Reply] = []
        self._alone: dict[tuple[str, int], Reply] = {}
        self._extras: dict[str, Any] = {}

    def open(self) -> None:
        """Learns whether the server chats, and which optional fields it takes."""
        try:
            self.ask("Hello.", 1)
        except Refused as refusal:
            self.chats = False
            try:
                self.ask("Hello.", 1)
            except Refused:
                raise refusal from None
        # Plain completions have logprobs of another shape.
        for extra in _EXTRAS if self.chats else _EXTRAS[1:]:
            with suppress(Refused):
                self.ask("Hello.", 1, **extra)
                self._extras |= extra

    def ask(self, prompt: str, tokens: int, **options: Any) -> Reply:
        (reply,) = self.ask_together([(prompt, tokens)], **options)
        if not options:
            self._alone[prompt, tokens] = reply
        return reply

    def recall(self, prompt: str, tokens: int) -> Reply:
        """The reply to this prompt alone, which is asked for only if it has not been yet."""
        return self._alone.get((prompt, tokens)) or self.ask(prompt, tokens)

    def ask_together(self, prompts: list[tuple[str, int]], **options: Any) -> list[Reply]:
        shared = {"model": self.model.id, "temperature": 0, "stream": True, **self._extras}
        replies = fetch(
            self.endpoint,
            [
                {**shared, **self._phrase(prompt), "max_tokens": tokens, **options}
                for prompt, tokens in prompts
            ],
        )
        self.replies += replies
        return replies

    def share_of_context(self, wanted: int, share: float) -> int:
        """`wanted` tokens, or as many as fit in that share of the model's context."""
        limit = self.model.max_model_len
        return min(wanted, int(limit * share)) if limit else wanted

    def _phrase(self, prompt: str) -> dict[str, Any]:
        if self.chats:
            return {"messages": [{"role": "user", "content": prompt}]}
        return {"prompt": f"Question: {prompt}\nAnswer:", "stop": ["\nQuestion"]}
