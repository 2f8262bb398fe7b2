"""One rank's part of a stored weight, in the AWQ layout."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from vllm_sm70.formats.awq import AwqWeight, awq_packing
from vllm_sm70.formats.errors import Refusal
from vllm_sm70.formats.packing import slices
from vllm_sm70.formats.stored import StoredWeight
from vllm_sm70.tiles import CHUNK, GROUP_SIZES


@dataclass(frozen=True)
class InputOrder:
    """Lines a rank's inputs up in whole groups, which is all that the kernels know.

    Inputs are sorted by group. A group that a rank has only part of is cut into smaller ones, and
    the last of those filled up with weights of 0.
    """

    group_size: int
    groups: torch.Tensor
    """For each new group, the stored one."""
    inputs: torch.Tensor
    """For each place, the rank's input that stands there."""
    filling: torch.Tensor
    """For each place, whether it only fills a group up."""

    @staticmethod
    def of(groups: torch.Tensor) -> InputOrder:
        """`groups` has the stored group of each of the rank's inputs."""
        order = groups.argsort(stable=True)
        present, counts = groups[order].unique_consecutive(return_counts=True)
        size = max((s for s in GROUP_SIZES if not (counts % s).any()), default=CHUNK)
        pieces = (counts + size - 1) // size
        room = pieces * size
        within = torch.arange(int(room.sum()), device="cpu") - (
            room.cumsum(0) - room
        ).repeat_interleave(room)
        filling = within >= counts.repeat_interleave(room)
        return InputOrder(
            size, present.repeat_interleave(pieces), order[(~filling).cumsum(0) - 1], filling
        )

    @property
    def gather(self) -> torch.Tensor | None:
        """What to index the activations with, unless they are in this order already."""
        in_place = torch.equal(self.inputs, torch.arange(len(self.inputs), device="cpu"))
        return None if in_place else self.inputs


def transcode(
    stored: StoredWeight,
    outputs: torch.Tensor,
    first_input: int,
    order: InputOrder,
    device: torch.device,
) -> AwqWeight:
    """`outputs` are the rank's rows of the stored matrix, and its inputs start at `first_input`."""
    bits, n = stored.scheme.bits, len(outputs)
    packing = awq_packing(bits)
    inputs, groups = (first_input + order.inputs).to(device), order.groups.to(device)
    filling = order.filling.to(device)
    qweight = torch.empty(len(inputs), packing.words(n), dtype=torch.int32, device=device)
    qzeros = qweight.new_empty(len(groups), packing.words(n))
    scales = qweight.new_empty(len(groups), n, dtype=torch.float16)
    # What fp16 loses of the scales, their size, and the largest weight that they allow.
    lost, size, largest = torch.zeros(3, device=device)

    for words in slices(packing.words(n), packing.per_word * stored.k):
        columns = slice(words.start * packing.per_word, words.stop * packing.per_word)
        exact = stored.scales.rows(outputs[columns], device)[:, groups].float()
        values = stored.values.rows(outputs[columns], device)[:, inputs]
        if stored.zeros is None:
            zeros = torch.full_like(exact, 1 << bits - 1, dtype=torch.uint8)
        else:
            zeros = stored.zeros.rows(outputs[columns], device)[:, groups]
        values = torch.where(filling, zeros.repeat_interleave(order.group_size, dim=1), values)
        qweight[:, words], qzeros[:, words] = packing.pack(values.T), packing.pack(zeros.T)
        scales[:, columns] = exact.T
        lost, size = lost + (exact.half() - exact).square().sum(), size + exact.square().sum()
        largest = torch.maximum(largest, exact.abs().max())

    _check_scales(stored, *torch.stack((lost, size, largest)).tolist())
    return AwqWeight(qweight, scales, qzeros, order.group_size, bits)


def _check_scales(stored: StoredWeight, lost: float, size: float, largest: float) -> None:
    cure = "Use a checkpoint whose weights fit fp16, which is all that a V100 has."
    if not largest * ((1 << stored.scheme.bits) - 1) <= torch.finfo(torch.float16).max:
        raise Refusal(f"{stored.name}: a scale is {largest:g}. {cure}")
    # A tiny scale among ordinary ones belongs to weights that do not matter.
    if lost > 0.01**2 * size:
        raise Refusal(f"{stored.name}: its scales are all tiny, at most {largest:g}. {cure}")


def dequantise(stored: StoredWeight) -> torch.Tensor:
    """The whole fp32 [N, K] matrix, on the device of the stored tensors."""
    device, groups = stored.values.tensor.device, stored.groups()
    rows = torch.arange(stored.n, device="cpu")
    zeros = (
        stored.zeros.rows(rows, device)[:, groups] if stored.zeros else 1 << stored.scheme.bits - 1
    )
    values = stored.values.rows(rows, device)[:, : stored.k].float()
    return values.sub_(zeros).mul_(stored.scales.rows(rows, device)[:, groups])
