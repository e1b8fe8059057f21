"""The prefix cache for 0.13.0rc3, which keeps a request's window and compressor state in a ring.

The ring is overwritten as the request goes on, so a snapshot is a copy of it in C4 blocks.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from dsv4_patch.cache.eviction_queue import Block
from dsv4_patch.cache.layout import BLOCK_SIZE, C4_RATIO, C128_RATIO
from dsv4_patch.cache.prefix_index import Hit
from dsv4_patch.cache.rc3.ring_snapshot import RingCopy, blocks_per_snapshot
from dsv4_patch.overlay import Patch
from dsv4_patch.overlay.instances import InstanceEdit
from dsv4_patch.patches._adapters.config import VllmConfig
from dsv4_patch.patches._adapters.kv_cache import KVCacheBlocks
from dsv4_patch.patches._adapters.scheduler import Request, SchedulerOutput
from dsv4_patch.patches.kv_cache._prefix_cache import PrefixCache
from dsv4_patch.patches.kv_cache._prefix_hooks import PrefixCacheEdits, hook_prefix_cache
from dsv4_patch.patches.kv_cache.rc3._ring_copies import copy_ring_or_block
from dsv4_patch.patches.kv_cache.rc3._upstream import KVStateScheduler


def hook_ring_prefix_cache(patch: Patch, is_wanted: Callable[[VllmConfig], bool]) -> None:
    """Has the patch give a `RingPrefixCache` to each engine that `is_wanted`."""
    after_schedule = patch.edits_instances("Scheduler", "_update_after_schedule")
    attach = partial(RingPrefixCache, after_schedule=after_schedule)
    hook_prefix_cache(patch, is_wanted, attach, copy_ring_or_block)


class RingPrefixCache(PrefixCache):
    def __init__(
        self, scheduler: KVStateScheduler, edits: PrefixCacheEdits, after_schedule: InstanceEdit
    ) -> None:
        pools = scheduler.kv_cache_manager.block_pool.block_pools
        super().__init__(scheduler, edits, dict(enumerate(pools)))
        self._rings = scheduler.kv_state_manager
        layers = scheduler.vllm_config.model_config.hf_config.num_hidden_layers
        # An MTP drafter is one more layer with a window.
        windows = layers + 1 if scheduler.use_eagle else layers
        c4_layers = len(scheduler.kv_cache_config.kv_cache_groups[0].layer_names)
        self._blocks_per_snapshot = blocks_per_snapshot(windows, c4_layers)
        self._max_decode_tokens = 1 + scheduler.num_spec_tokens
        # For each ring, where its last prefill chunk ended. A chunk leaves only its last rows in
        # the ring, and a decode step leaves all its rows.
        self._chunk_ends: dict[int, int] = {}
        after_schedule.wrap(scheduler, self._end_chunks_at_resume_points)

    def _allocate_slots(
        self, request: Request, num_new_tokens: int, *args: Any, **kwargs: Any
    ) -> KVCacheBlocks | None:
        """Returns early for a running request that needs no new block, as in most decode steps.

        That saves as much time as the prefix cache spends on hashing the reply.
        """
        request_id, (c4, c128) = request.request_id, self._managers
        end = request.num_computed_tokens + num_new_tokens + self._scheduler.num_lookahead_tokens
        if (
            request_id in self._requests
            and end <= len(c4.req_to_blocks[request_id]) * BLOCK_SIZE * C4_RATIO
            and end <= len(c128.req_to_blocks[request_id]) * BLOCK_SIZE * C128_RATIO
        ):
            return self._manager.empty_kv_cache_blocks
        return super()._allocate_slots(request, num_new_tokens, *args, **kwargs)

    def _end_chunks_at_resume_points(
        self, update: Callable[[SchedulerOutput], None], step: SchedulerOutput
    ) -> None:
        """Shortens each prefill chunk that would pass a resume point with no snapshot yet.

        During prefill, a snapshot can be taken only where a chunk ends.
        """
        for request_id, count in step.num_scheduled_tokens.items():
            if count <= self._max_decode_tokens:
                continue
            request, state = self._scheduler.requests[request_id], self._requests[request_id]
            start = request.num_computed_tokens
            ends = (
                point
                for point in state.resume_points
                if point > start and not self._index.snapshot(state.hashes, point)
            )
            end = self._chunk_ends[self._ring(request)] = min((start + count, *ends))
            step.num_scheduled_tokens[request_id] = end - start
            step.total_num_scheduled_tokens -= start + count - end
        update(step)

    def _take_snapshot(
        self, request: Request, boundary: int, is_important: bool
    ) -> tuple[Block, ...] | None:
        """Queues a copy of the ring into free blocks.

        The index asks at most 128 tokens after the boundary, and the ring keeps a row for 256.
        """
        queue, ring = self._index.snapshot_queue, self._ring(request)
        chunk_end = self._chunk_ends[ring]
        should_copy = boundary == chunk_end or (is_important and boundary > chunk_end)
        if not should_copy or queue.num_free_blocks < self._blocks_per_snapshot:
            return None
        # This empties the blocks and leaves them free, since no request holds a snapshot.
        blocks = queue.popleft_n(self._blocks_per_snapshot)
        queue.append_n(blocks)
        self._pending_copies.append(RingCopy(ring, boundary, _ids(blocks), is_restore=False))
        return tuple(blocks)

    def _blocks_to_restore_from(self, hit: Hit) -> Sequence[Block]:
        return hit.snapshot

    def _restore(self, request: Request, hit: Hit) -> None:
        ring = self._ring(request)
        self._chunk_ends[ring] = hit.length
        if hit.length:
            copy = RingCopy(ring, hit.length, _ids(hit.snapshot), is_restore=True)
            self._pending_copies.append(copy)

    def _ring(self, request: Request) -> int:
        return self._rings.req_to_state_id[request.request_id]


def _ids(blocks: Sequence[Block]) -> tuple[int, ...]:
    return tuple(block.block_id for block in blocks)
