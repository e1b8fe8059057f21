"""Puts the prefix index in the place of a live scheduler's own.

vllm still allocates, counts references and reports hits. It no longer hashes any block.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from dsv4_patch.cache.copies import BlockCopy, Copy
from dsv4_patch.cache.eviction_queue import Block, Shelf
from dsv4_patch.cache.prefix_index import MISS, STEP, Entries, Hit, Journey, PrefixIndex, Tables
from dsv4_patch.overlay.start_up import Refusal, logger
from dsv4_patch.patches.kv_cache._paged import tokens_a_block


class PrefixCache:
    """A subclass says where its release keeps the window and the compressor's state."""

    def __init__(self, scheduler: Any, entry_groups: Sequence[int]) -> None:
        self._scheduler, self._manager = scheduler, scheduler.kv_cache_manager
        coordinator, pool = self._manager.coordinator, self._manager.block_pool
        self._managers = coordinator.single_type_managers
        self._entry_groups = sorted(entry_groups, key=self._tokens_a_block)
        spans = [self._tokens_a_block(group) for group in self._entry_groups]
        if len(spans) != 2 or spans[0] % STEP or STEP % pool.hash_block_size:
            raise Refusal(f"prefix-cache does not know a KV cache whose blocks span {spans} tokens")
        pools = getattr(pool, "block_pools", [pool])
        for each in pools:
            each.free_block_queue = Shelf(block for block in each.blocks if not block.is_null)
        fine, coarse = (
            Entries(span, pools[group % len(pools)].free_block_queue)
            for span, group in zip(spans, self._entry_groups, strict=True)
        )
        self._index = PrefixIndex(fine, coarse, pool.hash_block_size)
        self._journeys: dict[str, Journey] = {}
        self._copies: list[Copy] = []
        self._looked_up: tuple[object, Hit] = (None, MISS)
        # From 0.30 on, vllm copies a partly filled block itself, if it is handed one.
        self._vllm_copies = not hasattr(self._managers[entry_groups[0]], "compress_ratio")
        # From 0.26 on, a look-up has a third result, which is for vllm's own retention.
        self._results = 2 + hasattr(self._manager, "take_kv_cache_block_copies")

        self._allocate, self._free = self._manager.allocate_slots, self._manager.free
        self._manager.allocate_slots, self._manager.free = self._allocate_slots, self._release
        self._manager.reset_prefix_cache = partial(self._reset, self._manager.reset_prefix_cache)
        self._manager.estimate_cached_tokens = lambda request: self._final(request) // STEP * STEP
        coordinator.find_longest_cache_hit = self._look_up
        coordinator.cache_blocks = lambda *args: None
        scheduler.schedule = partial(self._schedule, scheduler.schedule)
        logger.info("dsv4-patch: prefix hits come in steps of %d tokens", STEP)

    def _capture(self, request: Any, boundary: int, is_wanted: bool) -> tuple[Block, ...] | None:
        raise NotImplementedError

    def _state_tables(self, hit: Hit) -> dict[int, list[Block]]:
        """What vllm is to put in the block tables of the other groups."""
        return {}

    def _restore(self, request: Any, hit: Hit) -> None:
        """Called once the request is admitted, before any block of entries is copied."""

    def _read_by_restore(self, hit: Hit) -> Sequence[Block]:
        return ()

    def _schedule(self, schedule: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Only earlier steps' rows are published, so none can be copied before it is written."""
        journeys = self._journeys
        for request in self._scheduler.running:
            journey = journeys[request.request_id]
            if request.num_computed_tokens >= journey.published + STEP:
                self._advance(request, journey)
        step = schedule(*args, **kwargs)
        if self._copies:
            step.dsv4_copies, self._copies = self._copies, []
        return step

    def _look_up(self, hashes: Sequence[bytes], most: int, *_: Any) -> Any:
        hit = self._index.look_up(hashes, most)
        self._looked_up = (hashes, hit)
        tables = self._state_tables(hit) if hit.length else {}
        for group, table in zip(self._entry_groups, hit.tables, strict=False):
            whole = hit.length // self._tokens_a_block(group)
            tables[group] = list(table if self._vllm_copies else table[:whole])
        in_order = tuple(tables.get(group, []) for group in range(len(self._managers)))
        return (in_order, hit.length, 0)[: self._results]

    def _allocate_slots(self, request: Any, *args: Any, **kwargs: Any) -> Any:
        if request.request_id in self._journeys:
            return self._allocate(request, *args, **kwargs)
        (hashes, hit), self._looked_up = self._looked_up, (None, MISS)
        if hashes is not request.block_hashes:
            # One that wants its prompt's logprobs reads nothing from the cache.
            hit = MISS
        partial_blocks = [
            (group, entries.shelf, table[-1])
            for group, entries, table in zip(
                self._entry_groups, self._index.groups, hit.tables, strict=False
            )
            if hit.length % entries.tokens_a_block and not self._vllm_copies
        ]
        sources = [(shelf, block) for _, shelf, block in partial_blocks]
        sources += [(self._index.groups[0].shelf, block) for block in self._read_by_restore(hit)]
        for shelf, block in sources:
            shelf.pin(block)
        blocks = self._allocate(request, *args, **kwargs)
        # The copies run in order and before the step, so whoever takes a source next is too late.
        for shelf, block in sources:
            shelf.unpin(block)
        if blocks is not None:
            self._admit(request, hit, [(group, block) for group, _, block in partial_blocks])
        elif hit.length and not self._scheduler.running:
            # No block will come free, and the request fits only without the blocks to copy from.
            self._index.forget(request.block_hashes, hit)
        return blocks

    def _admit(self, request: Any, hit: Hit, partial_blocks: list[tuple[int, Block]]) -> None:
        lengths = (request.num_prompt_tokens, request.num_tokens)
        self._journeys[request.request_id] = self._index.begin(request.block_hashes, hit, *lengths)
        self._restore(request, hit)
        for group, source in partial_blocks:
            table = self._managers[group].req_to_blocks[request.request_id]
            own = table[hit.length // self._tokens_a_block(group)]
            self._copies.append(BlockCopy(group, source.block_id, own.block_id))

    def _release(self, request: Any) -> None:
        if not (journey := self._journeys.pop(request.request_id, None)):
            self._free(request)
            return
        self._advance(request, journey)
        self._index.finish(journey, self._tables(request), partial(self._capture, request))
        self._free(request)
        self._index.shelve(journey)

    def _reset(self, reset: Callable[[], bool]) -> bool:
        if is_done := reset():
            self._index.clear()
        return is_done

    def _advance(self, request: Any, journey: Journey) -> None:
        capture = partial(self._capture, request)
        self._index.advance(journey, self._tables(request), self._final(request), capture)

    @staticmethod
    def _final(request: Any) -> int:
        """The async scheduler counts drafts as computed, and only verified ones become tokens."""
        return int(min(request.num_computed_tokens, request.num_tokens - 1))

    def _tables(self, request: Any) -> Tables:
        managers = (self._managers[group] for group in self._entry_groups)
        return [manager.req_to_blocks.get(request.request_id, ()) for manager in managers]

    def _tokens_a_block(self, group: int) -> int:
        return tokens_a_block(self._managers[group])
