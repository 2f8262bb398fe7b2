"""The emulator itself: it agrees with a GPU, and it notices the mistakes that it is there for."""

import pytest
import torch

from build_support.extra import ExtraCard
from vllm_sm70.runtime.card import KernelError, Launch
from vllm_sm70.tiles import Kernel

PROBE = Kernel("probe_primitives", "probes.cu", "probes::Primitives", threads=32)
FAULTY = Kernel("probe_faulty", "probes.cu", "probes::Faulty", threads=64)


@pytest.mark.gpu
@pytest.mark.parametrize("whole_numbers", [True, False])
def test_the_emulator_agrees_with_the_real_instructions(whole_numbers, emulator, gpu):
    operands, sums = 8 * torch.randn(32, 8), 8 * torch.randn(32, 16)
    if whole_numbers:
        operands, sums = operands.round(), sums.round()
    bits = torch.randint(-(2**31), 2**31, (32, 3), dtype=torch.int32)
    on_host = [operands.half(), bits, sums, torch.zeros(32, 6, dtype=torch.int32)]
    on_card = [tensor.to(gpu) for tensor in on_host]
    emulator.launch(Launch(PROBE, (1, 1, 1), 32), *on_host)
    ExtraCard(0).launch(Launch(PROBE, (1, 1, 1), 32), *on_card)
    assert torch.equal(on_card[3].cpu(), on_host[3])
    torch.testing.assert_close(
        on_card[2].cpu(), on_host[2], rtol=0, atol=0 if whole_numbers else 2e-4
    )


def rotated(emulator, fault, shared_bytes=256):
    values, result = torch.arange(64.0), torch.zeros(64)
    emulator.launch(Launch(FAULTY, (1, 1, 1), 64, shared_bytes), fault, values, result)
    return torch.equal(result, values.roll(32))


def test_a_missing_barrier_changes_the_result(emulator):
    assert rotated(emulator, 0)
    assert not rotated(emulator, 1)


@pytest.mark.parametrize(
    ("fault", "message"),
    [(2, "diverged"), (3, "out-of-bounds"), (4, "out-of-bounds"), (5, "misaligned")],
)
def test_other_mistakes_stop_the_launch(fault, message, emulator):
    with pytest.raises(KernelError, match=message):
        rotated(emulator, fault)
    assert rotated(emulator, 0)


def test_no_launch_gets_more_shared_memory_than_a_v100_has(emulator):
    assert rotated(emulator, 0, 96 << 10)
    with pytest.raises(KernelError, match="a V100 has 98304"):
        rotated(emulator, 0, (96 << 10) + 1)
