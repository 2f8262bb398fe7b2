"""What the gate finds. Bench reports hold these, so their fields are part of that format."""

from __future__ import annotations

from typing import Literal, NamedTuple

from pydantic import BaseModel

Status = Literal["passed", "failed", "skipped"]
Verdict = Literal["coherent", "incoherent"]


class Outcome(NamedTuple):
    status: Status
    detail: str


class Check(BaseModel):
    name: str
    status: Status
    detail: str


class Gate(BaseModel):
    verdict: Verdict
    checks: list[Check]
