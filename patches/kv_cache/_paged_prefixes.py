"""The prefix cache for releases that keep the sliding window and the compressor state in blocks.

There a snapshot needs no copy: requests share the blocks that already hold that state.
"""

from math import ceil

from dsv4_patch.cache.eviction_queue import Block
from dsv4_patch.cache.layout import C4_RATIO, C128_RATIO
from dsv4_patch.cache.prefix_index import Hit
from dsv4_patch.patches._adapters.kv_cache import GroupManager, is_sliding_window
from dsv4_patch.patches._adapters.scheduler import Request, Scheduler
from dsv4_patch.patches.kv_cache._prefix_cache import PrefixCache
from dsv4_patch.patches.kv_cache._prefix_hooks import PrefixCacheEdits

# A position that is further from the start than any window is long.
_FAR = 1 << 20


class PagedPrefixCache(PrefixCache):
    def __init__(self, scheduler: Scheduler, edits: PrefixCacheEdits) -> None:
        managers = scheduler.kv_cache_manager.coordinator.single_type_managers
        groups = scheduler.kv_cache_config.kv_cache_groups
        # For each sliding-window group, how many of its blocks a snapshot has.
        self._snapshot_blocks = {
            group_id: ceil(tokens_read_again(manager, group.layer_names) / manager.block_size)
            for group_id, (manager, group) in enumerate(zip(managers, groups, strict=True))
            if is_sliding_window(manager)
        }
        compressed = (each for each in range(len(managers)) if each not in self._snapshot_blocks)
        pool = scheduler.kv_cache_manager.block_pool
        super().__init__(scheduler, edits, dict.fromkeys(compressed, pool))

    def _take_snapshot(
        self, request: Request, boundary: int, is_important: bool
    ) -> tuple[Block, ...] | None:
        blocks = []
        for group, count in self._snapshot_blocks.items():
            manager = self._managers[group]
            end = boundary // manager.block_size
            blocks += manager.req_to_blocks[request.request_id][max(0, end - count) : end]
        is_complete = len(blocks) == sum(self._snapshot_blocks.values())
        # vllm puts the null block in place of each block that the window has left.
        return tuple(blocks) if is_complete and not any(each.is_null for each in blocks) else None

    def _snapshot_tables(self, hit: Hit) -> dict[int, list[Block]]:
        null, blocks = self._manager.block_pool.null_block, iter(hit.snapshot)
        tables: dict[int, list[Block]] = {}
        for group, count in self._snapshot_blocks.items():
            tables[group] = [null] * (hit.length // self._managers[group].block_size - count)
            tables[group] += (next(blocks) for _ in range(count))
        return tables


def tokens_read_again(manager: GroupManager, layer_names: list[str]) -> int:
    """Returns how many tokens before a boundary a request reads in this group, if it resumes."""
    window = _FAR - manager.get_num_skipped_tokens(_FAR)
    if not all(name.endswith("state_cache") for name in layer_names):
        return window
    # No compressor is in the middle of an entry at a boundary. Only C4's overlap reaches back.
    is_c4_state = window < C128_RATIO - 1
    return C4_RATIO if is_c4_state else 0
