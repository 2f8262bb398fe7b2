"""The sizes of the CUDA graphs that prompts replay."""

from __future__ import annotations

LONGEST_PIECEWISE = 256
"""Piecewise graphs take far more memory than whole ones."""


def prompt_sizes(most: int) -> list[int]:
    """Multiples of 8, and from 128 on eight sizes for each doubling, to keep padding small."""
    sizes = [8]
    while sizes[-1] < most:
        sizes.append(sizes[-1] + max(16 if sizes[-1] >= 64 else 8, 1 << sizes[-1].bit_length() - 4))
    return [*sizes[:-1], most]
