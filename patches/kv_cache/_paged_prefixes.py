"""Where the window and the state are paged, a snapshot is the blocks that already hold them."""

from collections.abc import Callable
from typing import Any

from dsv4_patch.cache.eviction_queue import Block
from dsv4_patch.cache.prefix_index import STEP, Hit
from dsv4_patch.cache.rc3.state_ring import OVERLAPPING_RATIO
from dsv4_patch.overlay import Patch
from dsv4_patch.patches._adapters.kv_cache import is_sliding_window
from dsv4_patch.patches.kv_cache._prefix_cache import PrefixCache
from dsv4_patch.patches.kv_cache._prefix_hooks import hook_prefix_cache


class PagedPrefixCache(PrefixCache):
    def __init__(self, scheduler: Any) -> None:
        managers = scheduler.kv_cache_manager.coordinator.single_type_managers
        # For each windowed group, how many of its blocks before a boundary are read again.
        self._needed = {
            group: -(-_rows_needed(manager, spec.layer_names) // manager.block_size)
            for group, (manager, spec) in enumerate(
                zip(managers, scheduler.kv_cache_config.kv_cache_groups, strict=True)
            )
            if is_sliding_window(manager)
        }
        super().__init__(scheduler, [g for g in range(len(managers)) if g not in self._needed])

    def _capture(self, request: Any, boundary: int, is_wanted: bool) -> tuple[Block, ...] | None:
        blocks = []
        for group, count in self._needed.items():
            manager = self._managers[group]
            end = boundary // manager.block_size
            blocks += manager.req_to_blocks[request.request_id][max(0, end - count) : end]
        is_whole = len(blocks) == sum(self._needed.values())
        return tuple(blocks) if is_whole and not any(each.is_null for each in blocks) else None

    def _state_tables(self, hit: Hit) -> dict[int, list[Block]]:
        null, blocks, tables = self._manager.block_pool.null_block, iter(hit.snapshot), {}
        for group, count in self._needed.items():
            tables[group] = [null] * (hit.length // self._managers[group].block_size - count)
            tables[group] += (next(blocks) for _ in range(count))
        return tables


def _rows_needed(manager: Any, layer_names: list[str]) -> int:
    far = 1 << 20
    window = far - int(manager.get_num_skipped_tokens(far))
    if not all(name.endswith("state_cache") for name in layer_names):
        return window
    # No group is open at a boundary, so only the overlap of the finer compressor reaches back.
    return OVERLAPPING_RATIO if window < STEP - 1 else 0


def hook_paged_prefix_cache(patch: Patch, is_wanted: Callable[[Any], bool]) -> None:
    hook_prefix_cache(patch, is_wanted, PagedPrefixCache)
