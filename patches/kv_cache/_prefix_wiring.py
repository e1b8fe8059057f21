"""Connects a prefix cache to a live scheduler, in place of vllm's own.

vllm still allocates blocks, counts references and reports hits. It no longer gives blocks a hash.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from dsv4_patch.cache.contract import Managers
from dsv4_patch.cache.copies import attach_copies
from dsv4_patch.cache.prefix_cache import PrefixCache, verified_length
from dsv4_patch.cache.prefix_index import ALIGNMENT, MISS, Hit
from dsv4_patch.launch.connectors import POOL_CONNECTOR, connectors_in
from dsv4_patch.patches._adapters.kv_cache import KVCacheBlocks, extra_hit_results
from dsv4_patch.patches._adapters.scheduler import Request, Scheduler, SchedulerOutput
from dsv4_patch.patches.kv_cache._prefix_edits import PrefixCacheEdits
from dsv4_patch.patches.kv_cache._prefix_loads import Loads


def install_prefix_cache(
    scheduler: Scheduler, managers: Managers, edits: PrefixCacheEdits
) -> PrefixCache:
    has_connector = scheduler.connector is not None
    cache = PrefixCache(managers, has_connector, has_connector and _saves_to_a_pool(scheduler))
    manager, wiring = scheduler.kv_cache_manager, _Wiring(scheduler, managers, cache, edits)
    edits.allocate_slots.replace(manager, wiring.allocate_slots)
    edits.free.wrap(manager, lambda free, request: cache.release(request, partial(free, request)))
    edits.reset_prefix_cache.wrap(manager, wiring.reset)
    edits.estimate_cached_tokens.replace(manager, _estimate_cached_tokens)
    edits.find_longest_cache_hit.replace(manager.coordinator, wiring.look_up)
    edits.cache_blocks.replace(manager.coordinator, lambda *args: None)
    edits.schedule.wrap(scheduler, wiring.schedule)
    return cache


class _Wiring:
    def __init__(
        self, scheduler: Scheduler, managers: Managers, cache: PrefixCache, edits: PrefixCacheEdits
    ) -> None:
        self._scheduler, self._managers, self._cache = scheduler, managers, cache
        self._loads = scheduler.connector and Loads(scheduler, scheduler.connector, cache, edits)
        self._allocate = scheduler.kv_cache_manager.allocate_slots
        self._extra_hit_results = extra_hit_results(scheduler.kv_cache_manager)
        # The scheduler looks a request up, and then allocates its slots. The hit waits here.
        self._last_look_up: tuple[object, Hit] = (None, MISS)

    def schedule(
        self, schedule: Callable[..., SchedulerOutput], *args: Any, **kwargs: Any
    ) -> SchedulerOutput:
        self._cache.publish(self._scheduler.running)
        step = schedule(*args, **kwargs)
        if copies := self._managers.take_copies():
            attach_copies(step, copies)
        if self._loads:
            self._cache.step_scheduled(step, step.num_scheduled_tokens)
        return step

    def look_up(self, hashes: Sequence[bytes], max_length: int, *_: Any) -> tuple[object, ...]:
        """Answers `find_longest_cache_hit` with the blocks of each group, and the hit's length."""
        hit = self._cache.index.look_up(hashes, max_length)
        if self._loads:
            hit = self._loads.hit_or_load(hit)
        self._last_look_up = (hashes, hit)
        return self._managers.shared_tables(hit), hit.length, *self._extra_hit_results

    def allocate_slots(self, request: Request, *args: Any, **kwargs: Any) -> KVCacheBlocks | None:
        """Allocates as vllm does. For a request that is being admitted, it also applies the hit."""
        if request.request_id in self._cache:
            return self._allocate(request, *args, **kwargs)
        (hashes, hit), self._last_look_up = self._last_look_up, (None, MISS)
        if hashes is not request.block_hashes:
            # vllm does not look up a request that asks for its prompt's logprobs.
            hit = MISS
        tokens_to_load = kwargs.get("num_external_computed_tokens", 0)
        allocate = partial(self._allocate, request, *args, **kwargs)
        return self._cache.admit(request, hit, tokens_to_load, allocate)

    def reset(self, reset: Callable[[], bool]) -> bool:
        if is_done := reset():
            self._cache.index.clear()
        return is_done


def _saves_to_a_pool(scheduler: Scheduler) -> bool:
    """A decode node saves nothing to its pool."""
    transfer = scheduler.vllm_config.kv_transfer_config
    if transfer is None or not transfer.is_kv_producer:
        return False
    return any(each.name == POOL_CONNECTOR for each in connectors_in(vars(transfer)))


def _estimate_cached_tokens(request: Request) -> int:
    return verified_length(request) // ALIGNMENT * ALIGNMENT
