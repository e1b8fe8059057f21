"""What the patches to the paged KV cache of 0.20.2rc1 and later have in common."""

from typing import Any

HYBRID_COORDINATOR = (
    "vllm_ascend.patch.platform.patch_kv_cache_coordinator:AscendHybridKVCacheCoordinator"
)


def is_compressed(spec: Any) -> bool:
    from vllm.v1.kv_cache_interface import FullAttentionSpec

    return isinstance(spec, FullAttentionSpec) and tokens_a_block(spec) > spec.block_size


def tokens_a_block(spec: Any) -> int:
    """A group's manager will do for its spec."""
    return int(spec.block_size * (getattr(spec, "compress_ratio", None) or 1))
