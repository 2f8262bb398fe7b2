"""What stands in for this release's compiled libraries."""

import ast
import gc
import pickle
import re
import weakref
from pathlib import Path

import pytest
import torch
import vllm
from vllm import _custom_ops
from vllm.config import KVTransferConfig
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding

from tests.plugin.ranks import configure
from tests.support.checkpoints import Checkpoint
from tests.support.weights import relative_error
from vllm_sm70.errors import Refusal
from vllm_sm70.plugin.compat.v0_35 import flags, libraries, op_forms, ops

VLLM = Path(vllm.__file__).parent


def test_every_compiled_library_is_stood_in_for_or_kept_out():
    names = {
        ".".join(file.relative_to(VLLM).parts).removesuffix(".abi3.so")
        for file in VLLM.rglob("*.so")
    }
    assert names == {*libraries.EMPTY, *libraries.ABSENT}
    assert "/vllm/" not in "".join(re.findall(r"/\S+\.so", Path("/proc/self/maps").read_text()))


@pytest.mark.parametrize("name", ops.WRITTEN)
def test_a_graph_that_calls_an_op_can_be_pickled_for_the_compile_cache(name):
    namespace, _, op = name.partition("::")
    graph = torch.fx.Graph()
    graph.output(graph.call_function(getattr(getattr(torch.ops, namespace), op).default))
    assert (
        f"torch.ops.{namespace}.{op}.default(" in (module := torch.fx.GraphModule({}, graph)).code
    )
    assert op.encode() in pickle.dumps(module)


def looked_up_without_a_call(file):
    """The ops that a file names, but for those that it first asks for."""
    source = file.read_text()
    nodes = list(ast.walk(ast.parse(source)))
    called = {node.func for node in nodes if isinstance(node, ast.Call)}
    named = {
        node.attr
        for node in nodes
        if isinstance(node, ast.Attribute)
        and node not in called
        and ast.unparse(node.value) == "torch.ops._C"
    }
    return named - set(re.findall(r'hasattr\(\s*torch\.ops\._C,\s*"(\w+)"', source))


def test_the_ops_that_layers_and_compiler_passes_name_are_there():
    files = [*(VLLM / "compilation").rglob("*.py"), VLLM / "model_executor/layers/activation.py"]
    named = {name for file in files for name in looked_up_without_a_call(file)}
    assert named <= {*ops.NAMED, "rms_norm", "rotary_embedding"} and len(named) > 20


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("_C::fused_add_rms_norm", lambda x: _custom_ops.fused_add_rms_norm(x, x, x[0], 1e-6)),
        ("_C::gelu_and_mul", lambda x: torch.ops._C.gelu_and_mul(x, x)),
        ("_C::awq_gemm", lambda x: _custom_ops.awq_gemm(x, x, x, x, 1)),
        ("_moe_C::moe_sum", lambda x: _custom_ops.moe_sum(x, x)),
        ("_C_cache_ops::swap_blocks", lambda x: _custom_ops.swap_blocks(x, x, 1, x)),
    ],
)
def test_any_other_op_is_refused_by_name(name, call):
    with pytest.raises(Refusal, match=f"^{name}: .* a V100 cannot run"):
        call(torch.ones(2, 2))


def test_vllm_finds_that_an_optional_op_is_absent():
    assert not hasattr(torch.ops._C, "gelu_tanh")


@pytest.mark.parametrize(
    ("own", "padding", "added"),
    [((0, 5), 3, (9, 9)), ((5, 9), 4, (9, 9)), ((9, 9), 8, (9, 9)), ((2, 6), 1, (9, 11))],
)
def test_a_ranks_part_of_the_embedding(own, padding, added):
    table, ids = torch.randn(8, 4).half(), torch.arange(12, dtype=torch.int32)
    expected = torch.zeros(12, 4).half()
    held = own[1] - own[0]
    expected[slice(*own)] = table[:held]
    expected[slice(*added)] = table[held + padding :][: added[1] - added[0]]
    embed = _custom_ops.vocab_parallel_embedding
    for run in (embed, torch.compile(embed, fullgraph=True, backend="aot_eager")):
        assert torch.equal(run(ids, table, *own, padding, *added), expected)


