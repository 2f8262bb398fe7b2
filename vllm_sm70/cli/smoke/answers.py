"""Questions that any sound model can answer. Wrong weights often still write fluent text."""

from __future__ import annotations

import re
from contextlib import suppress
from typing import Literal, NamedTuple

from vllm_sm70.cli.smoke.endpoint import CannotAsk, Refused
from vllm_sm70.cli.smoke.interview import Interview
from vllm_sm70.cli.smoke.replies import Reply
from vllm_sm70.cli.smoke.results import Outcome
from vllm_sm70.cli.smoke.symptoms import has_symptom

BRIEF = 24
THOROUGH = 1024
"""Tokens for a plain answer, and for one that thinking comes before."""


class Question(NamedTuple):
    prompt: str
    pattern: str

    def judge(self, reply: Reply) -> Literal["right", "wrong", "undecided"]:
        said = reply.text if reply.still_thinking else reply.answer
        if re.search(self.pattern, said, re.IGNORECASE):
            return "right"
        return "undecided" if reply.still_thinking and not has_symptom(reply) else "wrong"


# Small models fail at arithmetic even when they are sound.
QUESTIONS = (
    Question("What is the capital of France?", r"\bParis\b"),
    Question("What is the capital of Japan?", r"\bTokyo\b"),
    Question("What is the capital of Italy?", r"\bRome\b"),
    Question("What is the largest planet in the solar system?", r"\bJupiter\b"),
    Question("Is ice cold?", r"\byes\b|\bice is (\w+ ){0,2}(?<!not )cold\b"),
)


def answer(interview: Interview, question: Question) -> Reply:
    """Asks again with more tokens, and then without thinking, until the model gets to an answer.

    Thinking need not be marked as such, so any reply that was cut short gets those chances.
    """

    def cut_short(reply: Reply) -> bool:
        return reply.ran_out and question.judge(reply) != "right" and not has_symptom(reply)

    reply, tokens = interview.ask(question.prompt, BRIEF), interview.share_of_context(THOROUGH, 0.3)
    while tokens > BRIEF and (cut_short(reply) or reply.still_thinking) and not has_symptom(reply):
        try:
            reply = interview.ask(question.prompt, tokens)
            break
        except Refused:
            tokens //= 2
    if cut_short(reply):
        with suppress(Refused):
            directly = {"enable_thinking": False, "thinking": False}
            reply = interview.ask(question.prompt, BRIEF, chat_template_kwargs=directly)
    return reply


def excerpt(reply: Reply) -> str:
    return repr((reply.answer or reply.text)[:100])


def known_answers(interview: Interview) -> Outcome:
    right = 0
    for question in QUESTIONS:
        reply = answer(interview, question)
        if question.judge(reply) == "wrong":
            return Outcome("failed", f"{question.prompt!r} got {excerpt(reply)}")
        right += question.judge(reply) == "right"
    if not right:
        raise CannotAsk(
            "The model ran out of tokens while thinking about every question, so it cannot be "
            "judged. Serve it with a longer context, or with its thinking off."
        )
    rest = "" if right == len(QUESTIONS) else ", and it was still thinking about the rest"
    return Outcome("passed", f"{right} of {len(QUESTIONS)} right{rest}")
