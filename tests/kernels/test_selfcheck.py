"""The start-up check: it runs every kernel, catches a damaged one and tolerates Volta's adder."""

from dataclasses import replace

import pytest
import torch

from tests.emulator import Emulator
from vllm_sm70.ops.selfcheck import CHECKS, run_checks
from vllm_sm70.runtime import cuda
from vllm_sm70.runtime.card import KernelError
from vllm_sm70.tiles import ATTENTION_TILES, DECODE_TILES, DELTANET, EXPERT_TILES, KERNELS

CPU = torch.device("cpu")


def test_no_kernel_is_without_a_check():
    assert {kernel.name for check in CHECKS.values() for kernel in check.kernels} == set(KERNELS)


@pytest.mark.parametrize("name", CHECKS)
def test_every_kernel_runs_and_passes_with_a_truncating_adder(name, device, monkeypatch):
    card, started = cuda.card_for(device), set()
    monkeypatch.setattr(card, "truncates", True, raising=False)
    launch = card.launch
    monkeypatch.setattr(
        card, "launch", lambda plan, *rest: started.add(plan.kernel) or launch(plan, *rest)
    )
    run_checks([name], device)
    assert started == set(CHECKS[name].kernels)


@pytest.mark.parametrize(
    ("name", "victim"),
    [
        ("gemm-Int4", DECODE_TILES[1].kernel),
        ("experts-Int4", EXPERT_TILES["Int4"].down[1].kernel),
        ("attention-E5m2-64", ATTENTION_TILES["E5m2", 64].prefill),
        ("deltanet", DELTANET["scan"]),
    ],
)
def test_a_kernel_that_does_half_its_work_is_named(name, victim, monkeypatch):
    class Damaged(Emulator):
        def _start(self, function, launch, arguments):
            if launch.kernel == victim:
                launch = replace(launch, grid=(launch.grid[0] // 2, *launch.grid[1:]))
            super()._start(function, launch, arguments)

    monkeypatch.setitem(cuda.cards, CPU, Damaged())
    with pytest.raises(KernelError, match=f"{victim.name}.* gave a wrong answer"):
        run_checks([name], CPU)