@pytest.mark.parametrize(("shape", "weights"), [((5, 64), (64,)), ((3, 5, 2, 64), (3, 64))])
def test_the_norm_of_a_block_drafters_context(shape, weights):
    x, weights = torch.randn(shape).half(), torch.randn(weights).half()
    _custom_ops.rms_norm(out := torch.empty_like(x), x, weights, 1e-6)
    for row, found, own in zip(x, out, weights.expand(len(x), -1), strict=True):
        expected = row.double() / row.double().square().mean(-1, True).sqrt() * own
        assert relative_error(found, expected) < 1e-3


@pytest.mark.parametrize("in_halves", [True, False])
def test_its_rotary_embedding(in_halves):
    angles, positions = torch.rand(9, 4) * 6, torch.tensor([8, 0, 3])
    table, (queries, keys) = torch.cat((angles.cos(), angles.sin()), 1), torch.randn(2, 3, 24)
    expected = RotaryEmbedding.forward_static(positions, queries, keys, 12, 8, table, in_halves)
    _custom_ops.rotary_embedding(positions, queries, keys, 12, table, in_halves)
    torch.testing.assert_close((queries, keys), expected)


def test_a_weak_reference_shares_the_memory_and_does_not_keep_it():
    tensor = torch.arange(12.0).view(3, 4)[1:, ::2]
    alias, storage = torch.ops._C.weak_ref_tensor(tensor), weakref.ref(tensor.untyped_storage())
    assert alias.data_ptr() == tensor.data_ptr() and torch.equal(alias, tensor)
    del tensor
    assert storage() is None


def test_a_view_on_the_device_keeps_the_memory_while_a_parameter_has_it():
    tensor, parameter = torch.ones(4), torch.nn.Parameter(torch.empty(0))
    parameter.data, kept = op_forms.owning_alias(tensor, tensor.device), weakref.ref(tensor)
    del tensor
    gc.collect()
    assert kept() is not None and parameter.sum() == 4
    del parameter
    gc.collect()
    assert kept() is None


@pytest.mark.gpu
def test_the_device_reads_what_the_host_writes_to_pinned_memory(gpu):
    host = torch.zeros(4, pin_memory=True)
    view = torch.ops._C.get_cuda_view_from_cpu_tensor(host)
    host += 2
    assert view.is_cuda and view.sum() == 8
    assert torch.ops._C.get_cuda_view_from_cpu_tensor(torch.ones(3)).sum() == 3


VALUES = {
    "kv_offloading_size": 1.0,
    "quantization_config": {"linear": "fp8_per_tensor"},
    "mm_encoder_attn_dtype": "fp8",
    "device_ids": [1],
}


@pytest.mark.parametrize("name", flags.REFUSED)
def test_a_flag_that_needs_what_we_lack_is_refused_by_name(name, tmp_path, in_this_process):
    with pytest.raises(Refusal, match=f"^--{name.replace('_', '-')}: "):
        configure(Checkpoint(tmp_path, "granite").folder, **{name: VALUES.get(name, True)})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("kv_transfer_config", KVTransferConfig("OffloadingConnector", kv_role="kv_both")),
        ("all2all_backend", "deepep_low_latency"),
        ("compilation_config", {"dynamic_shapes_config": {"type": "unbacked"}}),
    ],
)
def test_so_are_some_values_of_other_flags(name, value, tmp_path, in_this_process):
    with pytest.raises(Refusal, match=f"^--{name.replace('_', '-')}: "):
        configure(Checkpoint(tmp_path, "granite").folder, **{name: value})


def test_and_process_groups_that_torch_cannot_split(tmp_path, in_this_process, monkeypatch):
    monkeypatch.setenv("VLLM_DISTRIBUTED_USE_SPLIT_GROUP", "1")
    with pytest.raises(Refusal, match=r"^VLLM_DISTRIBUTED_USE_SPLIT_GROUP: "):
        configure(Checkpoint(tmp_path, "granite").folder)
