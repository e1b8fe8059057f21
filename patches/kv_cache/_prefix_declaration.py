"""What the two patches of the group `prefix-cache` have in common."""

from collections.abc import Callable, Iterator
from typing import Any

from dsv4_patch.overlay import Patch
from dsv4_patch.overlay.start_up import Refusal
from dsv4_patch.patches._seams import CREATE_ENGINE_CONFIG
from dsv4_patch.patches._servers import runs_v4

GROUP = "prefix-cache"
_CORE = "vllm.v1.core"


def wants_prefix_hits(config: Any) -> bool:
    return runs_v4(config) and bool(config.cache_config.enable_prefix_caching)


def declare_prefix_cache(patch: Patch, unproved: Callable[[Any], Iterator[str]]) -> None:
    """`unproved` names what else this release must refuse."""
    patch.assumes(f"{_CORE}.kv_cache_manager:KVCacheManager", f"{_CORE}.block_pool:BlockPool")

    @patch.wraps(CREATE_ENGINE_CONFIG, pinned=False)
    def refuse_the_unproved(create: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        config = create(*args, **kwargs)
        if wants_prefix_hits(config) and (found := [*_unproved(config), *unproved(config)]):
            raise Refusal(
                f"{GROUP} has not been proved with {', or with '.join(found)}. Go without that, "
                f"or take {GROUP} out of VLLM_ASCEND_DSV4_ENABLE"
            )
        return config


def _unproved(config: Any) -> Iterator[str]:
    ranks = config.parallel_config
    context_ranks = ranks.decode_context_parallel_size * ranks.prefill_context_parallel_size
    if config.kv_transfer_config is not None:
        yield "a KV connector"
    if getattr(config.kv_events_config, "enable_kv_cache_events", False):
        yield "KV cache events"
    if context_ranks > 1 or config.additional_config.get("enable_dsa_cp"):
        yield "context parallelism"
    if ranks.pipeline_parallel_size > 1:
        yield "pipeline parallelism"
