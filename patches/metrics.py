"""Shows each patch's state, and the front end's counters, on the server's /metrics page.

No process imports every target, so the API server also asks the engine, which asks its workers.
"""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from dsv4_patch.overlay import Guards, Patch
from dsv4_patch.overlay.agreement import states_in, states_of_server
from dsv4_patch.overlay.process import current_overlay
from dsv4_patch.overlay.source import installed_versions
from dsv4_patch.overlay.start_up import logger
from dsv4_patch.patches._adapters.config import VllmConfig
from dsv4_patch.patches._adapters.scheduler import EngineCore
from dsv4_patch.patches._adapters.serving import HttpApp, config_of
from dsv4_patch.patches._middleware import add_outermost
from dsv4_patch.patches._seams import SERVE_HTTP, after_the_engine_starts
from dsv4_patch.patches._servers import speaks_v4
from dsv4_patch.patches._workers import ask_workers
from dsv4_patch.patches.frontend._counters import Counters, watch
from dsv4_patch.patches.frontend._writer import writer_for


def _is_patched(config: VllmConfig) -> bool:
    return speaks_v4(config) or current_overlay().changes_workers(config)


patch = Patch(
    "metrics",
    symptom="only its log says which patches a running server has.",
    releases={"vllm": ">=0.13.0"},
    upstream="none; it is part of the overlay",
    delete_when="never",
    affects=_is_patched,
    guards=Guards.SPEED,
)
# An API server can call any attribute of the engine core by its name.
_ASK_ENGINE = patch.edits_instances("EngineCore", "dsv4_patch_states")
patch.relies_on("vllm.v1.engine.core:EngineCoreProc", "getattr(self, method_name)")
patch.uses("vllm.v1.engine.core_client:AsyncMPClient.call_utility_async", "method")
_MIDDLEWARE = patch.edits_instances("FastAPI", "middleware_stack")


@after_the_engine_starts(patch)
def answer_api_servers(core: EngineCore) -> None:
    if not _is_patched(core.vllm_config):
        return
    # Later, the workers may be busy with another API server's requests.
    has_patched_workers = current_overlay().changes_workers(core.vllm_config)
    answers = ask_workers(core, _states_here).values() if has_patched_workers else ()
    in_workers = list(filter(None, answers))
    _ASK_ENGINE.add(core, lambda: states_of_server([_states_here(), *in_workers]))


@patch.wraps(SERVE_HTTP, pinned=False)
async def publish_and_serve(
    serve: Callable[..., Awaitable[object]], app: HttpApp, *args: Any, **kwargs: Any
) -> object:
    config = config_of(app)
    if config and _is_patched(config):
        try:
            _start_counting(app, config)
            _publish(await _states_in_the_server(app))
        except Exception as error:
            logger.warning("dsv4-patch: /metrics is not complete: %r", error)
    return await serve(app, *args, **kwargs)


def _start_counting(app: HttpApp, config: VllmConfig) -> None:
    if speaks_v4(config):
        add_outermost(_MIDDLEWARE, app, Counters().middleware)
    if writer := writer_for(config.model_config):
        watch(writer.tokenizer.cache)


def _states_here() -> dict[str, str]:
    return states_in(current_overlay())


async def _states_in_the_server(app: HttpApp) -> dict[str, str]:
    # A server that only renders has no engine.
    if (engine := getattr(app.state, "engine_client", None)) is None:
        return _states_here()
    in_the_engine = await engine.engine_core.call_utility_async(_ASK_ENGINE.attribute)
    return states_of_server([_states_here(), in_the_engine])


def _publish(states: dict[str, str]) -> None:
    from prometheus_client import Gauge

    # Several API servers all set the same values.
    gauge = partial(Gauge, multiprocess_mode="max")
    by_patch = gauge(
        "dsv4_patch_state", "1 for each patch's state at start-up.", ["patch", "state"]
    )
    for name, state in states.items():
        by_patch.labels(name, state).set(1)
    versions = {name.replace("-", "_"): each or "" for name, each in installed_versions().items()}
    gauge("dsv4_patch_build_info", "The installed versions.", versions).labels(**versions).set(1)
