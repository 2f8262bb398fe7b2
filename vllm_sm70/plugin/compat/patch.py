"""A change to vLLM where it has no registry or hook. Each release lists its own in `patches`."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from inspect import isfunction
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from vllm_sm70.errors import Refusal
from vllm_sm70.install import repair_command
from vllm_sm70.plugin.compat.releases import require_release


class Stage(Enum):
    """When a patch is applied, so that no process imports a target that it does not use."""

    ARGUMENTS = auto()
    """As the plugin loads. The patch is given the `ArgumentHooks`."""
    EVERY_PROCESS = auto()
    """As the plugin loads."""
    FRONT_END = auto()
    """In a process that turns `EngineArgs` into a config: an API server, or an offline `LLM`."""
    READY = auto()
    """In the same processes. The patch is given the `ReadyHooks`."""
    SERVER = auto()
    """In an API server, as it builds its routes."""
    ENGINE = auto()
    """In the engine's process, as it chooses its scheduler."""
    WORKER = auto()
    GPU_WORKER = auto()
    CPU_WORKER = auto()


@dataclass(frozen=True)
class Patch:
    target: str
    """Such as `vllm.engine.arg_utils:EngineArgs.create_model_config`."""
    digest: str | None
    """The `source_digest` that it was written for, or None in a package that is not pinned."""
    stage: Stage
    reason: str
    until: str
    """When it can go."""
    replace: Callable[..., Any]
    """From the target, and the stage's hooks if it has any, to what takes its place."""

    def check(self) -> None:
        found = source_digest(self.target)
        if found is None or self.digest not in (None, found):
            raise Refusal(
                self.target,
                f"vllm-sm70 patches this, and it is {'changed' if found else 'gone'}",
                f"Put the stock release back: {repair_command()}",
            )


@dataclass(frozen=True)
class Fix:
    """A patch that several releases need. Each says where its own target is."""

    stage: Stage
    reason: str
    until: str
    replace: Callable[..., Any]

    def at(self, target: str, digest: str | None) -> Patch:
        return Patch(target, digest, self.stage, self.reason, self.until, self.replace)


def fix(stage: Stage, *, reason: str, until: str) -> Callable[[Callable[..., Any]], Fix]:
    """Declares the function below as a fix's `replace`."""
    return lambda replace: Fix(stage, reason, until, replace)


def patch(
    target: str, digest: str | None, stage: Stage, *, reason: str, until: str
) -> Callable[[Callable[..., Any]], Patch]:
    """Declares the function below as a patch's `replace`. Nothing is applied by that."""
    return lambda replace: Patch(target, digest, stage, reason, until, replace)


def source_digest(target: str) -> str | None:
    """A hash of the target's source text, or None if there is no such name. Importing or parsing
    the modules would add seconds to every start."""
    module, _, path = target.partition(":")
    package, *parts = module.split(".")
    spec = find_spec(package)
    stem = Path(spec.origin).parent.joinpath(*parts) if spec and spec.origin else Path(package)
    file = stem / "__init__.py" if stem.is_dir() else stem.with_suffix(".py")
    source = file.read_text("utf-8") if file.exists() else ""
    for depth, name in enumerate(path.split(".")):
        indent = "    " * depth
        # Its first line, and then those that are empty, indented further, or close a bracket.
        defined = rf"(?:async def|def|class|from \S+ import) {name}\b|{name} ="
        first = rf"^{indent}(?:{defined}).*\n"
        definitions = re.findall(rf"{first}(?:(?:{indent}[ )\]}}].*)?\n)*", source, re.MULTILINE)
        if not definitions:
            return None
        source = definitions[-1]
    return hashlib.sha256(source.rstrip().encode()).hexdigest()[:12]


def all_patches() -> tuple[Patch, ...]:
    patches: tuple[Patch, ...] = import_module(f"{require_release()}.patches").PATCHES
    return patches


@cache
def check_patches() -> None:
    for each in all_patches():
        each.check()


@cache
def apply_patches(stage: Stage, *hooks: object) -> None:
    for each in all_patches():
        if each.stage is stage:
            each.check()
            module, _, path = each.target.partition(":")
            holder, _, name = path.rpartition(".")
            parent = resolve_name(f"{module}:{holder}")
            stock = getattr(parent, name)
            ours = each.replace(stock, *hooks)
            if isfunction(ours) and ours is not stock:
                vars(ours)["__wrapped__"] = stock
            setattr(parent, name, ours)
