"""The folder of a release: its names, and its refusal of a vLLM that it was not written for."""

import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import vllm

import vllm_sm70
from vllm_sm70.errors import Refusal
from vllm_sm70.install import advice
from vllm_sm70.plugin.compat import api, patch, releases

pytestmark = pytest.mark.per_release

PATCHES = patch.all_patches()
EACH_PATCH = pytest.mark.parametrize("each", PATCHES, ids=lambda each: each.target.split(":")[1])


def test_every_listed_name_is_there_and_is_used():
    package = Path(vllm_sm70.__file__).parent
    files = (*package.rglob("*.py"), *package.with_name("benchmarks").rglob("*.py"))
    users = "".join(f.read_text() for f in files if "compat" not in f.parts)
    for name in api.homes():
        # That one needs a driver, and tests/user_stack imports it.
        assert name == "GpuPlatformBase" or getattr(api, name) is not None
        assert name in users


@pytest.mark.parametrize("entry_point", [vllm_sm70.platform, vllm_sm70.register])
def test_an_unknown_release_is_refused_by_name(entry_point, monkeypatch):
    monkeypatch.setattr(releases, "installed", lambda: "0.20.0")
    monkeypatch.setattr(advice, "version", lambda _: "0.20.0")
    with pytest.raises(SystemExit, match=r"^vLLM 0\.20\.0: .* pip install vllm==0\.19\.1$"):
        entry_point()


@pytest.mark.parametrize("entry_point", [vllm_sm70.platform, vllm_sm70.register])
def test_a_bug_in_an_entry_point_ends_the_start_with_its_trace(entry_point, monkeypatch):
    monkeypatch.setattr("vllm_sm70.plugin.activation.require_release", lambda: 1 / 0)
    with pytest.raises(SystemExit, match=r"(?s)^Traceback.*ZeroDivisionError.*failed to load"):
        entry_point()


@EACH_PATCH
def test_a_target_that_is_gone_or_changed_is_refused_by_name(each, tmp_path, monkeypatch):
    each.check()
    assert each.reason.endswith(".") and each.until
    module, _, path = each.target.partition(":")
    assert each.digest or not module.startswith("vllm.")
    stem = Path(vllm.__file__).parents[1].joinpath(*module.split("."))
    original = stem / "__init__.py" if stem.is_dir() else stem.with_suffix(".py")
    copy = tmp_path / original.relative_to(Path(vllm.__file__).parents[1])
    copy.parent.mkdir(parents=True)
    shutil.copy(original, copy)
    monkeypatch.setattr(
        patch, "find_spec", lambda name: SimpleNamespace(origin=tmp_path / name / "_")
    )
    source, name = copy.read_text(), path.rpartition(".")[2]

    copy.write_text(f"# Another place in the file may change.\n{source}")
    each.check()
    copy.write_text(source.replace(name, "renamed"))
    with pytest.raises(Refusal, match=f"^{each.target}: .* it is gone"):
        each.check()
    if each.digest:
        copy.write_text(source.replace("(", "( ").replace(" = ", " =  ").replace("from ", "from _"))
        with pytest.raises(Refusal, match=f"^{each.target}: .* it is changed"):
            each.check()


def test_a_change_in_a_targets_last_line_counts(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "pinned").mkdir()
    file = tmp_path / "pinned" / "__init__.py"
    method = "    def f(\n        a,\n    ):\n        b = 1\n\n        return {}\n"
    source = "class A:\n" + method + "\n    c = {}\n"
    file.write_text(source.format(1, 1))
    each = replace(PATCHES[0], target="pinned:A.f", digest=patch.source_digest("pinned:A.f"))
    file.write_text(source.format(1, 2))
    each.check()
    file.write_text(source.format(2, 1))
    with pytest.raises(Refusal, match="changed"):
        each.check()
