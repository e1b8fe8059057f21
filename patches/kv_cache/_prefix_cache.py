"""Connects the prefix index to a live scheduler, in place of vllm's own prefix cache.

vllm still allocates blocks, counts references and reports hits. It no longer gives blocks a hash.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from dsv4_patch.cache.copies import BlockCopy, Copy, attach_copies
from dsv4_patch.cache.eviction_queue import Block, EvictionQueue
from dsv4_patch.cache.prefix_index import (
    ALIGNMENT,
    MISS,
    BlockTables,
    CompressedGroup,
    Hit,
    PrefixIndex,
    RequestState,
)
from dsv4_patch.overlay.start_up import Refusal
from dsv4_patch.patches._adapters.kv_cache import (
    BlockPool,
    KVCacheBlocks,
    copies_partial_hits,
    extra_hit_results,
    tokens_per_block,
)
from dsv4_patch.patches._adapters.scheduler import Request, Scheduler, SchedulerOutput
from dsv4_patch.patches.kv_cache._prefix_hooks import PrefixCacheEdits


class PrefixCache(ABC):
    """The prefix cache of one engine.

    Releases keep the sliding window and the compressor state in different places. So a subclass
    says how to take a snapshot of them, and how to give that snapshot to another request.
    """

    def __init__(
        self, scheduler: Scheduler, edits: PrefixCacheEdits, pools: Mapping[int, BlockPool]
    ) -> None:
        """`pools` has the block pool of the C4 group and of the C128 group, by group id."""
        manager = scheduler.kv_cache_manager
        self._scheduler, self._manager = scheduler, manager
        self._managers = manager.coordinator.single_type_managers
        # C4, then C128, as in the index.
        self._group_ids = sorted(pools, key=self._tokens_per_block)
        self._index = self._make_index(edits, pools)
        self._requests: dict[str, RequestState] = {}
        self._pending_copies: list[Copy] = []
        # The scheduler looks a request up, and then allocates its slots. The hit waits here.
        self._last_look_up: tuple[object, Hit] = (None, MISS)
        self._vllm_copies = copies_partial_hits(self._managers[self._group_ids[0]])
        self._extra_hit_results = extra_hit_results(manager)

        self._stock_allocate_slots = manager.allocate_slots
        edits.allocate_slots.replace(manager, self._allocate_slots)
        edits.free.wrap(manager, self._free)
        edits.reset_prefix_cache.wrap(manager, self._reset)
        edits.estimate_cached_tokens.replace(manager, _estimate_cached_tokens)
        edits.find_longest_cache_hit.replace(manager.coordinator, self._look_up)
        edits.cache_blocks.replace(manager.coordinator, lambda *args: None)
        edits.schedule.wrap(scheduler, self._schedule)

    @property
    def is_idle(self) -> bool:
        """Whether every request that was admitted has been freed."""
        return not self._requests

    @abstractmethod
    def _take_snapshot(
        self, request: Request, boundary: int, is_important: bool
    ) -> tuple[Block, ...] | None:
        """Does for one request what `prefix_index.TakeSnapshot` describes."""

    def _snapshot_tables(self, hit: Hit) -> dict[int, list[Block]]:
        """Returns the block tables through which a request shares the snapshot, by group id."""
        return {}

    def _blocks_to_restore_from(self, hit: Hit) -> Sequence[Block]:
        """Returns the blocks that `_restore` copies from."""
        return ()

    def _restore(self, request: Request, hit: Hit) -> None:  # noqa: B027
        """Queues the copies that give an admitted request the hit's snapshot, if it needs any."""

    def _make_index(self, edits: PrefixCacheEdits, pools: Mapping[int, BlockPool]) -> PrefixIndex:
        """Gives each pool an eviction queue, and returns the index over those queues."""
        spans = [self._tokens_per_block(group) for group in self._group_ids]
        tokens_per_hash = self._manager.block_pool.hash_block_size
        if len(spans) != 2 or spans[0] % ALIGNMENT or ALIGNMENT % tokens_per_hash:
            raise Refusal(f"prefix-cache does not know a KV cache whose blocks span {spans} tokens")
        queues: dict[BlockPool, EvictionQueue] = {}
        # The two groups may share one pool.
        for pool in set(pools.values()):
            queues[pool] = EvictionQueue(block for block in pool.blocks if not block.is_null)
            edits.free_block_queue.replace(pool, queues[pool])
        c4, c128 = (
            CompressedGroup(span, queues[pools[group]])
            for span, group in zip(spans, self._group_ids, strict=True)
        )
        return PrefixIndex(c4, c128, tokens_per_hash)

    def _schedule(
        self, schedule: Callable[..., SchedulerOutput], *args: Any, **kwargs: Any
    ) -> SchedulerOutput:
        """Publishes what earlier steps computed, schedules a step, and attaches its copies.

        This step's own tokens are not published, because its copies run before it writes them.
        """
        states = self._requests
        for request in self._scheduler.running:
            state = states[request.request_id]
            if request.num_computed_tokens >= state.published + ALIGNMENT:
                self._publish(request, state)
        step = schedule(*args, **kwargs)
        if self._pending_copies:
            attach_copies(step, self._pending_copies)
            self._pending_copies = []
        return step

    def _look_up(self, hashes: Sequence[bytes], max_length: int, *_: Any) -> tuple[object, ...]:
        """Answers `find_longest_cache_hit` with the blocks of each group, and the hit's length."""
        hit = self._index.look_up(hashes, max_length)
        self._last_look_up = (hashes, hit)
        tables = self._snapshot_tables(hit) if hit.length else {}
        for group, table in zip(self._group_ids, hit.tables, strict=False):
            full_blocks = hit.length // self._tokens_per_block(group)
            tables[group] = list(table if self._vllm_copies else table[:full_blocks])
        in_order = tuple(tables.get(group, []) for group in range(len(self._managers)))
        return in_order, hit.length, *self._extra_hit_results

    def _allocate_slots(self, request: Request, *args: Any, **kwargs: Any) -> KVCacheBlocks | None:
        """Allocates as vllm does. For a request that is being admitted, it also applies the hit."""
        if request.request_id in self._requests:
            return self._stock_allocate_slots(request, *args, **kwargs)
        (hashes, hit), self._last_look_up = self._last_look_up, (None, MISS)
        if hashes is not request.block_hashes:
            # vllm does not look up a request that asks for its prompt's logprobs.
            hit = MISS
        partial_blocks = [
            (group_id, group.queue, table[-1])
            for group_id, group, table in zip(
                self._group_ids, self._index.groups, hit.tables, strict=False
            )
            if hit.length % group.tokens_per_block and not self._vllm_copies
        ]
        sources = [(queue, block) for _, queue, block in partial_blocks]
        sources += [(self._index.snapshot_queue, b) for b in self._blocks_to_restore_from(hit)]
        # This allocation must not take the blocks that are to be copied from. A later one may:
        # the copies run in order, and before the step writes anything.
        for queue, block in sources:
            queue.pin(block)
        blocks = self._stock_allocate_slots(request, *args, **kwargs)
        for queue, block in sources:
            queue.unpin(block)
        if blocks is not None:
            self._admit(request, hit, [(group_id, block) for group_id, _, block in partial_blocks])
        elif hit.length and not self._scheduler.running:
            # No block will come free, and the request fits only without the blocks to copy from.
            self._index.forget(request.block_hashes, hit)
        return blocks

    def _admit(self, request: Request, hit: Hit, partial_blocks: list[tuple[int, Block]]) -> None:
        self._requests[request.request_id] = self._index.begin(
            request.block_hashes, hit, request.num_prompt_tokens, request.num_tokens
        )
        self._restore(request, hit)
        for group, source in partial_blocks:
            table = self._managers[group].req_to_blocks[request.request_id]
            own = table[hit.length // self._tokens_per_block(group)]
            self._pending_copies.append(BlockCopy(group, source.block_id, own.block_id))

    def _free(self, free: Callable[[Request], None], request: Request) -> None:
        if not (state := self._requests.pop(request.request_id, None)):
            free(request)
            return
        self._publish(request, state)
        self._index.finish(state, self._tables(request), partial(self._take_snapshot, request))
        free(request)
        self._index.order_for_eviction(state)

    def _reset(self, reset: Callable[[], bool]) -> bool:
        if is_done := reset():
            self._index.clear()
        return is_done

    def _publish(self, request: Request, state: RequestState) -> None:
        take_snapshot = partial(self._take_snapshot, request)
        self._index.publish(state, self._tables(request), _verified_length(request), take_snapshot)

    def _tables(self, request: Request) -> BlockTables:
        managers = (self._managers[group] for group in self._group_ids)
        return [manager.req_to_blocks.get(request.request_id, ()) for manager in managers]

    def _tokens_per_block(self, group: int) -> int:
        return tokens_per_block(self._managers[group])


def _verified_length(request: Request) -> int:
    """Returns how many of the request's tokens are computed and can no longer be rejected.

    The async scheduler counts speculative tokens as computed before they are verified.
    """
    return min(request.num_computed_tokens, request.num_tokens - 1)


def _estimate_cached_tokens(request: Request) -> int:
    return _verified_length(request) // ALIGNMENT * ALIGNMENT
