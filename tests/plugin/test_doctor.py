"""What the doctor says of a model. Here its task runs in this process, which has vLLM already."""

import json
import math
import shlex

import pytest
import transformers
import typer
from typer.testing import CliRunner

from tests.plugin.ranks import load
from tests.support.checkpoints import Checkpoint
from tests.support.float_writers import FP8_BLOCK, MXFP4, NVFP4, W8A8
from tests.support.mixtures import mixed_checkpoint
from vllm_sm70.cli.doctor import checks, tasks
from vllm_sm70.cli.doctor.command import doctor
from vllm_sm70.cli.doctor.model import model_findings
from vllm_sm70.machine.budget import GIB, USABLE
from vllm_sm70.models.families import QWEN3_5
from vllm_sm70.models.plan import Plan
from vllm_sm70.plugin.compat.api import WORKING_BYTES

pytestmark = pytest.mark.per_release


@pytest.fixture(autouse=True)
def _in_this_process(monkeypatch):
    def run(task, *arguments, **environment):
        return json.loads(json.dumps(tasks.run(task, json.loads(json.dumps(arguments)))))

    monkeypatch.setattr(checks, "apart", run)


def failure(folder, ranks=1, gib=32, **flags):
    _, findings = model_findings(str(folder), Plan(ranks, **flags), gib)
    (failed,) = (finding for finding in findings if finding.fix)
    return failed


@pytest.mark.parametrize("family", ["hybrid", "hybrid_moe"])
def test_sizes_are_those_of_the_loaded_model_and_need_only_the_headers(family, tmp_path):
    folder = Checkpoint(tmp_path, family, hidden_size=1024).folder
    model = load(folder, tp=2, language_model_only=False)
    real = {tensor.data_ptr(): tensor.nbytes for tensor in (*model.parameters(), *model.buffers())}
    file = folder / "model.safetensors"
    stored = file.read_bytes()
    header = 8 + int.from_bytes(stored[:8], "little")
    file.unlink()
    file.write_bytes(stored[:header].ljust(len(stored), b"\xff"))

    sizes, findings = model_findings(str(folder), Plan(2), 16)
    assert [finding.fix for finding in findings] == [None] * 3
    assert sizes["loads"] and sizes["quantisation"] == "compressed-tensors"
    assert math.isclose(sizes["weights_gib"], sum(real.values()) / 2**30, abs_tol=0.0006)
    assert sizes["longest_context"] == 4096


def test_each_formats_size_is_that_of_the_loaded_model(tmp_path):
    special = {".*q_proj": FP8_BLOCK, ".*o_proj": MXFP4, ".*down_": W8A8}
    folder = mixed_checkpoint(tmp_path, "llama", NVFP4, special, num_hidden_layers=1).folder
    layer = load(folder, tp=2).model.layers[0]
    query, key_value = layer.self_attn.qkv_proj.parts
    held = {
        "FP8": [query],
        "NVFP4": [key_value, *layer.mlp.gate_up_proj.parts],
        "MXFP4": layer.self_attn.o_proj.parts,
        "INT8": layer.mlp.down_proj.parts,
    }
    sizes, (verdict, *_) = model_findings(str(folder), Plan(2), 16)
    assert sizes["quantised_bytes"] == {
        name: sum(part.prepared().nbytes for part in parts) for name, parts in held.items()
    }
    assert all(f"GiB of {name}" in verdict.found for name in held)
    assert "Activations are not quantised" in verdict.found


def test_a_missing_tensor_is_named_with_the_command_that_fetches_it(tmp_path):
    checkpoint = Checkpoint(tmp_path / "my model", "llama")
    with checkpoint.editing_tensors() as tensors:
        del tensors["model.layers.1.mlp.down_proj.weight_zero_point"]
    failed = failure(checkpoint.folder)
    assert "model.layers.1.mlp.down_proj: weight_zero_point is missing" in failed.found
    assert failed.fix.endswith(f"--local-dir '{checkpoint.folder}'")


def test_ranks_that_the_heads_do_not_allow_and_a_card_that_is_too_small(tmp_path):
    folder = Checkpoint(tmp_path, "hybrid").folder
    assert failure(folder, ranks=4).fix.startswith("Use one of 1, 2,")
    assert failure(folder, gib=1).fix.endswith("--tensor-parallel-size 2")


