"""The experts as a torch op: dispatch, experts, combine. Nothing here waits for the device."""

from __future__ import annotations

import torch

from vllm_sm70.ops.experts import reference
from vllm_sm70.ops.experts.calls import Experts, kernel_weights
from vllm_sm70.ops.experts.plan import plan_few
from vllm_sm70.ops.gemm.plan import DECODE_ROWS
from vllm_sm70.ops.gemm.run import Weights, activations, new_output
from vllm_sm70.ops.library import define
from vllm_sm70.runtime.card import Launch
from vllm_sm70.runtime.cuda import card_for
from vllm_sm70.tiles import EXPERT_COMBINE, EXPERT_DISPATCH, EXPERT_TILES, WARP, ceil_div

_FEW_GATE_UP_SHARED_BYTES = 640


class _Layer:
    """One call. Arguments follow the order of each kernel's `Args`."""

    def __init__(self, call: Experts) -> None:
        self.x, self.card = call.x, card_for(call.x.device)
        self.gate_up = kernel_weights(call.gate_up, gated=True)
        self.down = kernel_weights(call.down, gated=False)
        self.tiles = EXPERT_TILES[self.down.format]
        self.experts, (self.tokens, self.top) = len(call.down[0]), call.choices.shape
        self.pairs = self.tokens * self.top
        everywhere = self.experts if call.local is None else len(call.local)
        self.routing = (call.choices, call.weights, call.local, everywhere, self.tokens, self.top)

    def _integers(self, *shape: int) -> torch.Tensor:
        return self.x.new_empty(shape, dtype=torch.int32)

    def few(self) -> torch.Tensor:
        """The first launch dispatches for itself, and the second combines."""
        most, sms = min(self.pairs, self.experts), self.card.sm_count
        visits = (self._integers(most, 2), self._integers(1))
        w = self.gate_up
        hidden, output = new_output(self.x, most * self.tokens, w)
        plan = plan_few(self.tiles.gate_up, 8, most * w.n, w.k, sms)
        launch = plan.launch(w.n, most, _FEW_GATE_UP_SHARED_BYTES)
        self.card.launch(launch, *self.routing, *activations(self.x), *w.fields, *output, *visits)

        w = self.down
        y, output = new_output(self.x, self.tokens, w)
        launch = plan_few(self.tiles.down, self.tokens, w.n, most * w.k, sms).launch(
            w.n, 1, 8 * most
        )
        self.card.launch(
            launch, *activations(hidden), *w.fields, *output, *visits, most, self.tokens
        )
        return y

    def dispatch(self) -> tuple[torch.Tensor, torch.Tensor]:
        rows = self.tiles.grouped.rows
        order, runs = (
            self._integers(self.pairs),
            self._integers(self.pairs // rows + self.experts, 4),
        )
        launch = Launch(EXPERT_DISPATCH, (self.experts, 1, 1), EXPERT_DISPATCH.threads, 8 * WARP)
        self.card.launch(launch, *self.routing, order, runs, len(runs), rows)
        return order, runs

    def multiply(
        self, x: torch.Tensor, w: Weights, order: torch.Tensor, runs: torch.Tensor
    ) -> torch.Tensor:
        tile = self.tiles.grouped
        y, output = new_output(x, self.pairs, w)
        grid = (len(runs) * ceil_div(w.n, tile.columns), 1, 1)
        launch = Launch(tile.kernel, grid, tile.kernel.threads, tile.shared_bytes + 4 * tile.rows)
        self.card.launch(launch, *activations(x), *w.fields, *output, order, runs, self.top)
        return y

    def combine(self, results: torch.Tensor) -> torch.Tensor:
        y, output = new_output(self.x, self.tokens, self.down)
        grid = (self.tokens, ceil_div(self.down.n, 8 * EXPERT_COMBINE.threads), 1)
        launch = Launch(EXPERT_COMBINE, grid, EXPERT_COMBINE.threads)
        self.card.launch(launch, *self.routing, *activations(results), *output)
        return y


def experts_on_card(call: Experts) -> torch.Tensor:
    if not len(call.x):
        return torch.empty_like(call.x)
    layer = _Layer(call)
    if layer.tokens <= DECODE_ROWS:
        return layer.few()
    groups = layer.dispatch()
    hidden = layer.multiply(call.x, layer.gate_up, *groups)
    return layer.combine(layer.multiply(hidden, layer.down, *groups))


def experts(call: Experts) -> torch.Tensor:
    """Each token's weighted sum of down(silu(gate(x)) * up(x)) over its experts on this rank."""
    y: torch.Tensor = torch.ops.sm70.experts(*call)
    return y


define(
    "experts(Tensor x, Tensor choices, Tensor weights, Tensor? local, Tensor[] gate_up,"
    " Tensor[] down) -> Tensor",
    cuda=lambda *arguments: experts_on_card(Experts(*arguments)),
    cpu=lambda *arguments: reference.experts(Experts(*arguments)),
    fake=lambda x, *rest: x.new_empty(x.shape),
)
