"""What a quantisation config says about each module."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from vllm_sm70.formats.errors import SUPPORTED, Refusal
from vllm_sm70.tiles import CHUNK


@dataclass(frozen=True)
class Scheme:
    bits: int
    group_size: int | None
    """None for one scale a channel."""
    symmetric: bool = False
    indexed: bool = False
    """The file must say which group each input belongs to."""
    zeros_less_one: bool = False
    """GPTQ's first convention stores each zero point less one."""

    def __post_init__(self) -> None:
        if self.bits not in (4, 8):
            raise Refusal(f"The checkpoint has {self.bits}-bit weights. {SUPPORTED}")
        size = self.group_size
        if size is not None and (size <= 0 or size % CHUNK):
            raise Refusal(
                f"The checkpoint has groups of {size}. Use one whose groups are a multiple of "
                f"{CHUNK}, or per channel."
            )


@dataclass(frozen=True)
class Rule:
    scheme: Scheme | None
    """None for a module that stays unquantised."""
    pattern: str
    is_regex: bool = True
    """Otherwise it is a module's whole name."""

    def __post_init__(self) -> None:
        try:
            self.matches("")
        except re.error as error:
            raise Refusal(
                f"quantization_config: {self.pattern!r} is no regular expression ({error}). "
                "Mend it in config.json."
            ) from None

    def matches(self, name: str) -> bool:
        return bool(re.match(self.pattern, name)) if self.is_regex else name == self.pattern


@dataclass(frozen=True)
class Quantisation:
    method: str
    rules: tuple[Rule, ...]
    """The first that matches a module decides."""
    has_cache_scales: bool = False

    def scheme(self, module: str) -> Scheme | None:
        return next((rule.scheme for rule in self.rules if rule.matches(module)), None)

    def renamed(self, rename: Callable[[str], str | None]) -> Quantisation:
        rules = (
            r if r.is_regex else replace(r, pattern=rename(r.pattern) or "") for r in self.rules
        )
        return replace(self, rules=tuple(rules))
