"""Makes allocation, usage and resets look at each of 0.13.0rc3's two block pools.

Upstream looks only at the second pool, or at the sum of both.
"""

from collections.abc import Callable, Sequence
from typing import Any

from dsv4_patch.patches._adapters.kv_cache import KVCacheBlock
from dsv4_patch.patches.kv_cache.rc3._upstream import MultiBlockPool, MultiPoolCoordinator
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
def ask_each_pool(_: object) -> Callable[..., int]:
    def get_num_blocks_to_allocate(
        self: MultiPoolCoordinator,
        request_id: str,
        num_tokens: int,
        new_computed_blocks: Sequence[Sequence[KVCacheBlock]],
        **_: Any,
    ) -> int:
        """Returns the last pool's need, or more blocks than exist if either pool is too full.

        The caller compares the result with the last pool's free blocks.
        """
        both = self.block_pool
        for manager, pool, hits in zip(
            self.single_type_managers, both.block_pools, new_computed_blocks, strict=True
        ):
            needed = manager.get_num_blocks_to_allocate(request_id, num_tokens, hits)
            if needed > 0 and needed > pool.get_num_free_blocks():
                return both.num_gpu_blocks
        return needed

    return get_num_blocks_to_allocate


@patch.replaces(f"{_POOLS}.get_usage")
def report_the_fuller_pool(_: object) -> Callable[[MultiBlockPool], float]:
    return lambda both: max(pool.get_usage() for pool in both.block_pools)


@patch.replaces(f"{_POOLS}.reset_prefix_cache")
def reset_each_pool(_: object) -> Callable[[MultiBlockPool], bool]:
    return lambda both: all(pool.reset_prefix_cache() for pool in both.block_pools)
