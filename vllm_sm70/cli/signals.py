"""Lets a command clean up after itself however it is stopped."""

import signal
import sys


def unwind_on_signals() -> None:
    """Makes `docker stop` and a closed terminal leave through every `finally`, as Ctrl-C does."""
    for ending in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, lambda number, _: sys.exit(128 + number))
