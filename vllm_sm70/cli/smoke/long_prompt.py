"""A prompt that a server must prefill in several chunks, carrying its state along."""

from __future__ import annotations

import random

from vllm_sm70.cli.smoke.answers import QUESTIONS, Question, answer, excerpt
from vllm_sm70.cli.smoke.endpoint import Refused
from vllm_sm70.cli.smoke.interview import Interview
from vllm_sm70.cli.smoke.prose import diary
from vllm_sm70.cli.smoke.results import Outcome

TOKENS = 10_000
"""vLLM's chunks have 2,048 or 8,192 by default."""
FEWEST_TOKENS = 200
CHARACTERS_PER_TOKEN = 4
"""A little under what tokenizers make of the diary."""


def _ask_after(interview: Interview, tokens: int) -> Outcome:
    # A new opening every time makes a server with a prefix cache do the work again.
    opening = f"Diary {random.SystemRandom().randrange(10**8, 10**9)}. My cat is called Biscuit."
    text = f"{opening}\n\n{diary(tokens * CHARACTERS_PER_TOKEN, random.Random(0))}\n\n"
    plain = QUESTIONS[1]
    # A small model can miss the first line though the server is sound, but not a plain question.
    for question, found in (
        (Question(f"{text}What is the name of my cat?", r"\bBiscuit\b"), "recalled its first line"),
        (
            Question(f"{text}Now a different question. {plain.prompt}", plain.pattern),
            "answered a question at its end, though it did not recall its first line",
        ),
    ):
        reply = answer(interview, question)
        size = f"{reply.prompt_tokens or f'about {tokens}'} tokens"
        if question.judge(reply) == "right":
            return Outcome("passed", f"{size}; the model {found}")
    if question.judge(reply) == "undecided":
        return Outcome("skipped", f"after {size} the model ran out of tokens while thinking")
    return Outcome("failed", f"after {size}, {plain.prompt!r} got {excerpt(reply)}")


def long_prompt(interview: Interview) -> Outcome:
    tokens, reason = interview.share_of_context(TOKENS, 0.6), "the server's context is too short"
    while tokens >= FEWEST_TOKENS:
        try:
            return _ask_after(interview, tokens)
        except Refused as refusal:
            # Not every server states its context.
            tokens, reason = tokens // 2, str(refusal)
    return Outcome("skipped", reason)
