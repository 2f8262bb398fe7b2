"""The parts of a report. `main` runs one, and adds each row to a file as it comes, so that a
crash or a hang loses only the rest of that part."""

from __future__ import annotations

import json
import os
import platform
import sys
from collections.abc import Callable, Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Literal, NamedTuple

import psutil

from vllm_sm70.cli.blocks import number
from vllm_sm70.cli.demo import choose_device, demo_server
from vllm_sm70.cli.doctor.checks import machine_findings
from vllm_sm70.cli.server import ServerError
from vllm_sm70.cli.setup_info import ask_setup
from vllm_sm70.cli.signals import unwind_on_signals
from vllm_sm70.cli.smoke.endpoint import Endpoint
from vllm_sm70.cli.smoke.errors import CannotCheck
from vllm_sm70.cli.smoke.gate import run_gate
from vllm_sm70.cli.smoke.served_model import find_model
from vllm_sm70.errors import Refusal
from vllm_sm70.machine.cards import driver
from vllm_sm70.machine.mode import SWITCH
from vllm_sm70.plugin.engine.summary_fields import FIELDS


class Row(NamedTuple):
    subject: str
    found: str
    status: Literal["", "passed", "failed", "skipped"] = ""


def _machine() -> Iterator[Row]:
    packages = (f"{name} {version(name)}" for name in ("vllm-sm70", "vllm", "torch"))
    yield Row("versions", ", ".join([*packages, f"Python {platform.python_version()}"]))
    memory = psutil.virtual_memory().total / 2**30
    host = f"{platform.system()} {platform.release()}, {os.cpu_count()} CPUs, {memory:.0f} GiB"
    yield Row("host", host)
    if SWITCH in os.environ:
        yield Row(SWITCH, os.environ[SWITCH])
    for gpu in driver().gpus:
        yield Row(f"card {gpu.index}", f"{gpu.name}, {gpu.memory / 2**30:.0f} GiB")
    for finding in machine_findings(1):
        if finding.fix:
            yield Row(finding.subject, f"{finding.found}. To fix it: {finding.fix}", "failed")
        else:
            yield Row(finding.subject, finding.found, "passed")


def _timings() -> Iterator[Row]:
    where, environment = choose_device()
    if environment.get(SWITCH) == "cpu":
        yield Row("device", "there is no GPU to time", "skipped")
        return
    os.environ.update(environment)
    from vllm_sm70.cli.report.timings import timings
    from vllm_sm70.ops.ceilings.timing import Ceilings

    caveat = ". It runs Volta's mma in software, so these say nothing of a V100"
    yield Row("device", where + (caveat if SWITCH in environment else ""))
    best = Ceilings.measure()
    yield Row(
        "ceilings",
        f"reads {best.read_gb_s:.0f} GB/s, copies {best.copy_gb_s:.0f} GB/s, "
        f"multiplies at {number(best.mma_tflop_s)} TFLOP/s",
    )
    for what, time, size, flop in timings():
        floor, bound = max(
            (size / best.read_gb_s / 1e3, "read"), (flop / best.mma_tflop_s / 1e6, "multiply")
        )
        yield Row(what, f"{number(time)} µs, {time / floor:.2f} times the time to {bound}")


def _demo(folder: str | None = None) -> Iterator[Row]:
    with demo_server(Path(folder) if folder else None) as server:
        endpoint = Endpoint(server.url, None, 120)
        yield from (Row(FIELDS[name], found) for name, found in ask_setup(endpoint).items())
        try:
            gate = run_gate(endpoint, find_model(endpoint, None, 0), lambda _: None)
        except CannotCheck as error:
            log = server.output()[-6000:]
            raise ServerError(f"{error} The end of the server's log:\n{log}") from None
        yield from (Row(check.name, check.detail, check.status) for check in gate.checks)


PARTS: dict[str, Callable[..., Iterator[Row]]] = {
    "machine": _machine,
    "timings": _timings,
    "demo": _demo,
}


def main(part: str, file: str, *arguments: str) -> None:
    unwind_on_signals()
    with Path(file).open("a", buffering=1) as rows:
        try:
            for row in PARTS[part](*arguments):
                rows.write(json.dumps(row) + "\n")
        except (Refusal, ServerError) as error:
            sys.exit(str(error))
