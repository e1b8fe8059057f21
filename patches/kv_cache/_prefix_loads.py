"""Makes the prefix cache work with a KV connector: on a prefill or decode node, or with a KV pool.

A connector loads whole blocks, so a load can only follow a hit that ends where a C128 block ends.
A request gets either such a hit and a load, or a hit alone, whichever reaches further.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

from dsv4_patch.cache.prefix_cache import PrefixCache
from dsv4_patch.cache.prefix_index import Hit
from dsv4_patch.overlay import Patch
from dsv4_patch.patches._adapters.connectors import KVConnector, Offer, is_pulled
from dsv4_patch.patches._adapters.kv_cache import (
    KVCacheBlocks,
    is_sliding_window,
    tokens_per_block,
    window_length,
)
from dsv4_patch.patches._adapters.scheduler import (
    Request,
    Scheduler,
    SchedulerOutput,
    StepOutputs,
    UpdateFromOutput,
    has_failed,
)
from dsv4_patch.patches._seams import SCHEDULER
from dsv4_patch.patches.kv_cache._prefix_edits import PrefixCacheEdits
from dsv4_patch.patches.kv_cache._scheduler_code import relies_on_each_scheduler

Result = TypeVar("Result")

_NO_OFFER: Offer = (0, False)


class _HitBlock(NamedTuple):
    """Stands in for a block of a hit, which has a hash in vllm's own prefix cache."""

    block_id: int
    block_hash: bytes = b"dsv4-patch"
    is_null: bool = False


def declare_what_connectors_need(patch: Patch) -> None:
    """Requires the calls that `Loads` wraps. The probe at start-up has no connector."""
    for call in (
        "self.connector.get_num_new_matched_tokens(request, ...)",
        "self.kv_cache_manager.allocate_slots(..., num_external_computed_tokens=...)",
    ):
        relies_on_each_scheduler(patch, "schedule", call)
    patch.relies_on(SCHEDULER, "self.kv_cache_manager.get_computed_blocks(request, ...)")
    patch.relies_on(SCHEDULER, "self._connector_finished(request)")


class Loads:
    """Stands between one scheduler and its connector."""

    def __init__(
        self,
        scheduler: Scheduler,
        connector: KVConnector,
        cache: PrefixCache,
        edits: PrefixCacheEdits,
    ) -> None:
        manager = scheduler.kv_cache_manager
        self._manager, self._connector, self._cache = manager, connector, cache
        self._groups = manager.coordinator.single_type_managers
        windows = map(window_length, filter(is_sliding_window, self._groups))
        self._longest_window = max(windows, default=0)
        # The request that is being looked up.
        self._request: Request | None = None
        # The last request that was looked up, and the load that follows its hit.
        self._decided: tuple[Request | None, Offer] = (None, _NO_OFFER)

        edits.get_computed_blocks.wrap(manager, self._note_the_request)
        edits.get_num_new_matched_tokens.wrap(connector, self._repeat_the_offer)
        edits.update_state_after_alloc.wrap(connector, self._protect_the_hit)
        edits.update_from_output.wrap(scheduler, self._handle_output)
        edits.connector_finished.wrap(scheduler, self._finish_first)
        edits.pop_blocks_for_free.wrap(manager, self._free_late)
        edits.evict_blocks.wrap(manager, self._evict)

    def hit_or_load(self, hit: Hit) -> Hit:
        """Asks the connector, and returns the hit that the request is to get."""
        if (request := self._request) is None:
            return hit
        limit = hit.length
        if is_pulled(request.kv_transfer_params):
            # A pull brings the last window, so it needs no snapshot, but must begin before that.
            limit = max(0, request.num_tokens - 1 - self._longest_window)
        entries = self._cache.index.look_up_entries(request.block_hashes, limit)
        offer = self._connector.get_num_new_matched_tokens(request, entries.length)
        if (tokens := offer[0]) and entries.length + tokens > hit.length:
            hit = entries._replace(shared_length=hit.shared_length)
        elif tokens is not None:
            offer = _NO_OFFER
        self._decided = (request, offer)
        return hit

    def _note_the_request(
        self, look_up: Callable[..., Result], request: Request, *args: Any, **kwargs: Any
    ) -> Result:
        self._request, self._decided = request, (None, _NO_OFFER)
        try:
            return look_up(request, *args, **kwargs)
        finally:
            self._request = None

    def _repeat_the_offer(
        self, ask: Callable[[Request, int], Offer], request: Request, computed: int
    ) -> Offer:
        decided, offer = self._decided
        return offer if decided is request else ask(request, computed)

    def _protect_the_hit(
        self, update: Callable[..., None], request: Request, blocks: KVCacheBlocks, to_load: int
    ) -> None:
        """Has a decode node skip the hit's blocks. It pulls into each block that has no hash."""
        if to_load and is_pulled(request.kv_transfer_params):
            tables = tuple(list[object](table) for table in blocks.blocks)
            hit_length = self._cache.published_length(request.request_id)
            for table, held, group in zip(tables, blocks.blocks, self._groups, strict=True):
                if not is_sliding_window(group):
                    shared = hit_length // tokens_per_block(group)
                    table[:shared] = (_HitBlock(each.block_id) for each in held[:shared])
            blocks = self._manager.create_kv_cache_blocks(tables)
        update(request, blocks, to_load)

    def _handle_output(
        self, update: UpdateFromOutput, step: SchedulerOutput, *args: Any
    ) -> StepOutputs:
        with self._cache.step_returning(step):
            return update(step, *args)

    def _finish_first(
        self, tell_connector: Callable[[Request], Result], request: Request
    ) -> Result:
        """Takes the last snapshot now. vllm drops a part of it before it tells the connector."""
        if has_failed(request):
            self._cache.distrust(request.request_id)
        self._cache.finish(request)
        return tell_connector(request)

    def _free_late(self, pop: Callable[[Request], Result], request: Request) -> Result:
        return self._cache.release(request, partial(pop, request), is_late=True)

    def _evict(self, evict: Callable[[set[int]], None], block_ids: set[int]) -> None:
        evict(block_ids)
        for group in self._cache.index.groups:
            for block_id in block_ids:
                group.queue.evict(block_id)
