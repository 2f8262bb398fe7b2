"""Lets the served GPU tests run on a host that has vLLM 0.19.1's Python side but none of its
compiled libraries, such as one whose torch they were not built for. vLLM 0.35 needs none of this.

    python -m tests.support.bare_host SITE     SITE holds an unpacked vLLM wheel without its *.so

Every compiled op exists by name, so that vLLM imports, and fails if it is called. The few that the
served path does call, all of them real on sm_70, are written in PyTorch here.
"""

import re
import sys
from functools import cache
from pathlib import Path

import torch

MODULES = ("_C", "_C_stable_libtorch", "_moe_C", "vllm_flash_attn/_vllm_fa2_C")


def _penalise(logits, prompt_mask, output_mask, penalties):
    factors = torch.where(prompt_mask | output_mask, penalties[:, None], 1)
    logits.mul_(torch.where(logits > 0, 1 / factors, factors))


def _weak_ref(tensor):
    """It must not own the memory, or each CUDA graph would keep all its layers' outputs."""
    storage = tensor.untyped_storage()
    view = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), tensor.device, storage.nbytes()
    )
    return tensor.new_empty(0).set_(view, tensor.storage_offset(), tensor.shape, tensor.stride())


def _router(name):
    def run(*arguments):
        from vllm_sm70.plugin.compat.v0_19.patches import cpu

        getattr(cpu, name)(*arguments)

    return "(Tensor(a!) w, Tensor(b!) c, Tensor s, Tensor l, bool r, Tensor? b) -> ()", run


def _grouped_topk(logits, groups, top_groups, top_k, renormalize, scale, bias, takes_sigmoid):
    from vllm_sm70.ops.router.calls import Route, Scoring
    from vllm_sm70.ops.router.reference import route

    types = torch.float32, torch.int32, torch.int32
    results = [logits.new_empty(len(logits), top_k, dtype=dtype) for dtype in types]
    scoring = Scoring.SIGMOID if takes_sigmoid else Scoring.GIVEN
    route(Route(*results, logits, bias, None, scoring, renormalize, scale, groups, top_groups))
    return results[0], results[1]


WRITTEN = {
    "_C.weak_ref_tensor": ("(Tensor x) -> Tensor", _weak_ref),
    "_C.apply_repetition_penalties_": (
        "(Tensor(a!) l, Tensor p, Tensor o, Tensor f) -> ()",
        _penalise,
    ),
    "_moe_C.topk_softmax": _router("topk_softmax"),
    "_moe_C.topk_sigmoid": _router("topk_sigmoid"),
    "_moe_C.grouped_topk": (
        "(Tensor l, int g, int t, int k, bool r, float s, Tensor b, int f) -> (Tensor, Tensor)",
        _grouped_topk,
    ),
}


@cache
def define_ops(names):
    for name in names.split():
        asks = "_support" in name
        schema, run = WRITTEN.get(
            name, ("(int x) -> bool", lambda _: False) if asks else ("(Tensor x) -> ()", None)
        )
        torch.library.define(name.replace(".", "::", 1), schema)
        if run:
            torch.library.impl(name.replace(".", "::", 1), "default", run)


if __name__ == "__main__":
    package = Path(sys.argv[1], "vllm")
    text = "".join(file.read_text() for file in package.rglob("*.py"))
    names = set(re.findall(r"torch\.ops\.((?:_C|_moe_C)\.\w+)", text))
    found = " ".join([*sorted(names), "_C.scaled_fp4_quant.out"])
    for module in MODULES:
        (package / f"{module}.py").write_text(
            f"from tests.support.bare_host import define_ops\ndefine_ops({found!r})\n"
        )
