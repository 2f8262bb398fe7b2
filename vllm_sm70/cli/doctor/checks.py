"""The doctor's findings. What may hang or crash runs in a process of its own."""

from __future__ import annotations

import json
import os
import shlex
import subprocess
import sys
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path
from typing import Any

from vllm_sm70.cli.server import LOOPBACK
from vllm_sm70.formats.errors import DOWNLOAD_AGAIN
from vllm_sm70.plugin import links, machine
from vllm_sm70.plugin.activation import SWITCH, current_mode
from vllm_sm70.plugin.cards import all_gpus, only_voltas, visible_gpus
from vllm_sm70.plugin.machine import Finding

SECONDS = 900
_REPORT = "Please report it with the output of: vllm-sm70 doctor --json"


def _apart(task: str, *arguments: object, **environment: str) -> dict[str, Any]:
    """The result of one of `tasks`, or its `error`."""
    command = [sys.executable, "-m", f"{__package__}.tasks", task, json.dumps(arguments)]
    inherited = {name: value for name, value in os.environ.items() if name != "VLLM_PLUGINS"}
    try:
        done = subprocess.run(
            command,
            env=inherited | LOOPBACK | environment,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=SECONDS,
        )
    except subprocess.TimeoutExpired:
        return {"error": f"The check did not end in {SECONDS} s."}
    if done.returncode:
        last = done.stderr.strip().rpartition("\n")[2]
        return {"error": f"The check ended with status {done.returncode}. {last}"}
    result: dict[str, Any] = json.loads(done.stdout.splitlines()[-1])
    return result


def _settings() -> Iterator[Finding]:
    try:
        current_mode()
    except SystemExit as error:
        yield Finding("settings", str(error), f"unset {SWITCH} VLLM_PLUGINS")


def _cards(ranks: int) -> Iterator[Finding]:
    used, voltas = visible_gpus()[:ranks], sum(gpu.is_volta for gpu in all_gpus())
    found = ", ".join(f"{gpu.name} ({gpu.memory / 2**30:.0f} GiB)" for gpu in used) or "none"
    if sum(gpu.is_volta for gpu in used) == ranks:
        yield Finding("cards", found)
    elif voltas >= ranks:
        yield Finding("cards", f"the ranks would get {found}", only_voltas())
    elif voltas:
        yield Finding("cards", f"V100s for {voltas} of {ranks}", f"--tensor-parallel-size {voltas}")
    else:
        cure = f"To try vllm-sm70 without one: export {SWITCH}={'ptx' if used else 'cpu'}"
        yield Finding("cards", f"{found}, so no V100", cure)


def _links() -> Iterator[Finding]:
    voltas = list(takewhile(lambda gpu: gpu.is_volta, visible_gpus()))
    if len(voltas) > 1:
        fault = links.peer_fault(len(voltas))
        found = f"{links.kind(voltas)}, and {fault or 'copies between the cards arrive'}"
        yield Finding.of("links", found, not fault, "export NCCL_P2P_DISABLE=1")


def _kernels() -> Iterator[Finding]:
    for gpu in visible_gpus():
        if gpu.is_volta or (os.environ.get(SWITCH) == "ptx" and gpu.capability > (7, 0)):
            result = _apart("kernels", CUDA_VISIBLE_DEVICES=gpu.uuid)
            found = result.get("error") or f"all {result['kernels']} gave right answers"
            yield Finding.of(f"kernels on card {gpu.index}", found, "error" not in result, _REPORT)


def machine_findings(ranks: int) -> Iterator[Finding]:
    checks = {
        "settings": _settings(),
        "libraries": machine.findings(),
        "cards": _cards(ranks),
        "links": _links(),
        "kernels": _kernels(),
    }
    for subject, findings in checks.items():
        try:
            yield from findings
        except Exception as error:
            yield Finding(subject, f"the check failed with {error!r}", _REPORT)


def model_findings(model: str, ranks: int, gib: float) -> tuple[dict[str, Any], list[Finding]]:
    result = _apart("model", model, ranks, gib, **{SWITCH: "cpu"})
    asked = {"name": model, "tensor_parallel_size": ranks, "gpu_memory_gib": round(gib, 1)}
    if error := result.get("error"):
        # A refusal ends with its cure.
        found, _, cure = error.rpartition(". ")
        if not result.get("refused"):
            found, cure = error, "Check the model's name and its files."
        if cure == DOWNLOAD_AGAIN:
            where = ["REPOSITORY", "--local-dir", model] if Path(model).is_dir() else [model]
            cure = shlex.join(["hf", "download", "--force-download", *where])
        return {**asked, "loads": False}, [Finding("model", found, cure)]
    context = result["longest_context"]
    memory = (
        f"{result['weights_gib']:.2f} GiB of weights a rank, about {result['cache_gib']} GiB of "
        f"cache on a card of {gib:.0f} GiB, and a context of about {context} tokens"
    )
    return {**asked, "loads": True, **result}, [
        Finding("model", f"loads, {result['quantisation'] or 'unquantised'}"),
        Finding.of("memory", memory, context, f"More cards: --tensor-parallel-size {2 * ranks}"),
    ]
