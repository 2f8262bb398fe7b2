"""vLLM's mixture-of-experts layer on our kernels. Routers and process groups stay vLLM's."""

from __future__ import annotations

from functools import partial
from itertools import product
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase
from vllm.model_executor.utils import set_weight_attrs

from vllm_sm70.formats.errors import Refusal
from vllm_sm70.ops.experts.calls import MOST_CHOICES, MOST_EXPERTS, Experts
from vllm_sm70.ops.experts.op import experts
from vllm_sm70.plugin.loading.shards import Shard, random_shard, take_shard
from vllm_sm70.plugin.loading.stream import QuantisedTensor
from vllm_sm70.tiles import CHUNK

_PROJECTIONS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}


def _require_supported(layer: Any, experts_here: int, hidden: int, inner: int) -> None:
    moe = layer.moe_config
    faults = {
        f"{experts_here} experts on a rank, and we take {MOST_EXPERTS}": experts_here
        > MOST_EXPERTS,
        f"{layer.top_k} experts a token, and we take {MOST_CHOICES}": layer.top_k > MOST_CHOICES,
        f"the activation {moe.activation.value}, and we have silu": moe.activation.value != "silu",
        "experts with biases": moe.has_bias,
        "router weights on the experts' inputs": layer.apply_router_weight_on_input,
        f"a hidden size of {hidden}, which is no multiple of {CHUNK}": hidden % CHUNK,
        "data parallelism, which would exchange tokens between ranks": moe.dp_size > 1,
    }
    if fault := next((fault for fault, found in faults.items() if found), None):
        raise Refusal(f"{layer.layer_name} has {fault}. vllm-sm70 cannot serve that.")
    if inner % CHUNK:
        raise Refusal(
            f"{layer.layer_name}: a rank would get {inner} of each expert's columns, which is no "
            f"multiple of {CHUNK}. Add --enable-expert-parallel, or lower --tensor-parallel-size."
        )


class SM70Experts(FusedMoEMethodBase):
    """Prepares each expert's matrices as they arrive, straight into their places in two stacks."""

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        self._count, self._hidden, self._inner = (
            num_experts,
            hidden_size,
            intermediate_size_per_partition,
        )
        _require_supported(layer, self._count, self._hidden, self._inner)
        places = range(num_experts) if layer.expert_map is None else layer.expert_map.tolist()
        self._places = {expert: place for expert, place in enumerate(places) if place >= 0}
        self._waiting = set(product(self._places, _PROJECTIONS))
        self._kind: object = None
        layer.gate_up, layer.down = torch.nn.ParameterList(), torch.nn.ParameterList()
        # These hold nothing, and are there for the model to call their loader.
        for name in ("w13_weight", "w2_weight"):
            parameter = torch.nn.Parameter(torch.empty(0, dtype=params_dtype), requires_grad=False)
            set_weight_attrs(parameter, {"weight_loader": partial(self._load, layer)})
            layer.register_parameter(name, parameter)

    def _load(
        self,
        layer: Any,
        parameter: torch.Tensor,
        matrix: torch.Tensor,
        weight_name: str,
        shard_id: str,
        expert_id: int,
        return_success: bool = False,
    ) -> bool:
        if expert_id not in self._places:
            return False
        if isinstance(matrix, QuantisedTensor):
            matrix.stored()
        name = f"{layer.layer_name}.{expert_id}.{_PROJECTIONS[shard_id]}"
        ranges = [
            range(layer.tp_rank * self._inner, (layer.tp_rank + 1) * self._inner),
            range(self._hidden),
        ]
        shape = [layer.tp_size * self._inner, self._hidden]
        if shard_id == "w2":
            ranges.reverse()
            shape.reverse()
        if list(matrix.shape) != shape:
            raise ValueError(f"{name} should be {shape}")
        outputs = torch.arange(ranges[0].start, ranges[0].stop, device="cpu")
        shard = take_shard(name, matrix, outputs, ranges[1], parameter.device)
        if shard.gather is not None:
            raise Refusal(
                f"{name}: experts cannot reorder their activations. Use a checkpoint without that."
            )
        self._put(layer, name, shard_id, self._places[expert_id], shard)
        self._waiting.discard((expert_id, shard_id))
        return True

    def _put(self, layer: Any, name: str, shard_id: str, place: int | slice, shard: Shard) -> None:
        tensors, is_down = shard.tensors, shard_id == "w2"
        stack = layer.down if is_down else layer.gate_up
        # Gate and up take turns along the outputs, which is this dimension of each tensor.
        dims, step = ((2, 1, 1) if len(tensors) == 3 else (0,)), 1 if is_down else 2
        shapes = [
            [*t.shape[:d], t.shape[d] * step, *t.shape[d + 1 :]]
            for t, d in zip(tensors, dims, strict=True)
        ]
        kind = len(tensors) == 3 and tensors[0].shape[1]
        if not stack:
            stack.extend(
                torch.nn.Parameter(t.new_empty(self._count, *shape), requires_grad=False)
                for t, shape in zip(tensors, shapes, strict=True)
            )
        if self._kind not in (None, kind) or shapes != [list(whole.shape[1:]) for whole in stack]:
            raise Refusal(
                f"{name} is not quantised like the layer's other experts. "
                "Use a checkpoint that treats all experts of a layer alike."
            )
        self._kind = kind
        for whole, tensor, dim in zip(stack, tensors, dims, strict=True):
            whole.data.unflatten(1 + dim, (-1, step)).select(2 + dim, int(shard_id == "w3"))[
                place
            ] = tensor

    def fill_at_random(self, layer: Any) -> None:
        scheme = layer.quant_config.expected_scheme(f"{layer.layer_name}.0.gate_proj")
        for shard_id in _PROJECTIONS:
            n, k = (self._hidden, self._inner) if shard_id == "w2" else (self._inner, self._hidden)
            shard = random_shard(scheme, n, k, layer.w2_weight.device)
            self._put(layer, layer.layer_name, shard_id, slice(None), shard)

    def missing(self, name: str, fused: dict[str, list[str]]) -> list[str]:
        return [f"{name}.{expert}.{_PROJECTIONS[part]}" for expert, part in sorted(self._waiting)]

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def apply(
        self,
        layer: Any,
        x: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        shared_experts_input: torch.Tensor | None,
    ) -> torch.Tensor:
        routing = (topk_ids.int().contiguous(), topk_weights.float().contiguous(), layer.expert_map)
        return experts(Experts(x, *routing, list(layer.gate_up), list(layer.down)))
