"""The `torch.ops.sm70` namespace."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

_LIBRARY = torch.library.Library("sm70", "DEF")


def define(
    schema: str, *, cuda: Callable[..., Any], cpu: Callable[..., Any], fake: Callable[..., Any]
) -> None:
    name = _LIBRARY.define(schema)
    _LIBRARY.impl(name, cuda, "CUDA")
    _LIBRARY.impl(name, cpu, "CPU")
    torch.library.register_fake(f"sm70::{name}", fake, lib=_LIBRARY)
