"""Samples for a caller that has applied its penalties, and has torch's seeds."""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache

import torch

from vllm_sm70.ops.sampler.calls import Pick, Rows, Settings
from vllm_sm70.ops.sampler.op import pick


@lru_cache(maxsize=256)
def _unfiltered(rows: int, vocabulary: int, device: torch.device) -> tuple[Rows, Settings]:
    index = torch.arange(rows, device=device)
    zeros, ones = torch.zeros_like(index), torch.ones(rows, dtype=torch.float32, device=device)
    everything = (zeros + vocabulary).int()
    return (
        Rows(index, zeros.int(), index, zeros.int(), zeros),
        Settings(ones, everything, ones, ones * 0, zeros),
    )


def _settings(
    unfiltered: Settings,
    generators: Mapping[int, torch.Generator],
    top_k: torch.Tensor | None,
    top_p: torch.Tensor | None,
) -> Settings:
    seeds = torch.empty_like(unfiltered.seeds).random_()
    for slot, generator in generators.items():
        seeds[slot].random_(generator=generator)
    return unfiltered._replace(
        top_k=unfiltered.top_k if top_k is None else top_k.int(),
        top_p=unfiltered.top_p if top_p is None else top_p.float(),
        seeds=seeds,
    )


def draw(
    logits: torch.Tensor,
    generators: Mapping[int, torch.Generator],
    top_k: torch.Tensor | None,
    top_p: torch.Tensor | None,
) -> torch.Tensor:
    """A token for each row, at temperature 1. A row without a generator uses the device's."""
    rows, unfiltered = _unfiltered(*logits.shape, logits.device)
    return pick(Pick(logits, rows, _settings(unfiltered, generators, top_k, top_p)))


def draw_by_request(
    logits: torch.Tensor,
    ends: torch.Tensor,
    temperature: torch.Tensor,
    generators: Mapping[int, torch.Generator],
    top_k: torch.Tensor | None,
    top_p: torch.Tensor | None,
) -> torch.Tensor:
    """As `draw`, with settings by request. Request i has the rows from ends[i - 1] to ends[i]."""
    rows, _ = _unfiltered(*logits.shape, logits.device)
    _, unfiltered = _unfiltered(len(ends), logits.shape[1], logits.device)
    slots = torch.searchsorted(ends, rows.inputs, right=True)
    # Counted within its request, so that a row's noise does not depend on the rest of the batch.
    rows = rows._replace(slots=slots, positions=ends[slots] - rows.inputs)
    settings = _settings(unfiltered, generators, top_k, top_p)
    return pick(Pick(logits, rows, settings._replace(temperature=temperature.float())))
