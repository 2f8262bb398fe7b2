"""A real `vllm serve` on loopback, for as long as a `with` block lasts."""

from __future__ import annotations

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import httpx

# By default vLLM reports usage, and opens a socket to a public address to learn its own.
LOOPBACK = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}


class ServerError(RuntimeError):
    """The server ended, or never became ready."""


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


class Server:
    def __init__(
        self, model: Path, flags: Sequence[str], environment: Mapping[str, str], log: Path
    ) -> None:
        port, self.log = free_port(), log
        self.url = f"http://127.0.0.1:{port}"
        command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(model), *flags]
        with log.open("wb") as output:
            # In a process group of its own, so that all its workers can be stopped with it.
            self.process = subprocess.Popen(
                [*command, "--host", "127.0.0.1", "--port", str(port)],
                env={**os.environ, **LOOPBACK, **environment},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    def output(self) -> str:
        return self.log.read_text(errors="replace")

    def wait(self, seconds: float, on_tick: Callable[[], None] = lambda: None) -> None:
        deadline = time.monotonic() + seconds
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(httpx.TransportError):
                if httpx.get(f"{self.url}/health", trust_env=False).is_success:
                    return
            on_tick()
            time.sleep(0.5)
        what = f"was not ready in {seconds:.0f} s" if self.process.poll() is None else "ended"
        raise ServerError(f"vllm serve {what}. The end of its log:\n{self.output()[-6000:]}")

    def __enter__(self) -> Server:
        return self

    def __exit__(self, *error: object) -> None:
        try:
            self.process.terminate()
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(15)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
