"""Runs a part in a process of its own, for a limited time."""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from vllm_sm70.cli.report.parts import Row

# Not with -m, which warns that the package has imported the module already.
_START = f"import sys; from {__package__}.parts import main; main(*sys.argv[1:])"
COMMAND = [sys.executable, "-c", _START]
_GRACE_SECONDS = 5


class Outcome(NamedTuple):
    rows: list[Row]
    seconds: float
    log: str
    """All that the part printed, if it did not come to its end."""

    @property
    def has_failed(self) -> bool:
        return any(row.status == "failed" for row in self.rows)


def _stop(process: subprocess.Popen[bytes]) -> None:
    """With all that it started. A server has a process group of its own."""
    if process.poll() is not None:
        return
    family = psutil.Process(process.pid).children(recursive=True)
    process.terminate()
    with suppress(subprocess.TimeoutExpired):
        process.wait(_GRACE_SECONDS)
    process.kill()
    for each in family:
        with suppress(psutil.NoSuchProcess):
            each.kill()
    # A process that is stuck in the driver outlives even that.
    with suppress(subprocess.TimeoutExpired):
        process.wait(1)


def run_part(name: str, seconds: float, *arguments: str) -> Outcome:
    started = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="vllm-sm70-report-") as scratch:
        file, log = Path(scratch, "rows"), Path(scratch, "log")
        file.touch()
        with log.open("wb") as output:
            command = [*COMMAND, name, str(file), *arguments]
            process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=output, stderr=output
            )
        try:
            status = process.wait(seconds)
            fault = f"it ended with status {status}" if status else None
        except subprocess.TimeoutExpired:
            fault = f"it did not end in {seconds:.0f} s, and was stopped"
        finally:
            _stop(process)
        rows = [Row(*json.loads(line)) for line in file.read_text().splitlines()]
        rows += [Row("this part", fault, "failed")] if fault else []
        printed = log.read_text(errors="replace") if fault else ""
    return Outcome(rows, time.monotonic() - started, printed)
