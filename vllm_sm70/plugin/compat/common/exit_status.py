"""A server fails if it lost its engine or a worker, so that it is restarted, and not otherwise."""

from __future__ import annotations

from collections.abc import Callable, Sized
from socket import socket
from typing import Any

from vllm_sm70.plugin.compat.patch import Stage, fix

DIED = "vllm serve has ended because {} died. The cause is logged above."


WHY = {
    "reason": "vLLM shuts down in good order when one of its processes dies, and exits with 0.",
    "until": "it exits with another status",
}


def fail_at_shutdown(server: Any, engine: Any, requests_to_stop: Sized) -> None:
    """Makes uvicorn's server raise once it has shut down, if by then nobody has asked it to."""
    shut_down = server.shutdown

    async def shut_down_and_fail(sockets: list[socket] | None = None) -> None:
        await shut_down(sockets)
        if not len(requests_to_stop) and engine.errored:
            raise RuntimeError(DIED.format("its engine"))

    server.shutdown = shut_down_and_fail


@fix(
    Stage.FRONT_END,
    **WHY,
)
def headless_workers_fail(monitor: Callable[..., None]) -> Callable[..., None]:
    def monitor_and_fail(executor: Any, inline: bool = False) -> None:
        monitor(executor, inline)
        if inline and executor.is_failed:
            raise RuntimeError(DIED.format("a worker"))

    return monitor_and_fail


@fix(
    Stage.FRONT_END,
    reason="After a signal vLLM logs the command line of another process with its port. If that is "
    "its own engine, just killed, reading it fails, and the server exits with 1.",
    until="it allows for a process that has ended",
)
def no_search_for_the_port(find: Callable[[int], object]) -> Callable[[int], None]:
    return lambda port: None
