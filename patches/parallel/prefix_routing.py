"""Sends each request to the data-parallel engine that has its prefix, unless that one is too busy.

Each engine has a prefix cache of its own, and vllm chooses among them by load alone.
"""

from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from typing import Any

from dsv4_patch.cache.prefix_index import ALIGNMENT
from dsv4_patch.cache.shared_file import offered_to_children
from dsv4_patch.overlay import Guards, Patch
from dsv4_patch.overlay.process import current_overlay
from dsv4_patch.overlay.start_up import logger
from dsv4_patch.patches._adapters.config import VllmConfig
from dsv4_patch.patches._adapters.engine_client import (
    ASYNC_CLIENT,
    BALANCING_CLIENT,
    BalancingClient,
    CoreOutputs,
    balancing_client_of,
)
from dsv4_patch.patches._adapters.kv_cache import hit_alignment
from dsv4_patch.patches._adapters.scheduler import EngineCore
from dsv4_patch.patches._adapters.serving import HttpApp, config_of
from dsv4_patch.patches._seams import CREATE_ENGINE_CONFIG, SERVE_HTTP, after_the_engine_starts
from dsv4_patch.patches.kv_cache._prefix_declaration import GROUP, wants_prefix_hits
from dsv4_patch.patches.parallel._routed_client import RoutedClient


def _has_several_caches(config: VllmConfig) -> bool:
    return wants_prefix_hits(config) and config.parallel_config.data_parallel_size > 1


patch = Patch(
    "prefix-routing",
    symptom="with data parallelism, a chat's next turn goes to any engine, and misses the cache.",
    releases={"vllm": ">=0.13.0"},
    upstream="vllm's load balancer does not look at the prompt",
    delete_when="vllm routes by prefix among a server's engines",
    affects=_has_several_caches,
    guards=Guards.SPEED,
)
patch.relies_on(f"{BALANCING_CLIENT}.get_core_engine_for_request", "request.data_parallel_rank")
patch.relies_on(
    "vllm.v1.engine.core_client:DPAsyncMPClient.add_request_async",
    "self.get_core_engine_for_request(request)",
)
patch.relies_on(ASYNC_CLIENT, "getattr(self.__class__, 'process_engine_outputs', None)")
patch.uses(f"{BALANCING_CLIENT}.abort_requests_async", "request_ids")
patch.uses(f"{ASYNC_CLIENT}._call_utility_async", "method", "engine")
patch.relies_on("vllm.v1.engine.core:EngineCoreProc", "getattr(self, method_name)")
_HIT_STEP = patch.edits_instances("EngineCore", "dsv4_hit_step")
_ROUTING = patch.edits_instances("DPLBAsyncMPClient", "dsv4_routing")
_CHOOSE = patch.edits_instances("DPLBAsyncMPClient", "get_core_engine_for_request")
_ABORT = patch.edits_instances("DPLBAsyncMPClient", "abort_requests_async")
_CALL_ENGINE = patch.edits_instances("DPLBAsyncMPClient", "_call_utility_async")
# The launcher's code that starts the API servers is not given the config.
_is_wanted_here = False


@patch.wraps_actor_method(CREATE_ENGINE_CONFIG)
def note_the_config(create: Callable[..., VllmConfig], *args: Any, **kwargs: Any) -> VllmConfig:
    global _is_wanted_here
    config = create(*args, **kwargs)
    _is_wanted_here = _has_several_caches(config)
    return config


@patch.wraps("vllm.v1.utils:APIServerProcessManager.__init__", pinned=False)
def share_memory(start_api_servers: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    with ExitStack() as stack:
        if _is_wanted_here:
            try:
                stack.enter_context(offered_to_children())
            except OSError as error:
                logger.warning("dsv4-patch: the API servers get no shared memory: %r", error)
        start_api_servers(*args, **kwargs)


@after_the_engine_starts(patch)
def answer_api_servers(core: EngineCore) -> None:
    if _has_several_caches(core.vllm_config):
        _HIT_STEP.add(core, lambda: _hit_step(core))


@patch.wraps(SERVE_HTTP, pinned=False)
async def route_and_serve(
    serve: Callable[..., Awaitable[object]], app: HttpApp, *args: Any, **kwargs: Any
) -> object:
    config = config_of(app)
    if config and _has_several_caches(config):
        try:
            if client := balancing_client_of(app):
                route(client, await client.call_utility_async(_HIT_STEP.attribute))
        except Exception as error:
            logger.warning("dsv4-patch: prefix-routing stays off: %r", error)
    return await serve(app, *args, **kwargs)


@patch.wraps(f"{BALANCING_CLIENT}.process_engine_outputs", pinned=False)
def read_outputs(
    stock: Callable[..., Awaitable[None]], client: BalancingClient, outputs: CoreOutputs
) -> Awaitable[None]:
    """vllm takes this method from the class, so it cannot be edited on one client."""
    if routing := vars(client).get(_ROUTING.attribute):
        routing.read_outputs(outputs)
    return stock(client, outputs)


def route(client: BalancingClient, hit_step: int) -> None:
    routing = RoutedClient(client, hit_step)
    _ROUTING.add(client, routing)
    _ABORT.wrap(client, routing.abort)
    _CALL_ENGINE.wrap(client, routing.call_engine)
    _CHOOSE.wrap(client, routing.choose_engine)
    logger.info(
        "dsv4-patch: routing by prefix among %d engines, which hit in steps of %d tokens",
        len(client.core_engines),
        hit_step,
    )


def _hit_step(core: EngineCore) -> int:
    overlay = current_overlay()
    group = (each for each in overlay.patches if each.opt_in_group == GROUP)
    if any(overlay.fits(each) and each.affects(core.vllm_config) for each in group):
        return ALIGNMENT
    return hit_alignment(core.scheduler.kv_cache_manager.coordinator)
