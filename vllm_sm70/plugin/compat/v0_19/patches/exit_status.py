"""Where this release sees that one of its processes has died."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from types import FrameType
from typing import TYPE_CHECKING

from vllm_sm70.plugin.compat.common import exit_status as shared
from vllm_sm70.plugin.compat.patch import Stage, patch

if TYPE_CHECKING:
    from uvicorn import Server
    from vllm.engine.protocol import EngineClient
    from vllm.v1.engine.utils import CoreEngineProcManager

    Watchdog = Callable[[Server, EngineClient], Awaitable[None]]


@patch("vllm.entrypoints.launcher:watchdog_loop", "d550f2ddc1a1", Stage.FRONT_END, **shared.WHY)
def api_server_fails(watch: Watchdog) -> Watchdog:
    """The watchdog is the one place that sees both uvicorn's server and the engine."""

    async def watch_and_fail(server: Server, engine: EngineClient) -> None:
        handle_exit, signals = server.handle_exit, list[int]()

        def note_signal(sig: int, frame: FrameType | None) -> None:
            signals.append(sig)
            handle_exit(sig, frame)

        vars(server).update(handle_exit=note_signal)
        shared.fail_at_shutdown(server, engine, signals)
        await watch(server, engine)

    return watch_and_fail


@patch(
    "vllm.v1.engine.utils:CoreEngineProcManager.join_first",
    "9a17b08b2ff7",
    Stage.FRONT_END,
    **shared.WHY,
)
def headless_engines_fail(
    join: Callable[[CoreEngineProcManager], None],
) -> Callable[[CoreEngineProcManager], None]:
    def join_and_fail(manager: CoreEngineProcManager) -> None:
        # A signal does not return here: vLLM's handler raises SystemExit.
        join(manager)
        raise RuntimeError(shared.DIED.format("an engine"))

    return join_and_fail


PATCHES = (
    api_server_fails,
    shared.no_search_for_the_port.at(
        "vllm.entrypoints.launcher:find_process_using_port", "bdeef098fdb0"
    ),
    shared.headless_workers_fail.at(
        "vllm.v1.executor.multiproc_executor:MultiprocExecutor.start_worker_monitor", "3352512b86b1"
    ),
    headless_engines_fail,
)