def test_a_folder_that_holds_no_model(tmp_path):
    assert str(tmp_path) in failure(tmp_path).found


def test_brackets_in_a_path_are_named(tmp_path):
    failed = failure(Checkpoint(tmp_path / "[bold]", "llama").folder)
    assert "[bold]/quantised: vLLM takes the brackets" in failed.found
    assert failed.fix.startswith("Rename")


def test_a_model_that_needs_triton_gets_the_verdict_for_a_v100(tmp_path):
    shape = {"hidden_size": 72, "num_attention_heads": 2, "intermediate_size": 64}
    config = transformers.BertConfig(**shape, num_hidden_layers=1, vocab_size=100)
    transformers.BertModel(config).save_pretrained(tmp_path)
    sizes, findings = model_findings(str(tmp_path), Plan(), 16)
    assert [finding.fix for finding in findings] == [None] * 3, findings
    assert "On a V100 it needs" in findings[0].found and "heads of size 36" in findings[0].found
    assert sizes["longest_context"] == 512


MTP = {"method": "mtp", "num_speculative_tokens": 3}
TIGHT_GIB = (WORKING_BYTES / GIB + 0.3) / USABLE


def run_doctor(*words):
    app = typer.Typer(add_completion=False)
    app.command()(doctor)
    return CliRunner().invoke(app, list(map(str, words)))


def model_in(done):
    """vLLM logs to the same output here, since the task is in this process."""
    report = json.loads(done.stdout[done.stdout.index('{\n "format"') :])
    assert report["ok"], report["findings"]
    return report["model"]


def test_each_remedy_gives_what_its_own_flags_give(tmp_path):
    folder = Checkpoint(tmp_path, "hybrid", max_position_embeddings=1 << 19).folder
    asked = [folder, "--model-only", "--json", "--gpu-memory", TIGHT_GIB]
    asked += ["--speculative-config", json.dumps(MTP)]
    found = model_in(run_doctor(*asked))
    remedies = found["remedies"]
    assert [shlex.split(flags)[0] for flags in remedies] == [
        *("--kv-cache-dtype", "--language-model-only", "--speculative-config"),
        *("--kv-cache-dtype", "--tensor-parallel-size"),
    ]
    assert 1.9 < remedies["--kv-cache-dtype fp8"] / found["longest_context"] < 2.1
    # The drafter's attention layer is one more beside the model's own one.
    assert 1.9 < remedies["--speculative-config '{}'"] / found["longest_context"] < 2.3
    together = max(remedies, key=len)
    with_them = model_in(run_doctor(*asked, *shlex.split(together)))
    assert with_them["longest_context"] == remedies[together] == max(remedies.values())


def test_a_context_that_does_not_fit_fails_with_the_first_remedy_that_reaches_it(tmp_path):
    folder = Checkpoint(tmp_path, "llama", max_position_embeddings=1 << 20).folder
    fits = model_findings(str(folder), Plan(), TIGHT_GIB)[0]["longest_context"]
    assert failure(folder, gib=TIGHT_GIB, max_model_len=fits + 1).fix == "Use --kv-cache-dtype fp8"
    assert failure(folder, gib=TIGHT_GIB, max_model_len=3 * fits).fix.startswith("Drop --max-mod")


def test_the_model_alone_passes_without_a_v100_and_gets_its_launch_line(tmp_path):
    folder = Checkpoint(tmp_path / "my model", "hybrid").folder
    done = run_doctor(folder, "--model-only", "-tp", 2, "--max-model-len", "2K")
    assert done.exit_code == 0, done.output
    flags = f"--tensor-parallel-size 2 --max-model-len 2048 {QWEN3_5.optional_flags()}"
    assert done.stdout.endswith(f"to serve it: vllm serve '{folder}' {flags}\n")
    assert run_doctor(tmp_path, "--model-only").exit_code == 1


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--model-only"], "it needs a MODEL"),
        (["--kv-cache-dtype", "fp8"], "it needs a MODEL"),
        (["model", "--max-model-len", "0"], "give a number of tokens"),
        (["model", "--speculative-config", "[3]"], "give a JSON object"),
        (["model", "--speculative-config", "{method: mtp}"], "give a JSON object"),
    ],
)
def test_bad_flags(words, message):
    done = run_doctor(*words)
    assert done.exit_code == 2 and message in done.output
