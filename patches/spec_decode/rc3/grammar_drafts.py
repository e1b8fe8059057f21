"""Gives a request with a grammar no speculative tokens that the scheduler cannot see.

A grammar must read each speculative token, to mask the position after it. With async scheduling,
and in a decode node's first step, the scheduler of 0.13.0rc3 has only placeholders for them.
"""

from collections.abc import Callable

from dsv4_patch.patches._adapters.scheduler import Request, SchedulerOutput
from dsv4_patch.patches.kv_cache.rc3._upstream import KVStateScheduler
from dsv4_patch.patches.rc3._declaration import SCHEDULER, rc3_patch

patch = rc3_patch(
    "grammar-drafts",
    symptom="with speculative decoding, a response_format is rejected under async scheduling, and "
    "stops a decode node.",
    upstream="later vllm gives the grammar the real tokens",
)


@patch.wraps(f"{SCHEDULER}.schedule")
def drop_async_placeholders(
    schedule: Callable[..., SchedulerOutput], scheduler: KVStateScheduler
) -> SchedulerOutput:
    if scheduler.vllm_config.scheduler_config.async_scheduling:
        for request in scheduler.running:
            _drop_placeholders(request)
    return schedule(scheduler)


@patch.wraps(f"{SCHEDULER}.add_request")
def drop_padding(add: Callable[..., None], scheduler: KVStateScheduler, request: Request) -> None:
    add(scheduler, request)
    _drop_placeholders(request)


def _drop_placeholders(request: Request) -> None:
    if request.use_structured_output:
        request.spec_token_ids = []
