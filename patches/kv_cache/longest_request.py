"""vllm checks at start-up that one request of max_model_len fits, but leaves out the null block and
the drafter's share of each block. A request that cannot fit then holds up the queue for ever.
"""

from collections.abc import Callable
from typing import Any

from dsv4_patch.overlay import Patch
from dsv4_patch.patches._servers import compresses_its_cache
from dsv4_patch.patches.kv_cache._paged import HYBRID_COORDINATOR

patch = Patch(
    "longest-request",
    symptom="with drafts, a cache that only just passes vllm's check stalls on a long request.",
    releases={"vllm-ascend": ">=0.20.2rc1,<0.35.0rc1"},
    upstream="fixed in 0.35.0rc1",
    delete_when="no release before 0.35.0rc1 is supported",
    affects=compresses_its_cache,
    needed_with=f"{HYBRID_COORDINATOR}.find_longest_cache_hit",
)
_SIZING = "vllm.v1.core.kv_cache_utils"
patch.assumes("vllm.v1.kv_cache_interface:UniformTypeKVCacheSpecs.max_memory_usage_pages")
patch.uses(f"{_SIZING}:get_kv_cache_config_from_groups", "kv_cache_groups", "available_memory")

# So much that rounding to whole blocks loses nothing.
_AMPLE_BYTES = 1 << 60


@patch.wraps(
    f"{_SIZING}:_max_memory_usage_bytes_from_groups",
    after="vllm_ascend.patch.platform.patch_kv_cache_utils",
    pinned=False,
)
def count_what_is_allocated(estimate: Callable[..., int], config: Any, groups: Any) -> int:
    """The check, its advice and `--max-model-len -1` all go by this."""
    from vllm.v1.core.kv_cache_utils import get_kv_cache_config_from_groups as allocate
    from vllm.v1.kv_cache_interface import UniformTypeKVCacheSpecs

    stock, specs = estimate(config, groups), [group.kv_cache_spec for group in groups]
    # That is how groups of several page sizes come to share one pool.
    is_packed = len(specs) > 1 and all(isinstance(each, UniformTypeKVCacheSpecs) for each in specs)
    # With an override, vllm compares numbers of blocks.
    is_overridden = config.cache_config.num_gpu_blocks_override is not None
    if not (is_packed and compresses_its_cache(config)) or is_overridden:
        return stock
    blocks = 1 + sum(spec.max_memory_usage_pages(config) for spec in specs)
    block_bytes = _AMPLE_BYTES // allocate(config, groups, _AMPLE_BYTES).num_blocks
    return max(stock, int(blocks * block_bytes))
