"""Obeys `X-data-parallel-rank`.

vllm 0.13.0 reads the header, but has built the engine's request by then, and leaves the rank out.
"""

from collections.abc import Awaitable, Callable
from typing import Any, Protocol

from dsv4_patch.patches._adapters.config import VllmConfig
from dsv4_patch.patches._servers import speaks_v4
from dsv4_patch.patches.frontend.rc3._declaration import vllm_0_13_patch

_ASYNC_LLM = "vllm.v1.engine.async_llm:AsyncLLM"

patch = vllm_0_13_patch(
    "rank-header",
    symptom="the header X-data-parallel-rank is ignored.",
    upstream="later releases of vllm obey it",
)
patch.uses(f"{_ASYNC_LLM}.add_request", "prompt", "data_parallel_rank")
patch.relies_on(f"{_ASYNC_LLM}.add_request", "request = prompt")


class _AsyncLLM(Protocol):
    vllm_config: VllmConfig
    engine_core: Any


@patch.wraps(f"{_ASYNC_LLM}.add_request", pinned=False)
def keep_the_rank(
    add: Callable[..., Awaitable[object]],
    engine: _AsyncLLM,
    request_id: str,
    prompt: Any,
    *args: Any,
    **kwargs: Any,
) -> Awaitable[object]:
    from vllm.v1.engine import EngineCoreRequest

    rank = kwargs.get("data_parallel_rank")
    is_dropped = rank is not None and isinstance(prompt, EngineCoreRequest)
    if is_dropped and speaks_v4(engine.vllm_config):
        engines = len(engine.engine_core.core_engines)
        # With one engine, a load balancer in front has made the choice.
        if engines > 1 and rank not in range(engines):
            raise ValueError(f"data_parallel_rank {rank} is out of range [0, {engines}).")
        prompt.data_parallel_rank = rank
    return add(engine, request_id, prompt, *args, **kwargs)
