"""The client through which an API server reaches its data-parallel engines."""

from collections.abc import Iterable, Sequence
from typing import Any, Protocol

from dsv4_patch.patches._adapters.serving import HttpApp

_MODULE = "vllm.v1.engine.core_client"
ASYNC_CLIENT = f"{_MODULE}:AsyncMPClient"
# An API server has this client if it chooses among several engines itself.
BALANCING_CLIENT = f"{_MODULE}:DPLBAsyncMPClient"


class CoreRequest(Protocol):
    """vllm's EngineCoreRequest."""

    request_id: str
    # None for a prompt of embeddings.
    prompt_token_ids: Sequence[int] | None
    sampling_params: Any
    pooling_params: object | None
    lora_request: Any
    cache_salt: str | None
    # The engine's position among those of this API server.
    data_parallel_rank: int | None


class CoreOutput(Protocol):
    request_id: str
    new_token_ids: list[int]
    finish_reason: object | None


class CoreOutputs(Protocol):
    outputs: list[CoreOutput]
    finished_requests: Iterable[str] | None


class BalancingClient(Protocol):
    core_engines: list[bytes]
    # The number of API servers, and this one's position among them.
    client_count: int
    client_index: int

    async def call_utility_async(self, method: str) -> Any: ...


def balancing_client_of(app: HttpApp) -> BalancingClient | None:
    """Returns None if the server has one engine or none, or an external load balancer."""
    from vllm.v1.engine.core_client import DPLBAsyncMPClient

    client: BalancingClient | None
    client = getattr(getattr(app.state, "engine_client", None), "engine_core", None)
    return client if isinstance(client, DPLBAsyncMPClient) else None


def has_emptied_the_cache(method: str, arguments: Sequence[object], result: object) -> bool:
    """Whether this call of an engine's method has reset its prefix cache.

    vllm 0.13.0 calls `reset_prefix_cache` before it pauses or sleeps. Later engines do it unasked.
    """
    match method, arguments:
        case "reset_prefix_cache", _:
            return bool(result)
        case "sleep", [level, *_]:
            return level != 0
        case "pause_scheduler" | "pause_generation", [_, clears_the_cache, *_]:
            return bool(clears_the_cache)
    return method == "release_kv_cache_memory"
