"""Makes a refusal the last thing on the terminal, whichever of the server's processes raised it.

vLLM logs what ends a worker or the engine, and its first process then fails with an error of its
own. So each process appends the refusals in its log to a file, which the first prints as it ends.
"""

from __future__ import annotations

import atexit
import logging
import multiprocessing
import os
import sys
import tempfile
import threading
from functools import cache
from multiprocessing import resource_tracker
from pathlib import Path
from types import TracebackType

from vllm_sm70.errors import refusal_in

_FILE = "SM70_REFUSALS_FILE"
_SECONDS_FOR_CHILDREN = 30


def record_refusals() -> None:
    """As each record is made. A handler would not do: vLLM drops them when it sets up its log."""
    make = logging.getLogRecordFactory()

    def make_and_note(*arguments: object, **options: object) -> logging.LogRecord:
        record = make(*arguments, **options)
        refusal = refusal_in(record.exc_info[1]) if record.exc_info else None
        # On another machine there is no such file, and the log alone has the refusal.
        if refusal and Path(path := os.environ.get(_FILE, "")).is_file():
            with Path(path).open("a") as file:
                print(refusal, file=file)
        return record

    logging.setLogRecordFactory(make_and_note)


def stop_recording() -> None:
    """What this process refuses from now on is a request, and no reason why the server ends."""
    os.environ.pop(_FILE, None)


def _wait_for_children() -> None:
    """multiprocessing's tracker outlives all of them, and may print a warning as it ends."""
    stop = resource_tracker._resource_tracker._stop  # type: ignore[attr-defined]
    waiting = threading.Thread(target=stop, daemon=True)
    waiting.start()
    waiting.join(_SECONDS_FOR_CHILDREN)


@cache
def print_refusals_last() -> None:
    if multiprocessing.parent_process():
        return
    # A file without a name, so that nothing is left behind however the server ends.
    file = tempfile.TemporaryFile("w+")  # noqa: SIM115
    os.environ[_FILE] = f"/proc/{os.getpid()}/fd/{file.fileno()}"
    resource_tracker.ensure_running()
    print_trace = sys.excepthook

    def on_uncaught(
        kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        refusal = refusal_in(error)
        if refusal is None:
            print_trace(kind, error, trace)
        if not (lines := [str(refusal)] if refusal else file.read().splitlines()):
            return
        # In an interactive session the process goes on.
        if not hasattr(sys, "ps1") and not sys.flags.interactive:
            atexit._run_exitfuncs()
            _wait_for_children()
        sys.stdout.flush()
        sys.stderr.flush()
        # The earliest comes last. Later ones may only follow from it, as when a rank has ended.
        latest_first = reversed(dict.fromkeys(lines))
        # Past sys.stderr, where vLLM puts the process's name before each line.
        os.write(2, "\n".join(("", *latest_first, "")).encode())

    sys.excepthook = on_uncaught
