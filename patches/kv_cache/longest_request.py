"""Makes vllm's start-up check count all the memory that a request of max_model_len needs.

The check leaves out the null block, the drafter's share of each block, and on 0.25.1rc1 the steps
in flight. So a server can start with a cache in which such a request does not fit, and that request
blocks the queue for ever.
"""

from collections.abc import Callable

from dsv4_patch.overlay import Moment, Patch
from dsv4_patch.overlay.evidence import Evidence, has
from dsv4_patch.overlay.instances import swapped
from dsv4_patch.patches._adapters.config import VllmConfig
from dsv4_patch.patches._adapters.kv_cache import KVCacheGroup, uncounted_steps_in_flight
from dsv4_patch.patches._evidence import NO_V4_MODEL, RC3_MODEL
from dsv4_patch.patches._servers import compresses_its_cache

_SIZING = "vllm.v1.core.kv_cache_utils"
_PLANNING = "vllm.v1.core.kv_cache_planning"
_ESTIMATE = "_max_memory_usage_bytes_from_groups"

patch = Patch(
    "longest-request",
    symptom="a KV cache that just passes vllm's check stalls on a long request.",
    releases={"vllm-ascend": ">=0.20.2rc1,<0.35.0rc1"},
    upstream="fixed in 0.35.0rc1",
    delete_when="no release before 0.35.0rc1 is supported",
    affects=compresses_its_cache,
    unsupported_if=(NO_V4_MODEL,),
    not_needed_if=(
        RC3_MODEL,
        Evidence(
            "vllm's check counts whole blocks of the pool, and the null block",
            has(f"{_PLANNING}:{_ESTIMATE}", "return bytes_per_block * total_blocks"),
            has(_PLANNING, "avail_mem - _pool_bytes_per_block_from_builder(...)"),
        ),
    ),
)
patch.relies_on(
    "vllm.v1.kv_cache_interface:UniformTypeKVCacheSpecs.max_memory_usage_pages",
    "cdiv(spec.max_memory_usage_bytes(vllm_config), spec.page_size_bytes)",
)
patch.uses(f"{_SIZING}:get_kv_cache_config_from_groups", "kv_cache_groups", "available_memory")

# So much memory that rounding to whole blocks loses nothing.
_AMPLE_BYTES = 1 << 60


@patch.wraps(
    f"{_SIZING}:{_ESTIMATE}",
    after="vllm_ascend.patch.platform.patch_kv_cache_utils",
    pinned=False,
    runs_before=Moment.ENGINE_STARTED,
)
def count_what_is_allocated(
    estimate: Callable[..., int], config: VllmConfig, groups: list[KVCacheGroup]
) -> int:
    """Corrects the estimate that the check, its advice and `--max-model-len -1` all use."""
    from vllm.v1.core.kv_cache_utils import get_kv_cache_config_from_groups as allocate
    from vllm.v1.kv_cache_interface import UniformTypeKVCacheSpecs

    stock, all_specs = estimate(config, groups), [group.kv_cache_spec for group in groups]
    # vllm uses such specs when groups with different page sizes share one pool.
    specs = [each for each in all_specs if isinstance(each, UniformTypeKVCacheSpecs)]
    is_packed = len(specs) == len(groups) > 1
    # With an override, vllm compares numbers of blocks.
    is_overridden = config.cache_config.num_gpu_blocks_override is not None
    if not (is_packed and compresses_its_cache(config)) or is_overridden:
        return stock
    limits = config.scheduler_config
    in_flight = limits.max_num_batched_tokens * (1 + uncounted_steps_in_flight(config))
    with swapped(limits, "max_num_batched_tokens", in_flight):
        blocks = 1 + sum(spec.max_memory_usage_pages(config) for spec in specs)
    block_bytes = _AMPLE_BYTES // allocate(config, groups, _AMPLE_BYTES).num_blocks
    return max(stock, int(blocks * block_bytes))
