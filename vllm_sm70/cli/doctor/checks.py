"""The doctor's findings about the machine. What may hang or crash runs in a process of its own."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from itertools import takewhile
from typing import Any

from vllm_sm70.cli.doctor.all_reduce import all_reduce_findings
from vllm_sm70.cli.server import LOOPBACK
from vllm_sm70.errors import REPORT_IT, Refusal
from vllm_sm70.machine import links, software
from vllm_sm70.machine.cards import only_voltas, visible_gpus, voltas
from vllm_sm70.machine.mode import SWITCH, current_mode
from vllm_sm70.machine.software import Finding
from vllm_sm70.plugin.compat.releases import require_release

SECONDS = 900


def apart(task: str, *arguments: object, **environment: str) -> dict[str, Any]:
    """The result of one of `tasks`, or its `error` and perhaps a `fix`."""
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
    except Refusal as refusal:
        if refusal.where not in (SWITCH, "VLLM_PLUGINS"):
            raise
        yield Finding("settings", f"{refusal.where}: {refusal.what}", f"unset {refusal.where}")


def _release() -> Iterator[Finding]:
    require_release()
    yield from ()


def _cards(ranks: int) -> Iterator[Finding]:
    used, count = visible_gpus()[:ranks], len(voltas())
    found = ", ".join(f"{gpu.name} ({gpu.memory / 2**30:.0f} GiB)" for gpu in used) or "none"
    if sum(gpu.is_volta for gpu in used) == ranks:
        yield Finding("cards", found)
    elif count >= ranks:
        yield Finding("cards", f"the ranks would get {found}", only_voltas())
    elif count:
        yield Finding("cards", f"V100s for {count} of {ranks}", f"--tensor-parallel-size {count}")
    else:
        mode = "ptx" if used else "cpu"
        fix = f"To try vllm-sm70 without one: export {SWITCH}={mode}"
        if os.environ.get(SWITCH) in (mode, "cpu"):
            fix = f"With your {SWITCH} it runs without one, but only for trying it out."
        yield Finding("cards", f"{found}, so no V100", fix)


def _links(ranks: int) -> Iterator[Finding]:
    first = list(takewhile(lambda gpu: gpu.is_volta, visible_gpus()))
    if len(first) > 1:
        access = links.probe_peer_access(len(first))
        found = f"{links.describe_nvlink(first)}, and {access.finding}"
        if access.is_broken:
            yield Finding("links", found, "export NCCL_P2P_DISABLE=1")
        else:
            fix = "Stop what holds the cards' memory, and run the doctor again."
            yield Finding.of("links", found, access.was_tested, fix)
            if access.was_tested:
                yield from all_reduce_findings(ranks, first)


def _kernels() -> Iterator[Finding]:
    for gpu in visible_gpus():
        if gpu.is_volta or (os.environ.get(SWITCH) == "ptx" and gpu.capability > (7, 0)):
            if not gpu.is_volta:
                software.require_ptx_driver()
            result = apart("kernels", CUDA_VISIBLE_DEVICES=gpu.uuid)
            found = result.get("error") or f"all {result['kernels']} gave right answers"
            fix = result.get("fix", REPORT_IT)
            yield Finding.of(f"kernels on card {gpu.index}", found, "error" not in result, fix)


def machine_findings(ranks: int) -> Iterator[Finding]:
    checks = {
        "settings": _settings(),
        "release": _release(),
        "libraries": software.findings(),
        "cards": _cards(ranks),
        "links": _links(ranks),
        "kernels": _kernels(),
    }
    refusals = set()
    for subject, findings in checks.items():
        try:
            yield from findings
        except Refusal as refusal:
            # One cause, such as a CUDA that does not start, may stop several checks.
            if refusal.args not in refusals:
                yield Finding(refusal.where, refusal.what, refusal.fix)
            refusals.add(refusal.args)
        except Exception as error:
            yield Finding(subject, f"the check failed with {error!r}", REPORT_IT)
