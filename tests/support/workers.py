"""What tests put inside vLLM's worker processes."""

import torch

from tests.support.bypasses import bypasses
from vllm_sm70.ops.gemm import reference
from vllm_sm70.ops.gemm.op import _linear_op, linear_on_card
from vllm_sm70.runtime import cuda
from vllm_sm70.weights.fp16 import FP16


class Inspector:
    """A worker extension, called through /collective_rpc."""

    def bypasses(self):
        return bypasses()

    def what_runs_the_head(self):
        model, device = self.get_model(), self.model_runner.device
        hidden = torch.ones(
            1, model.config.text_config.hidden_size, dtype=torch.float16, device=device
        )
        if device.type == "cuda":
            with cuda.card_for(device).recording() as launched:
                model.compute_logits(hidden)
            return " ".join(launched)
        with torch.profiler.profile() as profile:
            model.compute_logits(hidden)
        return " ".join(event.name for event in profile.events() if event.name.startswith("sm70::"))

    def most_rows_of_logits(self):
        """Since it was first called."""
        if not hasattr(self, "rows"):
            self.rows = [0]
            self.get_model().language_model.logits_processor.register_forward_hook(
                lambda _, __, logits: self.rows.append(len(logits))
            )
        return str(max(self.rows))

    def bytes_on_the_card(self):
        return str(torch.cuda.memory_allocated())

    def overflow(self, state):
        """Makes the last norm overflow, or restores it."""
        weight = self.get_model().language_model.model.norm.weight.data
        if state == "on":
            self.sound_weight = weight.clone()
        weight.copy_(self.sound_weight if state == "off" else torch.full_like(weight, 65504))


def _on_emulator(x, weight, *rest):
    return (reference.linear if weight.format == FP16 else linear_on_card)(x, weight, *rest)


class EmulatedGemm:
    """A worker extension that sends the CPU's quantised layers to the emulated .cu kernels."""

    def emulate(self):
        from tests.emulator import Emulator

        self.emulator = cuda.cards[torch.device("cpu")] = Emulator(sm_count=4)
        self.library = torch.library.Library("sm70", "IMPL")
        self.library.impl("linear", _linear_op(_on_emulator), "CPU", allow_override=True)

    def emulated_launches(self):
        return str(self.emulator.seed)
