"""Connects a prefix cache to 0.13.0rc3's scheduler, whose prefill chunks must end at snapshots."""

from collections.abc import Callable
from functools import partial
from typing import Any

from dsv4_patch.cache.layout import BLOCK_SIZE, C4_RATIO, C128_RATIO
from dsv4_patch.overlay import Patch
from dsv4_patch.overlay.instances import InstanceEdit
from dsv4_patch.patches._adapters.kv_cache import KVCacheBlocks
from dsv4_patch.patches._adapters.scheduler import Request, SchedulerOutput
from dsv4_patch.patches.kv_cache._prefix_edits import PrefixCacheEdits
from dsv4_patch.patches.kv_cache._prefix_hooks import hook_prefix_cache
from dsv4_patch.patches.kv_cache._prefix_wiring import install_prefix_cache
from dsv4_patch.patches.kv_cache.rc3._ring_copies import copy_ring_or_block
from dsv4_patch.patches.kv_cache.rc3._ring_managers import RingManagers
from dsv4_patch.patches.kv_cache.rc3._upstream import KVStateScheduler


def hook_ring_prefix_cache(patch: Patch) -> None:
    after_schedule = patch.edits_instances("Scheduler", "_update_after_schedule")
    install = partial(_install, after_schedule=after_schedule)
    hook_prefix_cache(patch, install, copy_ring_or_block)


def _install(
    scheduler: KVStateScheduler, edits: PrefixCacheEdits, after_schedule: InstanceEdit
) -> None:
    manager, managers = scheduler.kv_cache_manager, RingManagers(scheduler, edits)
    cache = install_prefix_cache(scheduler, managers, edits)
    c4, c128 = (each.req_to_blocks for each in manager.coordinator.single_type_managers)
    allocate = manager.allocate_slots

    def allocate_slots(
        request: Request, num_new_tokens: int, *args: Any, **kwargs: Any
    ) -> KVCacheBlocks | None:
        """Returns early for a running request that needs no new block, as in most decode steps.

        That saves as much time as the prefix cache spends on hashing the reply.
        """
        request_id = request.request_id
        end = request.num_computed_tokens + num_new_tokens + scheduler.num_lookahead_tokens
        if (
            request.num_computed_tokens
            and end <= len(c4[request_id]) * BLOCK_SIZE * C4_RATIO
            and end <= len(c128[request_id]) * BLOCK_SIZE * C128_RATIO
        ):
            return manager.empty_kv_cache_blocks
        return allocate(request, num_new_tokens, *args, **kwargs)

    def end_chunks_at_resume_points(
        update: Callable[[SchedulerOutput], None], step: SchedulerOutput
    ) -> None:
        """During prefill, a snapshot can be taken only where a chunk ends."""
        for request_id, count in step.num_scheduled_tokens.items():
            if count > 1 + scheduler.num_spec_tokens:
                start = scheduler.requests[request_id].num_computed_tokens
                end = cache.next_missing_snapshot(request_id, start, start + count)
                managers.note_chunk_end(request_id, end)
                step.num_scheduled_tokens[request_id] = end - start
                step.total_num_scheduled_tokens -= start + count - end
        update(step)

    edits.allocate_slots.replace(manager, allocate_slots)
    after_schedule.wrap(scheduler, end_chunks_at_resume_points)
