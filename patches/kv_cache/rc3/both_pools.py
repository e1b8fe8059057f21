"""0.13.0rc3 has two block pools, and answers for both from the second alone, or from their sum."""

from collections.abc import Callable
from typing import Any

from dsv4_patch.patches.rc3._declaration import COORDINATOR, rc3_patch

patch = rc3_patch(
    "both-pools",
    symptom='the engine dies with "Cannot get N free blocks", and misreports its cache.',
    upstream="0.20.2rc1 has one pool",
)
_POOLS = "vllm_ascend.core.multi_block_pool:MultiBlockPool"
patch.assumes(
    f"{_POOLS}.get_num_free_blocks", "vllm.v1.core.kv_cache_manager:KVCacheManager.allocate_slots"
)


@patch.replaces(f"{COORDINATOR}.get_num_blocks_to_allocate")
def ask_each_pool(_: Any) -> Callable[..., int]:
    def get_num_blocks_to_allocate(
        self: Any, request_id: str, num_tokens: int, new_computed_blocks: Any, **_: Any
    ) -> int:
        """The caller compares this with the last pool's free blocks."""
        both = self.block_pool
        for manager, pool, hits in zip(
            self.single_type_managers, both.block_pools, new_computed_blocks, strict=True
        ):
            needed: int = manager.get_num_blocks_to_allocate(request_id, num_tokens, hits)
            if needed > 0 and needed > pool.get_num_free_blocks():
                return int(both.num_gpu_blocks)
        return needed

    return get_num_blocks_to_allocate


@patch.replaces(f"{_POOLS}.get_usage")
def report_the_fuller_pool(_: Any) -> Callable[[Any], float]:
    return lambda both: float(max(pool.get_usage() for pool in both.block_pools))


@patch.replaces(f"{_POOLS}.reset_prefix_cache")
def reset_each_pool(_: Any) -> Callable[[Any], bool]:
    return lambda both: all(pool.reset_prefix_cache() for pool in both.block_pools)
