"""The managers of releases that keep the sliding window and the compressor state in blocks.

There a snapshot needs no copy: requests share the blocks that already hold that state.
"""

from collections.abc import Iterator
from math import ceil

from dsv4_patch.cache.contract import CachedRequest, CopySource
from dsv4_patch.cache.eviction_queue import Block
from dsv4_patch.cache.layout import C4_RATIO, C128_RATIO
from dsv4_patch.cache.prefix_index import Hit
from dsv4_patch.patches._adapters.kv_cache import (
    GroupManager,
    copies_partial_hits,
    groups_of_entries,
    window_length,
)
from dsv4_patch.patches._adapters.scheduler import Scheduler
from dsv4_patch.patches.kv_cache._managers import EntryManagers
from dsv4_patch.patches.kv_cache._prefix_edits import PrefixCacheEdits


class PagedManagers(EntryManagers):
    """vllm-ascend 0.20.2rc1 to 0.26.0rc1, which have their own manager for C4 and C128."""

    def __init__(self, scheduler: Scheduler, edits: PrefixCacheEdits) -> None:
        pool = scheduler.kv_cache_manager.block_pool
        entries = groups_of_entries(scheduler.kv_cache_manager)
        super().__init__(scheduler, edits, dict.fromkeys(entries, pool))
        self._null_block = pool.null_block
        groups = scheduler.kv_cache_config.kv_cache_groups
        # For each sliding-window group, how many of its blocks a snapshot has.
        self._snapshot_blocks = {
            group_id: ceil(tokens_read_again(manager, group.layer_names) / manager.block_size)
            for group_id, (manager, group) in enumerate(zip(self._managers, groups, strict=True))
            if group_id not in entries
        }

    def take_snapshot(
        self, request: CachedRequest, boundary: int, is_important: bool
    ) -> tuple[Block, ...] | None:
        blocks = []
        for group, count in self._snapshot_blocks.items():
            manager = self._managers[group]
            end = boundary // manager.block_size
            blocks += manager.req_to_blocks[request.request_id][max(0, end - count) : end]
        is_complete = len(blocks) == sum(self._snapshot_blocks.values())
        # vllm puts the null block in place of each block that the window has left.
        return tuple(blocks) if is_complete and not any(each.is_null for each in blocks) else None

    def shared_tables(self, hit: Hit) -> tuple[list[Block], ...]:
        tables, blocks = super().shared_tables(hit), iter(hit.snapshot)
        if hit.snapshot:
            for group, count in self._snapshot_blocks.items():
                skipped = hit.length // self._managers[group].block_size - count
                tables[group].extend([self._null_block] * skipped)
                tables[group].extend(next(blocks) for _ in range(count))
        return tables


class CopyOnWriteManagers(PagedManagers):
    """vllm-ascend 0.27.1rc1 and later, where vllm's own managers copy a partly filled block."""

    def _blocks_to_copy(self, hit: Hit) -> Iterator[tuple[int, CopySource]]:
        return iter(())


def paged_managers(scheduler: Scheduler, edits: PrefixCacheEdits) -> PagedManagers:
    """Returns the adapter for this scheduler's generation of managers."""
    is_copy_on_write = copies_partial_hits(scheduler.kv_cache_manager)
    return (CopyOnWriteManagers if is_copy_on_write else PagedManagers)(scheduler, edits)


def tokens_read_again(manager: GroupManager, layer_names: list[str]) -> int:
    """Returns how many tokens before a boundary a request reads in this group, if it resumes."""
    window = window_length(manager)
    if not all(name.endswith("state_cache") for name in layer_names):
        return window
    # No compressor is in the middle of an entry at a boundary. Only C4's overlap reaches back.
    is_c4_state = window < C128_RATIO - 1
    return C4_RATIO if is_c4_state else 0
