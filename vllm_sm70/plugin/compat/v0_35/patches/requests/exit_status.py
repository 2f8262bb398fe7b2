"""Where this release sees that one of its processes has died."""

from __future__ import annotations

import threading
from collections.abc import Awaitable, Callable
from typing import Any

from vllm_sm70.plugin.compat.common import exit_status as shared
from vllm_sm70.plugin.compat.patch import Stage, patch

Watchdog = Callable[[Any, Any], Awaitable[None]]


@patch(
    "vllm.entrypoints.launchers.launcher:watchdog_loop",
    "65058656fc16",
    Stage.FRONT_END,
    **shared.WHY,
)
def api_server_fails(watch: Watchdog) -> Watchdog:
    """The watchdog is the one place that sees both uvicorn's server and the engine."""

    async def watch_and_fail(server: Any, engine: Any) -> None:
        # A signal goes past uvicorn, and shuts the engine down first.
        shut_down, calls = engine.shutdown, list[float | None]()

        def note_shutdown(timeout: float | None = None) -> None:
            calls.append(timeout)
            shut_down(timeout)

        engine.shutdown = note_shutdown
        shared.fail_at_shutdown(server, engine, calls)
        await watch(server, engine)

    return watch_and_fail


@patch(
    "vllm.v1.engine.utils:CoreEngineProcManager.monitor_engine_liveness",
    "970c4ae946a3",
    Stage.FRONT_END,
    **shared.WHY,
)
def headless_engines_fail(monitor: Callable[[Any], None]) -> Callable[[Any], None]:
    def monitor_and_fail(manager: Any) -> None:
        # A signal does not return here: vLLM's handler raises SystemExit.
        monitor(manager)
        # An API server calls it too, from a thread that goes on to report the death.
        if threading.current_thread() is threading.main_thread():
            raise RuntimeError(shared.DIED.format("an engine"))

    return monitor_and_fail


PATCHES = (
    api_server_fails,
    shared.no_search_for_the_port.at(
        "vllm.entrypoints.launchers.launcher:find_process_using_port", "d53fef7ea607"
    ),
    headless_engines_fail,
    shared.headless_workers_fail.at(
        "vllm.v1.executor.multiproc_executor:MultiprocExecutor.start_worker_monitor", "5909c4ca805b"
    ),
)
