"""vLLM's linear layers on our GEMM."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from vllm.model_executor.layers.linear import LinearMethodBase
from vllm.model_executor.utils import set_weight_attrs

from vllm_sm70.ops.gemm.op import awq_gemm_sm70, fp16_linear, paired_linear
from vllm_sm70.ops.gemm.prepare import PreparedWeight
from vllm_sm70.plugin.loading.shards import Shard, random_shard, take_shard
from vllm_sm70.plugin.loading.stream import QuantisedTensor


class Part(torch.nn.Module):
    """Neighbouring outputs of a layer that one launch computes. Most layers have only one."""

    gather: torch.Tensor | None

    def __init__(self, shards: list[Shard]) -> None:
        super().__init__()
        first = shards[0]
        self.is_quantised, self.gated = isinstance(first.weight, PreparedWeight), False
        dims = {"words": 2, "scales": 1, "zeros": 1} if self.is_quantised else {"weight": 0}
        for (name, dim), *tensors in zip(dims.items(), *(s.tensors for s in shards), strict=True):
            joined = torch.cat(tensors, dim) if len(tensors) > 1 else tensors[0]
            self.register_parameter(name, torch.nn.Parameter(joined, requires_grad=False))
        gather = None if first.gather is None else first.gather.to(joined.device)
        self.register_buffer("gather", gather, persistent=False)

    @staticmethod
    def can_join(a: Shard, b: Shard) -> bool:
        def kind(shard: Shard) -> object:
            weight = shard.weight
            layout = isinstance(weight, PreparedWeight) and (
                weight.words.shape[:2],
                len(weight.scales),
            )
            return layout, shard.gather is not None and shard.gather.tolist()

        return kind(a) == kind(b)

    def prepared(self: Any) -> PreparedWeight:
        return PreparedWeight(self.words, self.scales, self.zeros, self.gated)

    def forward(self: Any, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        if self.gather is not None:
            x = x.index_select(-1, self.gather)
        if self.is_quantised:
            return awq_gemm_sm70(x, self.prepared(), bias)
        return fp16_linear(x, self.weight, bias)


class SM70TurboMindLinearKernel(LinearMethodBase):
    """Takes each of a layer's matrices as the checkpoint has it, quantised or plain.

    A quantised one goes through the AWQ layout into prepared tiles as soon as it arrives, so the
    checkpoint's own tensors are never all on the card.
    """

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        self._sizes, self._k, self._whole_k = (
            output_partition_sizes,
            input_size_per_partition,
            input_size,
        )
        self._filled = torch.zeros(sum(self._sizes), dtype=torch.bool, device="cpu")
        self._shards: dict[int, Shard] = {}
        # It holds nothing, and is there for the model to call its loader.
        layer.weight = torch.nn.Parameter(torch.empty(0, dtype=params_dtype), requires_grad=False)
        set_weight_attrs(layer.weight, {"weight_loader": partial(self._load, layer)})

    def _outputs(self, layer: Any, count: int, shard_id: tuple[Any, ...]) -> torch.Tensor:
        """For each of the layer's outputs, its row in this matrix or -1. vLLM's own loader finds
        that out, by sharding the rows' numbers as if they were the layer's bias."""
        numbers = torch.nn.Parameter(torch.full_like(self._filled, -1, dtype=torch.long), False)
        set_weight_attrs(numbers, {"output_dim": 0})
        layer.weight_loader(numbers, torch.arange(count, device="cpu"), *shard_id)
        return numbers.data

    def _load(
        self, layer: Any, parameter: torch.Tensor, matrix: torch.Tensor, *shard_id: Any
    ) -> None:
        if isinstance(matrix, QuantisedTensor):
            matrix.stored()
        if matrix.shape[1:] != (self._whole_k,):
            raise ValueError(f"the layer has {self._whole_k} inputs")
        rows = self._outputs(layer, len(matrix), shard_id)
        mine = (rows >= 0).nonzero()[:, 0]
        first = layer.tp_rank * self._k if self._k < self._whole_k else 0
        name, inputs = getattr(layer, "prefix", "lm_head"), range(first, first + self._k)
        self._add(layer, mine, take_shard(name, matrix, rows[mine], inputs, parameter.device))

    def fill_at_random(self, layer: Any) -> None:
        scheme, n = layer.quant_config.expected_scheme(layer.prefix), len(self._filled)
        self._add(layer, torch.arange(n), random_shard(scheme, n, self._k, layer.weight.device))

    def _add(self, layer: Any, outputs: torch.Tensor, shard: Shard) -> None:
        if self._filled[outputs].any():
            raise ValueError("the layer has been given these outputs already")
        self._filled[outputs], self._shards[int(outputs[0])] = True, shard
        if not self._filled.all():
            return
        runs: list[list[Shard]] = []
        for _, each in sorted(self._shards.items()):
            if not runs or not Part.can_join(runs[-1][0], each):
                runs.append([])
            runs[-1].append(each)
        self._shards.clear()
        layer.parts = torch.nn.ModuleList(map(Part, runs))
        if len(runs) == 1 and not layer.parts[0].is_quantised:
            # Some models read a plain layer's weight themselves.
            layer.weight.data = layer.parts[0].weight.data

    def missing(self, name: str, fused: dict[str, list[str]]) -> list[str]:
        """The checkpoint's modules that this layer still waits for."""
        parent, dot, own = name.rpartition(".")
        parts = fused.get(own, [own])
        pieces = self._filled.split(self._sizes)
        # A module that fills several pieces, as in_proj_qkv does, comes first.
        owners = (
            parts[max(0, i + len(parts) - len(pieces))]
            for i, piece in enumerate(pieces)
            if not piece.all()
        )
        return [parent + dot + owner for owner in dict.fromkeys(owners)]

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        if len(layer.parts) == 1:
            y: torch.Tensor = layer.parts[0](x, bias)
            return y
        y = torch.cat([part(x, None) for part in layer.parts], dim=-1)
        return y if bias is None else y + bias


def apply_both(wide: Any, narrow: Any, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Two column-parallel layers without biases, which share a launch if only one is quantised."""
    first, second = getattr(wide, "parts", []), getattr(narrow, "parts", [])
    if (
        len(first) == len(second) == 1
        and first[0].is_quantised
        and first[0].gather is None
        and not second[0].is_quantised
    ):
        return paired_linear(x, first[0].prepared(), second[0].weight)
    return wide(x)[0], narrow(x)[0]


def accept_quantised_head(head: Any) -> None:
    """Models build their head unquantised. It changes over if the checkpoint's is quantised."""
    load_plain = head.weight.weight_loader

    def load(parameter: torch.Tensor, matrix: torch.Tensor) -> None:
        if not isinstance(matrix, QuantisedTensor):
            return load_plain(parameter, matrix)  # type: ignore[no-any-return]
        (n, k), parameter.data = parameter.shape, parameter.new_empty(0)
        head.quant_method = SM70TurboMindLinearKernel()
        with parameter.device:
            head.quant_method.create_weights(head, k, [n], k, n, parameter.dtype)
        head.weight.weight_loader(head.weight, matrix)

    head.weight.weight_loader = load
