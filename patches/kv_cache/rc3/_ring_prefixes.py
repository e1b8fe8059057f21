"""0.13.0rc3 keeps the window and the state in a ring, so a snapshot is a copy in fine blocks."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from dsv4_patch.cache.copies import RingCopy
from dsv4_patch.cache.eviction_queue import Block
from dsv4_patch.cache.prefix_index import Hit
from dsv4_patch.cache.rc3.pool_sizes import COARSE_RATIO, FINE_RATIO
from dsv4_patch.cache.rc3.state_ring import BLOCK, snapshot_blocks
from dsv4_patch.overlay import Patch
from dsv4_patch.patches.kv_cache._prefix_cache import PrefixCache
from dsv4_patch.patches.kv_cache._prefix_hooks import hook_prefix_cache


class RingPrefixCache(PrefixCache):
    def __init__(self, scheduler: Any) -> None:
        super().__init__(scheduler, [0, 1])
        config = scheduler.vllm_config
        windows = config.model_config.hf_config.num_hidden_layers + scheduler.use_eagle
        fine_layers = len(scheduler.kv_cache_config.kv_cache_groups[0].layer_names)
        self._blocks_a_snapshot = snapshot_blocks(windows, fine_layers)
        self._longest_decode = 1 + scheduler.num_spec_tokens
        # By slot. A chunk leaves only its tail in the ring, and a decode step all its rows.
        self._chunk_ends: dict[int, int] = {}
        scheduler._update_after_schedule = partial(self._cut, scheduler._update_after_schedule)

    def _allocate_slots(self, request: Any, tokens: int, *args: Any, **kwargs: Any) -> Any:
        """Most decode steps need no block. Seeing that at once pays for hashing the reply."""
        name, (fine, coarse) = request.request_id, self._managers
        end = request.num_computed_tokens + tokens + self._scheduler.num_lookahead_tokens
        if (
            name in self._journeys
            and end <= len(fine.req_to_blocks[name]) * BLOCK * FINE_RATIO
            and end <= len(coarse.req_to_blocks[name]) * BLOCK * COARSE_RATIO
        ):
            return self._manager.empty_kv_cache_blocks
        return super()._allocate_slots(request, tokens, *args, **kwargs)

    def _cut(self, update: Callable[[Any], None], step: Any) -> None:
        """A snapshot can be taken only where a chunk ends, so chunks end at the landmarks."""
        for name, count in step.num_scheduled_tokens.items():
            if count <= self._longest_decode:
                continue
            request, journey = self._scheduler.requests[name], self._journeys[name]
            start = request.num_computed_tokens
            ends = (
                landmark
                for landmark in journey.landmarks
                if landmark > start and not self._index.snapshot(journey.hashes, landmark)
            )
            end = self._chunk_ends[self._slot(request)] = min((start + count, *ends))
            step.num_scheduled_tokens[name] = end - start
            step.total_num_scheduled_tokens -= start + count - end
        update(step)

    def _capture(self, request: Any, boundary: int, is_wanted: bool) -> tuple[Block, ...] | None:
        """The index asks at once, or within 128 tokens, and the ring keeps the rows for 256."""
        shelf, slot = self._index.groups[0].shelf, self._slot(request)
        chunk_end = self._chunk_ends[slot]
        is_worth_it = boundary == chunk_end or (is_wanted and boundary > chunk_end)
        if not is_worth_it or shelf.num_free_blocks < self._blocks_a_snapshot:
            return None
        blocks = shelf.popleft_n(self._blocks_a_snapshot)
        shelf.append_n(blocks)
        self._copies.append(RingCopy(slot, boundary, _ids(blocks), is_restore=False))
        return tuple(blocks)

    def _read_by_restore(self, hit: Hit) -> Sequence[Block]:
        return hit.snapshot

    def _restore(self, request: Any, hit: Hit) -> None:
        slot = self._slot(request)
        self._chunk_ends[slot] = hit.length
        if hit.length:
            self._copies.append(RingCopy(slot, hit.length, _ids(hit.snapshot), is_restore=True))

    def _slot(self, request: Any) -> int:
        return int(self._scheduler.kv_state_manager.req_to_state_id[request.request_id])


def _ids(blocks: Sequence[Block]) -> tuple[int, ...]:
    return tuple(block.block_id for block in blocks)


def hook_ring_prefix_cache(patch: Patch, is_wanted: Callable[[Any], bool]) -> None:
    hook_prefix_cache(patch, is_wanted, RingPrefixCache)
