"""Sends an empty block table, in place of None, for a resumed request that has no block.

A request of under 4 tokens has no compressed entry, and so no block. The scheduler sends None for
it, and the model runner rejects None for a resumed request.
"""

from collections.abc import Callable

from dsv4_patch.patches._adapters.scheduler import Scheduler, SchedulerOutput
from dsv4_patch.patches.rc3._declaration import SCHEDULER, rc3_patch

patch = rc3_patch(
    "empty-resume",
    symptom="a very short request stops the engine when it is resumed after a preemption.",
    upstream="from 0.20.2rc1 every request has blocks for its window",
)


@patch.wraps(f"{SCHEDULER}.schedule")
def send_empty_tables(
    schedule: Callable[..., SchedulerOutput], scheduler: Scheduler
) -> SchedulerOutput:
    step = schedule(scheduler)
    cached = step.scheduled_cached_reqs
    for request_id in cached.resumed_req_ids:
        index = cached.req_ids.index(request_id)
        if cached.new_block_ids[index] is None:
            cached.new_block_ids[index] = scheduler.kv_cache_manager.get_block_ids(request_id)
    return step
