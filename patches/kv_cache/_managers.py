"""The part of the prefix cache's contract that every generation of managers meets alike."""

from collections.abc import Iterator, Mapping

from dsv4_patch.cache.contract import CachedRequest, CopySource
from dsv4_patch.cache.copies import BlockCopy, Copy
from dsv4_patch.cache.eviction_queue import Block, EvictionQueue
from dsv4_patch.cache.prefix_index import ALIGNMENT, BlockTables, CompressedGroup, Hit
from dsv4_patch.overlay.start_up import Refusal
from dsv4_patch.patches._adapters.kv_cache import BlockPool, tokens_per_block
from dsv4_patch.patches._adapters.scheduler import Scheduler
from dsv4_patch.patches.kv_cache._prefix_edits import PrefixCacheEdits


class EntryManagers:
    """The managers of the C4 and C128 entries. A hit copies a block that is only partly filled.

    A subclass adds the sliding window and the compressor state, which releases keep differently.
    """

    def __init__(
        self, scheduler: Scheduler, edits: PrefixCacheEdits, pools: Mapping[int, BlockPool]
    ) -> None:
        """Gives each pool an eviction queue. `pools` has both groups' pools, by group id."""
        manager = scheduler.kv_cache_manager
        self._managers = manager.coordinator.single_type_managers
        self._copies: list[Copy] = []
        spans = {group: tokens_per_block(self._managers[group]) for group in pools}
        self._group_ids = sorted(spans, key=spans.__getitem__)
        self.tokens_per_hash = manager.block_pool.hash_block_size
        if len(spans) != 2 or min(spans.values()) % ALIGNMENT or ALIGNMENT % self.tokens_per_hash:
            found = sorted(spans.values())
            raise Refusal(f"prefix-cache does not know a KV cache whose blocks span {found} tokens")
        queues: dict[BlockPool, EvictionQueue] = {}
        # The two groups may share one pool.
        for pool in set(pools.values()):
            queues[pool] = EvictionQueue(block for block in pool.blocks if not block.is_null)
            edits.free_block_queue.replace(pool, queues[pool])
        c4, c128 = (CompressedGroup(spans[each], queues[pools[each]]) for each in self._group_ids)
        self.groups = (c4, c128)

    def block_tables(self, request: CachedRequest) -> BlockTables:
        managers = (self._managers[group] for group in self._group_ids)
        return [manager.req_to_blocks.get(request.request_id, ()) for manager in managers]

    def shared_tables(self, hit: Hit) -> tuple[list[Block], ...]:
        tables = tuple(list[Block]() for _ in self._managers)
        for group, table in zip(self._group_ids, hit.tables, strict=False):
            tables[group].extend(table)
        for group, _ in self._blocks_to_copy(hit):
            tables[group].pop()
        return tables

    def copy_sources(self, hit: Hit) -> list[CopySource]:
        return [source for _, source in self._blocks_to_copy(hit)]

    def restore(self, request: CachedRequest, hit: Hit) -> None:
        for group, source in self._blocks_to_copy(hit):
            manager = self._managers[group]
            own = manager.req_to_blocks[request.request_id][hit.length // tokens_per_block(manager)]
            self._copies.append(BlockCopy(group, source.block.block_id, own.block_id))

    def take_copies(self) -> list[Copy]:
        copies, self._copies = self._copies, []
        return copies

    def _blocks_to_copy(self, hit: Hit) -> Iterator[tuple[int, CopySource]]:
        """Yields each partly filled block of a hit, after the id of its group."""
        for group_id, group, table in zip(self._group_ids, self.groups, hit.tables, strict=False):
            if hit.length % group.tokens_per_block:
                yield group_id, CopySource(group.queue, table[-1])
