"""Requests in one batch against the same requests alone."""

from __future__ import annotations

from vllm_sm70.cli.smoke.answers import BRIEF, QUESTIONS, excerpt
from vllm_sm70.cli.smoke.interview import Interview
from vllm_sm70.cli.smoke.replies import Reply
from vllm_sm70.cli.smoke.results import Outcome

STORY = "Tell a story about a fox who learns to sail."
STORY_TOKENS = 128
TOLERANCE = 1.0
"""In a log-probability. A batch sums in another order, and experts or bf16 magnify that."""


def departure(alone: Reply, batched: Reply) -> str | None:
    """How the two differ by more than rounding explains. After a near tie they may part."""
    for index, (one, other) in enumerate(zip(alone.tokens, batched.tokens, strict=False)):
        lone = {top.token: top.logprob for top in [*(one.top_logprobs or []), one]}
        known = [logprob for logprob in lone.values() if logprob is not None]
        if one.logprob is None or other.logprob is None:
            return None
        # A token that the lone run did not list was at most as likely as the last that it did.
        was = lone.get(other.token)
        if was is None:
            was = min(known)
        if max(one.logprob - was, abs(one.logprob - other.logprob)) > TOLERANCE:
            return (
                f"token {index} is {one.token!r} (logprob {one.logprob:.2f}) alone, "
                f"and {other.token!r} ({other.logprob:.2f}) in a batch"
            )
        if one.token != other.token:
            break
    return None


def concurrent_requests(interview: Interview) -> Outcome:
    """The replies end at different times, so the batch passes through several sizes."""
    prompts = [(question.prompt, BRIEF) for question in QUESTIONS]
    prompts.append((STORY, interview.share_of_context(STORY_TOKENS, 0.125)))
    alone = [interview.recall(prompt, BRIEF) for prompt, _ in prompts]
    batched = interview.ask_together(prompts)
    for question, lone, reply in zip(QUESTIONS, alone, batched, strict=False):
        # A model that needed all of its tokens alone may well be cut short here too.
        if question.judge(reply) == "wrong" and not (reply.ran_out and lone.ran_out):
            return Outcome("failed", f"in a batch {question.prompt!r} got {excerpt(reply)}")
    for (prompt, _), lone, reply in zip(prompts, alone, batched, strict=True):
        if found := departure(lone, reply):
            return Outcome("failed", f"for {prompt!r}, {found}")
    if any(reply.tokens for reply in batched):
        return Outcome("passed", f"{len(prompts)} at once agree with lone runs, up to near ties")
    if right := sum(q.judge(r) == "right" for q, r in zip(QUESTIONS, batched, strict=False)):
        return Outcome("passed", f"{right} answers right in a batch, with no logprobs to compare")
    return Outcome("skipped", "there are no logprobs to compare, and no brief answers")
