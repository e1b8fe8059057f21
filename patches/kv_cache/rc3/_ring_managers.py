"""The managers of 0.13.0rc3, which keeps a request's window and compressor state in a ring.

The ring is overwritten as the request goes on, so a snapshot is a copy of it in C4 blocks.
"""

from collections.abc import Sequence

from dsv4_patch.cache.contract import CachedRequest, CopySource
from dsv4_patch.cache.eviction_queue import Block
from dsv4_patch.cache.prefix_index import Hit
from dsv4_patch.cache.rc3.ring_snapshot import RingCopy, blocks_per_snapshot
from dsv4_patch.patches.kv_cache._managers import EntryManagers
from dsv4_patch.patches.kv_cache._prefix_edits import PrefixCacheEdits
from dsv4_patch.patches.kv_cache.rc3._upstream import KVStateScheduler


class RingManagers(EntryManagers):
    def __init__(self, scheduler: KVStateScheduler, edits: PrefixCacheEdits) -> None:
        pools = scheduler.kv_cache_manager.block_pool.block_pools
        super().__init__(scheduler, edits, dict(enumerate(pools)))
        self._rings = scheduler.kv_state_manager.req_to_state_id
        self._snapshot_queue = self.groups[0].queue
        layers = scheduler.vllm_config.model_config.hf_config.num_hidden_layers
        # An MTP drafter is one more layer with a window.
        windows = layers + 1 if scheduler.use_eagle else layers
        c4_layers = len(scheduler.kv_cache_config.kv_cache_groups[0].layer_names)
        self._blocks_per_snapshot = blocks_per_snapshot(windows, c4_layers)
        # For each ring, where its last prefill chunk ended. A chunk leaves only its last rows in
        # the ring, and a decode step leaves all its rows.
        self._chunk_ends: dict[int, int] = {}

    def note_chunk_end(self, request_id: str, end: int) -> None:
        self._chunk_ends[self._rings[request_id]] = end

    def take_snapshot(
        self, request: CachedRequest, boundary: int, is_important: bool
    ) -> tuple[Block, ...] | None:
        """Queues a copy of the ring into free blocks.

        The ring keeps a snapshot's rows for 256 tokens after its boundary. The index asks at the
        next boundary at the latest.
        """
        queue, ring = self._snapshot_queue, self._rings[request.request_id]
        chunk_end = self._chunk_ends[ring]
        should_copy = boundary == chunk_end or (is_important and boundary > chunk_end)
        if not should_copy or queue.num_free_blocks < self._blocks_per_snapshot:
            return None
        # This empties the blocks and leaves them free, since no request holds a snapshot.
        blocks = queue.popleft_n(self._blocks_per_snapshot)
        queue.append_n(blocks)
        self._copies.append(RingCopy(ring, boundary, _ids(blocks), is_restore=False))
        return tuple(blocks)

    def copy_sources(self, hit: Hit) -> list[CopySource]:
        snapshot = (CopySource(self._snapshot_queue, block) for block in hit.snapshot)
        return [*super().copy_sources(hit), *snapshot]

    def restore(self, request: CachedRequest, hit: Hit) -> None:
        self.note_chunk_end(request.request_id, hit.length)
        if hit.length:
            ring = self._rings[request.request_id]
            self._copies.append(RingCopy(ring, hit.length, _ids(hit.snapshot), is_restore=True))
        super().restore(request, hit)


def _ids(blocks: Sequence[Block]) -> tuple[int, ...]:
    return tuple(block.block_id for block in blocks)
